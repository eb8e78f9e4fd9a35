"""Turns one request's sampled tokens into events, and decides when it is finished."""

from typing import Literal

from logits.choice import Scores
from logits.generation import Generation
from logits.guide import Guide
from logits.steering import Steering
from logits.tokens import Tokens
from parsers.events import CallEnd, CallStart, Content, Event
from parsers.parser import Parser
from parsers.prose import Prose
from parsers.shapes import PLAIN_TEXT
from parsers.transitions import Phase
from parsers.vocabulary import Vocabulary
from scheduler.messages import Failure, Finish, Logprob, Request, Update


class Reply:
    def __init__(self, request: Request, vocabulary: Vocabulary, guide: Guide | None) -> None:
        format = vocabulary.format if request.phase else PLAIN_TEXT
        parser = Parser(
            format,
            request.tools,
            request.phase,
            tokens=vocabulary.markers,
            guided=guide is not None,
            structured=request.structured,
        )
        self.request = request
        self.generation = Generation(
            vocabulary,
            Tokens(request.prompt),
            request.sampling,
            parser,
            vocabulary.decoder(first_word=request.phase is not None),
            Steering(
                vocabulary, request.reins, request.sampling, list(request.tools), request.structured
            ),
            guide,
            free_text=not (request.must_call or request.structured),
        )
        self.ended: Literal["stop", "length", "tool_calls"] | None = None
        self._prose = Prose(format, request.stops, may_call=bool(request.tools))
        self._ends = vocabulary.ends if request.phase else vocabulary.completion_ends
        self._reported = 0
        self._unread_scores: list[Scores | None] = []
        self._reasoning_tokens = 0
        self._called = False
        self._events: list[Event] = []
        self._logprobs: list[Logprob] = []

    def append(self, token: int, scores: Scores | None) -> bool:
        """Returns whether the token is plainly the last. `settle` must follow before the next."""
        generation, sampling = self.generation, self.request.sampling
        generation.text.append(token)
        self._unread_scores.append(scores)
        return self._is_end(token) or len(generation.tokens) >= sampling.max_tokens

    def settle(self) -> int:
        """Parses the new token. The reply may end. Returns how many tokens a guard rolled back."""
        before = len(self.generation.tokens)
        self._parse_newest()
        return before - len(self.generation.tokens)

    def _parse_newest(self) -> None:
        generation, sampling = self.generation, self.request.sampling
        token = generation.tokens[-1]
        if not sampling.max_tokens:  # only the prompt's logprobs were wanted
            generation.roll_back(1)
            self._end("length")
            return
        if (kept := generation.steering.rewind) is not None:
            generation.steering.rewind = None
            self._take_back(kept)
            return
        if self._is_end(token):
            self._read_to(len(generation.tokens) - 1)
            # Evaluation harnesses count on a plain completion scoring its last token too.
            if not self.request.phase and (scores := self._unread_scores[-1]):
                self.add_logprob(token, scores)
            self._end("stop")
            return
        self._read_to(self._cleared())
        if self._prose.stop is not None or (generation.guide and generation.guide.complete):
            self._read_to(len(generation.tokens))
            self._end("stop")
        elif len(generation.tokens) >= sampling.max_tokens:
            self._read_to(len(generation.tokens))
            self._end("length")

    def add_logprob(self, token: int, scores: Scores) -> None:
        pieces = self.generation.vocabulary.bytes
        best = [(pieces[other], logprob) for other, logprob in scores.best[: self.request.logprobs]]
        self._logprobs.append(Logprob(pieces[token], scores.logprob, best))

    def update(self, cached: int) -> Update:
        """What has happened since the last one."""
        generation = self.generation
        end: Finish | Failure | None = None
        if self.ended:
            interventions = list(generation.steering.interventions.values())
            counts = cached, len(generation.tokens), self._reasoning_tokens
            end = Finish(self.ended, self._prose.stop, *counts, interventions)
        written = len(generation.tokens) if self.ended else generation.read
        update = Update(
            self.request.id, self._events, self._logprobs, written - self._reported, end
        )
        self._events, self._logprobs, self._reported = [], [], written
        return update

    def _is_end(self, token: int) -> bool:
        sampling = self.request.sampling
        return (token in self._ends and not sampling.ignore_eos) or token in sampling.stop_token_ids

    def _cleared(self) -> int:
        """How many tokens steering lets the parser see. Takes back a marker that is guarded."""
        generation, steering = self.generation, self.generation.steering
        tokens = generation.tokens
        position, guard = steering.guards.review(generation.phase, tokens, generation.read)
        if guard and guard.report:
            steering.report(*guard.report)
        if guard and not guard.enforced:
            return len(tokens)
        if guard:
            steering.guards.retry(position, tokens[position], guard)
            self._take_back(position)
        elif generation.phase is Phase.THINKING:
            return min(position, steering.cleared(tokens, generation.read))
        return position

    def _take_back(self, position: int) -> None:
        del self._unread_scores[position - self.generation.read :]
        self.generation.roll_back(len(self.generation.tokens) - position)

    def _read_to(self, position: int) -> None:
        generation = self.generation
        for token in generation.tokens[generation.read : position]:
            if self._prose.stop is not None:
                return
            generation.read += 1
            if scores := self._unread_scores.pop(0):
                self.add_logprob(token, scores)
            was_thinking = generation.phase is Phase.THINKING
            events = generation.parser.feed(generation.decoder.decode(token))
            if was_thinking:
                generation.steering.note_thought(token)
            else:
                generation.steering.note_answer(token)
            self._show(events)
            if was_thinking or generation.phase is Phase.THINKING:
                self._reasoning_tokens += 1
                self._prose.after_marker()

    def _show(self, events: list[Event], last: bool = False) -> None:
        stoppable = self.generation.read > self.request.sampling.min_tokens
        for event in self._prose.tidy(events, stoppable=stoppable, last=last):
            self._called = self._called or isinstance(event, CallEnd)
            if isinstance(event, Content | CallStart):
                self.generation.steering.owes_answer = False
            self._events.append(event)

    def _end(self, reason: Literal["stop", "length"]) -> None:
        parser = self.generation.parser
        rest = parser.feed(self.generation.decoder.flush())
        self._show(rest + parser.finish(cut=reason == "length"), last=True)
        stopped = reason == "stop" or self._prose.stop is not None
        self.ended = ("tool_calls" if self._called else "stop") if stopped else "length"
