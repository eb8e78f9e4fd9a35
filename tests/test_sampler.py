from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from logits.cycles import CycleWatch
from logits.sampler import _largest, sample, uniform
from logits.settings import NO_TOKEN, Sampling

SETTINGS = st.builds(
    Sampling,
    max_tokens=st.just(1),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_p=st.sampled_from([1.0, 0.97, 0.5]),
    top_k=st.sampled_from([0, 3, 100, 9999]),
    min_p=st.sampled_from([0.0, 0.1]),
)


def random_logits(seed, rows=1, size=700):
    return torch.randn(rows, size, generator=torch.Generator().manual_seed(seed))


def expected_shares(logits, settings):
    expected = logits / settings.temperature
    for warper in (
        TopKLogitsWarper(settings.top_k or logits.shape[1]),
        TopPLogitsWarper(settings.top_p),
        MinPLogitsWarper(settings.min_p),
    ):
        expected = warper(None, expected)
    return expected.softmax(-1)[0]


@given(SETTINGS, st.integers(0, 99), st.sampled_from([700, 700, 4096, 4099]))
def test_the_distribution_is_the_one_that_transformers_defines(settings, seed, size):
    logits = random_logits(seed, size=size) * (1 if size == 700 else 3)
    # Evenly spaced draws give each token its share, to within one draw.
    count = 4000
    tokens = sample(
        logits.repeat(count, 1), [settings] * count, [(i + 0.5) / count for i in range(count)]
    )
    shares = torch.bincount(torch.tensor(tokens), minlength=size) / count
    assert (shares - expected_shares(logits, settings)).abs().max() < 1.1 / count


@given(st.lists(SETTINGS | st.just(Sampling(1, 0)), min_size=2, max_size=6), st.integers(0, 99))
def test_a_row_does_not_depend_on_its_batch(settings, seed):
    logits, draws = (
        random_logits(seed, len(settings)),
        [uniform(seed, row) for row in range(len(settings))],
    )
    alone = [
        sample(row[None].clone(), [own], [draw])[0]
        for row, own, draw in zip(logits, settings, draws, strict=True)
    ]
    assert sample(logits, settings, draws) == alone


@given(st.sampled_from([2, 40, 300]), st.integers(0, 99))
def test_the_top_k_of_a_long_row_are_exact(count, seed):
    logits = torch.randn(3, 49152, generator=torch.Generator().manual_seed(seed))
    logits[1, 640:700] += 9  # many in one block
    logits[2, 7] = torch.nan
    torch.testing.assert_close(_largest(logits, count), tuple(logits.topk(count)), equal_nan=True)


def test_draws_are_uniform():
    counts = Counter(int(10 * uniform(7, position)) for position in range(20_000))
    assert all(abs(count - 2000) < 150 for count in counts.values())


@pytest.mark.parametrize(
    "settings", [Sampling(1, 0), Sampling(1), Sampling(1, top_k=5), Sampling(1, top_p=0.5)]
)
@pytest.mark.parametrize("size", [700, 4096])
def test_a_row_with_nan_or_nothing_finite_fails_alone(settings, size):
    logits = random_logits(0, 3, size)
    logits[0, 5], logits[1] = torch.nan, -torch.inf
    first, second, third = sample(logits, [settings] * 3, [0.5] * 3)
    assert (first, second) == (NO_TOKEN, NO_TOKEN)
    assert third >= 0


@pytest.mark.parametrize("period", [1, 7, 300, 1000])
def test_a_cycle_is_noticed_at_its_third_copy(period):
    watch, length = CycleWatch(), period + max(384, 2 * period)
    found = [watch.add(position % period) for position in range(length)]
    assert found[-1] == period
    assert not any(found[:-1])


def test_a_table_with_a_counter_is_no_cycle():
    watch = CycleWatch()
    assert not any(watch.add(token) for row in range(600) for token in (1, 2, 3, 4, 100 + row))
