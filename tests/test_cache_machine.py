"""Random arrivals, aborts, restarts and faults, over every tier of the cache.

`World` checks each page and state that a pass reads, so a wrong one fails at once.
"""

import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from runtime.batch import MOST_REVOCABLE, PAGE_SIZE
from runtime.paging import Sliding
from scheduler.tiers.disk import DiskStore
from scheduler.tiers.store import HostStore
from tests.world import World

DAMAGES = {
    "deleted": lambda file, other: file.unlink(),
    "cut": lambda file, other: file.write_bytes(file.read_bytes()[:-3]),
    "zeroed": lambda file, other: file.write_bytes(file.read_bytes()[:-8] + bytes(8)),
    "another's": lambda file, other: file.write_bytes(other.read_bytes()),
}


def fail():
    raise MemoryError


class Machine(RuleBasedStateMachine):
    world = disk = None

    @initialize(
        state=st.sampled_from([(0, 0), (5, MOST_REVOCABLE), (9, MOST_REVOCABLE), (5, 0)]),
        sliding=st.sampled_from([Sliding(), Sliding(20, 1), Sliding(40, 2)]),
        host=st.sampled_from([0, 0, 60, 10_000]),
        disk=st.sampled_from([0, 200, 10_000]),
    )
    def start(self, state, sliding, host, disk):
        slots, revocable = state
        self.folder, self.host, self.disk = Path(tempfile.mkdtemp()), host, disk
        self.options = {
            "pages": sliding.pages_to_run(6 * PAGE_SIZE),
            "slots": slots,
            "revocable": revocable,
            "asynchronous": slots == 9,
            "sliding": sliding,
        }
        self.open()

    def open(self):
        stores = [HostStore(self.host)] if self.host else []
        stores += [DiskStore(self.folder, self.disk)] if self.disk else []
        self.world = World(**self.options, stores=stores)

    def close(self):
        self.world.drain()
        assert self.world.cache.pages.available == self.world.pages
        assert self.world.cache.slots.available == self.world.slots
        if self.world.tiers:
            self.world.tiers.close()

    @precondition(lambda self: self.disk)
    @rule()
    def restart(self):
        self.close()
        self.open()

    @precondition(lambda self: self.disk)
    @rule(damage=st.sampled_from(list(DAMAGES)), seed=st.integers(0, 99))
    def damage_some_files(self, damage, seed):
        files = sorted(self.folder.glob("*/*"))  # The index is one of them.
        for file, other in list(zip(files, reversed(files), strict=True))[seed % 5 :: 5]:
            with suppress(FileNotFoundError):  # It has just been evicted.
                DAMAGES[damage](file, other)

    @precondition(lambda self: self.world.tiers)
    @rule(fault=st.sampled_from([fail, lambda: time.sleep(0.001)]), steps=st.integers(1, 5))
    def run_while_copies_fail_or_lag(self, fault, steps):
        self.world.transfers.before_copy = fault
        self.run(steps, 0)
        self.world.transfers.before_copy = lambda: None

    @rule(
        shared=st.integers(1, 100),
        own=st.lists(st.integers(0, 1), max_size=20),
        new=st.integers(1, 70),
        tenant=st.sampled_from("aab"),
        uncached=st.sampled_from([False, False, True]),
        choices=st.sampled_from([1, 1, 2, 5]),
        calls=st.booleans(),
    )
    def arrive(self, shared, own, new, tenant, uncached, choices, calls):
        request = len(self.world.tenants) + 1
        for _ in range(choices):
            sequence = self.world.add([1] * shared + own, new, tenant, uncached, request, calls)
            sequence.history = shared

    @precondition(lambda self: self.world.lengths)
    @rule(choice=st.randoms(), requeue=st.booleans())
    def abort_or_rewind(self, choice, requeue):
        sequence = choice.choice(list(self.world.lengths))
        if requeue:
            sequence.tokens.roll_back(min(len(sequence.tokens.written), choice.randint(0, 3)))
            self.world.rollbacks += 1  # So it goes on with other tokens.
            self.world.planner.requeue(sequence)
        else:
            self.world.remove(sequence)

    @rule(steps=st.integers(1, 30), wrong_guesses=st.sampled_from([0, 2, 24]))
    def run(self, steps, wrong_guesses):
        for _ in range(steps):
            self.world.step(wrong_guesses)

    @invariant()
    def every_page_is_accounted_for(self):
        pool = self.world.cache.pages
        held = [block for sequence in self.world.planner.running for block in sequence.blocks]
        assert all(block.users == held.count(block) for block in held)
        used = [id_ for block in set(held) for id_ in block.ids]
        idle = [id_ for block in pool._idle._idle for id_ in block.ids]
        assert sorted(used + idle + pool._empty) == list(range(pool.size))
        assert pool.available == pool.size - len(used)
        assert not any(sequence.blocks for sequence in self.world.planner.waiting)

    @invariant()
    def every_slot_is_accounted_for(self):
        slots = self.world.cache.slots
        live = [s.state for s in self.world.planner.running if s.state is not None]
        saved = [snapshot.slot for own in slots._by_page.values() for snapshot in own]
        assert sorted(live + saved + slots._free) == list(range(slots.size))

    def teardown(self):
        if self.world:
            self.close()
            shutil.rmtree(self.folder)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=160, stateful_step_count=30)
