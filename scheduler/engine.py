"""One step: plan, forward, then sample each sequence along its draft for as long as they agree."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass

from torch import Tensor

from logits.choice import Chooser, score
from logits.device import take
from logits.guide import GrammarError, Guide
from logits.processors import isolated
from logits.rationing import Ration
from logits.sampler import sample
from logits.settings import Sampling
from parsers.vocabulary import Vocabulary
from runtime.batch import Span, pages_for
from runtime.model import Model
from scheduler.cache import Cache
from scheduler.costs import StepCosts
from scheduler.drafts import Drafter, Guess, Tally, worthwhile
from scheduler.messages import Failure, Request, Stats, Update
from scheduler.planner import Plan, Planner
from scheduler.reply import Reply
from scheduler.sequence import Sequence
from scheduler.suffixes import Replies
from scheduler.tiers.store import Store
from scheduler.tiers.tiers import Tiers

log = logging.getLogger("reins")

LOAD_WAIT_SECONDS = 0.01  # Arrivals and aborts wait this long when there is nothing to compute.


@dataclass(eq=False)
class Job:
    sequence: Sequence
    reply: Reply
    drafter: Drafter | None
    scored: int = 1  # prompt tokens whose logprobs are reported; the first has none


@dataclass(eq=False)
class _Walk:
    """A job's rows of logits in this step: one for its next token, and one after each guess."""

    job: Job
    row: int
    draft: list[int]


