"""The scheduler's own time for a step, with no model.

python -m benchmarks.planning
"""

import random
import statistics
import time
from types import SimpleNamespace

from logits.tokens import Tokens
from runtime.batch import LIMITS, MOST_REVOCABLE
from runtime.network import CostShares
from runtime.paging import Sliding
from scheduler.cache import Cache
from scheduler.costs import StepCosts
from scheduler.planner import Planner
from scheduler.sequence import Sequence

PREFIX, WAITING, SNAPSHOTS = 32_000, 128, 512


class Scheduler:
    def __init__(self, pages, slots):
        def copy(_source, _target):
            pass

        sizes = {
            "pages": pages,
            "sliding": Sliding(),
            "slots": slots,
            "most_revocable": MOST_REVOCABLE,
            "asynchronous": False,
        }
        self.cache = Cache(SimpleNamespace(copy_pages=copy, copy_state=copy, **sizes))
        self.planner = Planner(self.cache, StepCosts(CostShares(), 1e-2, 1e-3), LIMITS["cpu"])
        self.added = 0

    def add(self, prefix, own):
        # Each request has integer objects of its own, as when it comes over a socket.
        prompt = [token + 1000 for token in prefix] + random.choices(range(50_000), k=own)
        self.added += 1
        root = self.cache.pages.root("")
        self.planner.add(Sequence(self.added, Tokens(prompt), root, request=self.added))

    def steps(self, reply):
        """Runs until all have finished, and returns the time that each step's plan took."""
        times = []
        while self.planner.waiting or self.planner.running:
            started = time.perf_counter()
            plan = self.planner.plan()
            times.append(time.perf_counter() - started)
            for sequence, count in plan.items():
                self.cache.span(sequence, count, [])
                self.cache.advance(sequence, count)
                if not sequence.pending:
                    sequence.tokens.append(7)
                if len(sequence.tokens.written) == reply:
                    self.planner.remove(sequence)
        return times


def report(label, times):
    slow = sum(seconds > 2e-3 for seconds in times)
    print(
        f"{label}: median {statistics.median(times) * 1e3:.2f} ms, longest "
        f"{max(times) * 1e3:.1f} ms, {slow} of {len(times)} steps over 2 ms"
    )


def main():
    random.seed(0)
    prefix = random.choices(range(50_000), k=PREFIX)
    for label, pages, slots in (
        ("wait for a shared prefix", 4000, 0),
        ("the same, with state", 4000, SNAPSHOTS),
        ("the same, and then for pages", 1100, 0),
    ):
        scheduler = Scheduler(pages, slots)
        for _ in range(WAITING + 1):
            scheduler.add(prefix, 200)
        report(f"{WAITING} requests {label}", scheduler.steps(reply=20))

    scheduler, lookups = Scheduler(8000, SNAPSHOTS), []
    for _ in range(SNAPSHOTS):
        scheduler.add(prefix, 12)  # These all hang on one page, which is the worst case.
        scheduler.steps(reply=2)
    latest = scheduler.cache.slots.latest

    def timed_latest(*arguments):
        started = time.perf_counter()
        found = latest(*arguments)
        lookups.append(time.perf_counter() - started)
        return found

    scheduler.cache.slots.latest, times = timed_latest, []
    for _ in range(20):
        scheduler.add(prefix, 200)
        times += scheduler.steps(reply=20)
    report(f"requests arrive among {SNAPSHOTS} snapshots", times)
    report("finding their snapshot alone", lookups)


if __name__ == "__main__":
    main()
