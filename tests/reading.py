"""Helpers for tests of the parser and the grammars."""

import json
from functools import cache
from pathlib import Path

from llguidance import LLMatcher

from logits.guide import LIMITS, Guide
from parsers.events import fold
from parsers.formats import FORMATS
from parsers.grammar.frames import Demands
from parsers.grammar.reply import reply_grammar
from parsers.parser import Parser
from parsers.schemas import Answer
from parsers.schemas.normal import normalise
from parsers.transitions import Phase, starting_phase
from parsers.vocabulary import Vocabulary
from tests.checkpoints import byte_tokenizer, marker_tokens

CASES = [
    json.loads(line)
    for line in (Path(__file__).parent / "data/cases.jsonl").read_bytes().splitlines()
]
END_TOKEN = 256


def events(name, text, tools=None, size=None, thinking=False, cut=False):
    """`size` is a chunk's length, or a function that gives each one's."""
    tools = tools and {tool: normalise(schema, strict=False) for tool, schema in tools.items()}
    parser = Parser(FORMATS.get(name, name), tools, Phase.THINKING if thinking else None)
    found, at = [], 0
    while at < len(text):
        end = at + (size() if callable(size) else size or len(text))
        found, at = found + parser.feed(text[at:end]), end
    return found + parser.finish(cut=cut)


def read(*given, **named):
    return fold(events(*given, **named))


def calls(turn):
    return [(call.name, json.loads(call.arguments)) for call in turn.calls]


def typed(value):
    """In a form where true is not 1."""
    return json.dumps(value, sort_keys=True)


@cache
def vocabulary(name, as_tokens=True):
    """`name` may also be a format."""
    format = FORMATS.get(name, name)
    tokenizer = byte_tokenizer(marker_tokens(format) if as_tokens else ())
    return Vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), [END_TOKEN], format)


class Guided:
    """A grammar and a parser, following the same tokens as they do in the engine."""

    def __init__(self, name, *demands, as_tokens=True, thinking=False, answer=None, **more):
        self.words = words = vocabulary(name, as_tokens)
        answer = Answer(answer) if isinstance(answer, dict) else answer
        demands = Demands(*demands, answer=answer, **more)
        phase = Phase.THINKING if thinking else starting_phase(words.format, "", False)
        source, schemas, self.relaxations = reply_grammar(
            words.format, words.markers, words.silent - words.ends, phase, demands
        )
        self._start = LLMatcher(words.guidance, source, log_level=0, limits=LIMITS)
        assert not self._start.is_error(), self._start.get_error()
        self._parsing = schemas, phase
        self._structured = demands.answer is not None
        self.restart()

    def restart(self):
        self.guide = Guide(self.words, self._start)
        options = {
            "tokens": self.words.markers,
            "guided": True,
            "structured": self._structured,
        }
        self.parser = Parser(self.words.format, *self._parsing, **options)
        self.decoder, self.events = self.words.decoder(), []

    def take(self, token):
        if not self.guide.accept(token, self.parser.phase is Phase.CALL):
            return False
        self.events += (
            self.parser.finish()
            if token == END_TOKEN
            else self.parser.feed(self.decoder.decode(token))
        )
        return True

    def accepts(self, text):
        self.restart()
        return all(map(self.take, [*self.words.encode(self.words.markers.seal(text)), END_TOKEN]))

    def wander(self, rng, limit=1500):
        """Takes allowed tokens at random, leaning to those that close things. None if it never ends."""
        self.restart()
        closing = {*self.words.encode("\"'}]),<>/"), *self.words.seals, END_TOKEN}
        for _ in range(limit):
            if self.parser.phase is Phase.THINKING and not self.decoder.mid_character:
                format = self.words.format
                closer = format.messages.between if format.messages else format.thinking.closer
                assert all(map(self.take, self.words.encode(closer)))
            bits = int.from_bytes(self.guide.allowed(self.parser.phase is Phase.CALL), "little")
            allowed = [token for token in range(self.words.size) if bits >> token & 1]
            token = rng.choices(allowed, [25 if token in closing else 1 for token in allowed])[0]
            assert self.take(token)
            if token == END_TOKEN:
                return fold(self.events)
        return None