class Engine:
    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        drafting: bool = True,
        stores: list[Store] | None = None,
    ) -> None:
        self.jobs: dict[int, Job] = {}
        self._model = model
        self._vocabulary = vocabulary
        self._drafting = drafting and model.can_roll_back
        self._costs = _measure(model)
        self._tiers = None
        if stores and model.transfers:
            self._tiers = Tiers(
                stores, model.transfers, model.fingerprint, model.sliding, self._costs
            )
        self.cache = Cache(model, self._tiers)
        self._planner = Planner(self.cache, self._costs, model.limits)
        self._unsettled: list[Job] = []  # their newest token is parsed during the next pass
        self._replies = Replies()
        self._tallies: dict[bool, Tally] = defaultdict(Tally)  # for greedy and sampled replies
        self._drafted = self._accepted = 0
        self._hurried = False

    @property
    def stats(self) -> Stats:
        planner, pages = self._planner, self.cache.pages
        used = self._model.cache_tokens * (pages.size - pages.available) // pages.size
        totals = planner.preemptions, self._drafted, self._accepted
        prefills = [sequence for sequence in planner.running if sequence.pending > 1]
        return Stats(
            len(planner.waiting),
            Counter(sequence.owner for sequence in planner.running),
            used,
            *totals,
            prefill_tokens=sum(len(sequence.tokens) for sequence in prefills),
            prefill_computed=sum(sequence.computed for sequence in prefills),
            loaded_tokens=self.cache.loaded_tokens,
        )

    def add(self, request: Request, guide: Guide | None = None) -> None:
        reply = Reply(request, self._vocabulary, guide)
        drafter = None
        if self._drafting:
            tally = self._tallies[request.sampling.greedy]
            drafter = Drafter(request, reply.generation, self._replies, tally)
        root = self.cache.pages.root(request.tenant)
        sequence = Sequence(
            request.id,
            reply.generation.text,
            root,
            request.score_prompt,
            request.owner,
            request.id - request.choice,
            request.tenant,
            request.history_length,
        )
        self.jobs[request.id] = Job(sequence, reply, drafter)
        self._planner.add(sequence)

    def abort(self, request_id: int) -> None:
        if job := self.jobs.pop(request_id, None):
            self._planner.remove(job.sequence)

    def close(self) -> None:
        """Lets the disk cache finish writing. Any thread may call it."""
        if self._tiers:
            self._tiers.close()

    def step(self) -> Iterator[list[Update]]:
        """Yields at least once. On a GPU, the last step's news comes while this one's pass runs."""
        plan = self._planner.plan()
        planned = [self.jobs[sequence.id] for sequence in plan]
        late = [job for job in self._unsettled if job.sequence.id in self.jobs]
        self._unsettled = []
        try:
            if plan:
                yield from self._compute(plan, planned, late)
            else:
                self._await_loads(late)
        except Exception as error:  # pages are published only once computed, so the cache is sound
            self._unsettled = []
            for job in planned + late:
                job.reply.generation.error = error
                self.cache.discard_state(job.sequence)
        if any(job.reply.generation.error for job in planned + late):
            # After some CUDA errors every call fails. Then this raises, and the engine exits.
            self._model.wait()
        unsettled = set(self._unsettled)
        updates = self._reports(j for j in dict.fromkeys(planned + late) if j not in unsettled)
        if updates or not late or not plan:
            yield updates

    def _compute(self, plan: Plan, planned: list[Job], late: list[Job]) -> Iterator[list[Update]]:
        # A first token does not wait for slow grammars, but they get every other step at least.
        self._hurried = not self._hurried and any(map(_awaits_first_token, planned))
        drafts = self._draft(plan)
        spans = [self.cache.span(s, count, drafts.get(s, [])) for s, count in plan.items()]
        started = time.perf_counter()
        logits = self._model.forward(spans)
        stopped = {job for job in late if not self._settle(job)}  # while a GPU is computing
        if late:
            yield self._reports(late)
        for job in late:
            if job.drafter and job not in stopped:
                job.drafter.search()
        walks, row = [], 0
        for job, (sequence, count), span in zip(planned, plan.items(), spans, strict=True):
            draft = drafts.get(sequence, [])
            row += span.outputs
            if job in stopped:
                continue
            if sequence.uncached:
                self._score_prompt(job, logits[row - span.outputs : row])
            self.cache.advance(sequence, count)
            if not sequence.pending:
                walks.append(_Walk(job, row - len(draft) - 1, draft))
        if not walks:  # or a long prompt's steps would queue up on a GPU, ahead of any arrival
            self._model.wait()
        chooser = Chooser(logits, look_ahead=self._model.asynchronous, hurried=self._hurried)
        while walks:
            walks = self._sample(chooser, logits, walks)
        work = sum(self._costs.work(s.start, len(s.tokens), s.outputs) for s in spans)
        self._costs.observe(work, time.perf_counter() - started)

    def _await_loads(self, late: list[Job]) -> None:
        for job in late:
            self._settle(job)
        loads = [sequence.load.future for sequence in self._planner.running if sequence.load]
        futures.wait(loads, LOAD_WAIT_SECONDS, futures.FIRST_COMPLETED)

    def _draft(self, plan: Plan) -> dict[Sequence, list[int]]:
        guesses: dict[Sequence, tuple[int, list[Guess]]] = {}
        jobs = (self.jobs[s.id] for s, count in plan.items() if count == s.pending)
        for job in Ration(self._hurried).turns({job: job.reply.generation.guide for job in jobs}):
            sequence, generation = job.sequence, job.reply.generation
            if job.drafter and not sequence.uncached:
                with isolated(generation):
                    if not self._model.asynchronous:  # or it was done during the last pass
                        job.drafter.search()
                    room = generation.sampling.max_tokens - len(generation.tokens) - 1
                    room = self.cache.draft_room(sequence, room)
                    guesses[sequence] = len(sequence.tokens), job.drafter.draft(room)
        work = sum(self._costs.work(s.computed, count, 1) for s, count in plan.items())
        rows = self._planner.spare_rows(plan)
        busy = any(count > 1 for count in plan.values())
        chosen = worthwhile(guesses, self._costs, work, rows, busy)
        drafts = {s: d for s, d in chosen.items() if d and self.cache.reserve(s, len(d))}
        self._drafted += sum(map(len, drafts.values()))
        return drafts

    def _score_prompt(self, job: Job, logits: Tensor) -> None:
        """Row i predicts the token after position `computed + i`. Preemption may repeat rows."""
        first, prompt = job.sequence.computed + 1, job.reply.request.prompt
        if tokens := prompt[job.scored : first + len(logits)]:
            rows = logits[job.scored - first :][: len(tokens)]
            scores = score(rows, tokens, job.reply.request.logprobs or 0)
            for token, own in zip(tokens, scores, strict=True):
                job.reply.add_logprob(token, own)
            job.scored += len(tokens)
        job.sequence.uncached = job.scored < len(prompt)

    def _sample(self, chooser: Chooser, logits: Tensor, walks: list[_Walk]) -> list[_Walk]:
        """One token for each walk. Returns those whose next guess was right."""
        rows = [range(walk.row, walk.row + len(walk.draft) + 1) for walk in walks]
        tokens = chooser.choose(rows, [walk.job.reply.generation for walk in walks])
        chosen = {walk: tokens[index] for index, walk in enumerate(walks) if index in tokens}
        for walk in walks:
            if walk not in chosen and not walk.job.reply.generation.error:
                self._planner.requeue(walk.job.sequence)  # A later step computes its row again.
        scored = [walk for walk in chosen if walk.job.reply.request.logprobs is not None]
        scores = {}
        if scored:
            best = max(walk.job.reply.request.logprobs or 0 for walk in scored)
            found = score(take(logits, [w.row for w in scored]), [chosen[w] for w in scored], best)
            scores = dict(zip(scored, found, strict=True))
        going_on = []
        for walk, token in chosen.items():
            job, drafted = walk.job, walk.draft[:1] == [token]
            last = job.reply.append(token, scores.get(walk))
            if job.drafter:
                job.drafter.observe(token)
            if self._model.asynchronous and not drafted and not last:
                self._unsettled.append(job)
            elif self._settle(job) and drafted:
                self.cache.advance(job.sequence, 1)
                self._accepted += 1
                going_on.append(_Walk(job, walk.row + 1, walk.draft[1:]))
        return going_on

    def _settle(self, job: Job) -> bool:
        """Has the newest token parsed. Returns whether the sequence simply goes on from it."""
        generation, rolled_back = job.reply.generation, 0
        with isolated(generation):
            rolled_back = job.reply.settle()
        if job.reply.ended or generation.error:
            return False
        if rolled_back:
            self._planner.requeue(job.sequence)
            if job.drafter:
                job.drafter.reindex()
        return not rolled_back

    def _reports(self, jobs: Iterable[Job]) -> list[Update]:
        updates = [self._report(job) for job in jobs if job.sequence.id in self.jobs]
        return [u for u in updates if u.events or u.logprobs or u.tokens or u.end]

    def _report(self, job: Job) -> Update:
        request_id = job.sequence.id
        if error := job.reply.generation.error:
            self.abort(request_id)
            return Update(request_id, [], [], end=failure(error))
        if job.reply.ended:
            job.sequence.finish_reason = job.reply.ended
            self.abort(request_id)
            if job.drafter:
                job.drafter.remember()
        return job.reply.update(job.sequence.cached or 0)


def _awaits_first_token(job: Job) -> bool:
    generation = job.reply.generation
    is_slow = generation.guide and generation.guide.usage.slow_seconds
    return not generation.tokens and not is_slow


def failure(error: Exception) -> Failure:
    if isinstance(error, GrammarError):
        return Failure(f"The schemas in this request cannot be enforced: {error}", status=400)
    log.error("A request failed", exc_info=error)
    return Failure(f"Generation failed: {type(error).__name__}: {error}")


def _measure(model: Model) -> StepCosts:
    """A first estimate from two small passes. They run before anything is cached."""

    def seconds(rows: int) -> float:
        started = time.perf_counter()
        logits = model.forward(
            [model.sliding.spread(Span([0] * rows, 0, [0] * pages_for(rows), 1))]
        )
        sample(logits, [Sampling(1, temperature=0)], [0.0])
        return time.perf_counter() - started

    seconds(1)
    floor, rows = seconds(1), min(model.limits.rows // 12, model.max_length)
    # If that many rows are still bound by memory, this errs high and the first prompts correct it.
    return StepCosts(model.cost_shares, floor, seconds(rows) / rows)
