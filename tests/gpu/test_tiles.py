from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.batch import PAGE_SIZE, Span, flatten
from runtime.cuda.tiles import cut

# Each sequence is a path down a tree of runs of pages, and then some rows of its own.
BRANCH = st.tuples(st.integers(0, 1), st.sampled_from([1, 5, 12]))
SEQUENCE = st.tuples(st.lists(BRANCH, max_size=3), st.integers(0, 40), st.sampled_from([1, 3, 50]))


def batch_of(sequences):
    ids, spans = {}, []
    for number, (path, past, rows) in enumerate(sequences):
        names = [(*path[: depth + 1], n) for depth, run in enumerate(path) for n in range(run[1])]
        start = len(names) * PAGE_SIZE + past
        names += [(number, n) for n in range((past + rows) // PAGE_SIZE + 1)]
        spans.append(Span([0] * rows, start, [ids.setdefault(n, len(ids)) for n in names], 1))
    return flatten(spans)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.lists(SEQUENCE, min_size=1, max_size=12), st.sampled_from([1, 4, 32]), st.integers(1, 99))
def test_each_row_sees_each_of_its_keys_once_through_its_own_pages(sequences, height, wanted):
    batch = batch_of(sequences)
    tiles, parts = cut(batch, height, wanted)
    seen = [np.zeros(position + 1, int) for position in batch.positions]
    numbers = [[] for _ in seen]
    for first, rows, begin, end, part, span in tiles:
        assert 0 < rows <= height
        pages = slice(begin // PAGE_SIZE, (end - 1) // PAGE_SIZE + 1)
        for row in range(first, first + rows):
            own = batch.page_tables[batch.spans[row]]
            assert (own[pages] == batch.page_tables[span, pages]).all()
            seen[row][begin:end] += 1
            numbers[row].append(part)
    assert all((counts == 1).all() for counts in seen)
    assert [sorted(own) for own in numbers] == [list(range(count)) for count in parts]


def test_a_shared_prefix_is_read_once():
    batch = batch_of([([(0, 100), (n % 2, 10)], 7, 1) for n in range(16)])
    keys = Counter()
    for _, rows, begin, end, *_ in cut(batch, 16, 64).tiles:
        keys[rows] += end - begin
    assert keys == {16: 100 * PAGE_SIZE, 8: 2 * 10 * PAGE_SIZE, 1: 16 * 8}
