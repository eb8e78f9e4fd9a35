import pytest
import torch

pytest.importorskip("triton")

from logits import kernel, sampler
from logits.settings import NO_TOKEN, Sampling
from tests.gpu import DEVICE, GPU, needs_gpu
from tests.test_sampler import expected_shares

SIZE, DRAWS = (20_000, 20_000) if GPU else (50, 60)  # the interpreter is slow
SETTINGS = [
    Sampling(1),
    Sampling(1, 0.3, min_p=0.1),
    Sampling(1, top_k=3),
    Sampling(1, 2.0, top_p=0.5),
    Sampling(1, 0.8, top_k=20, top_p=0.9, min_p=0.05),
    Sampling(1, top_k=10**400, top_p=0.97),
]


@pytest.fixture(autouse=True)
def few_lanes(monkeypatch):
    if not GPU:
        monkeypatch.setattr(kernel, "LANES", 16)


def random_logits(rows=1):
    return 3 * torch.randn(rows, SIZE, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("settings", SETTINGS)
def test_the_distribution_is_the_one_that_transformers_defines(settings):
    logits = random_logits()
    logits[0, ::3] = -torch.inf
    draws = [(i + 0.5) / DRAWS for i in range(DRAWS)]
    tokens = kernel.sample(logits.to(DEVICE).repeat(DRAWS, 1), [settings] * DRAWS, draws)
    shares = torch.bincount(torch.tensor(tokens), minlength=SIZE) / DRAWS
    expected = expected_shares(logits, settings)
    assert (shares - expected).abs().max() < 1.1 / DRAWS
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53])
def test_the_only_token_left_is_taken_at_either_end(draw):
    logits = torch.full((len(SETTINGS), SIZE), -torch.inf, device=DEVICE)
    logits[:, 37] = -1e30
    assert set(kernel.sample(logits, SETTINGS, [draw] * len(SETTINGS))) == {37}


def test_greedy_takes_the_first_of_equals():
    logits = random_logits(3).clamp(max=2)
    tokens = kernel.sample(logits.to(DEVICE), [Sampling(1, 0)] * 3, [0.5] * 3)
    assert tokens == logits.argmax(dim=1).tolist()


@pytest.mark.parametrize("settings", [Sampling(1, 0), SETTINGS[4]])
def test_a_row_with_nan_or_nothing_finite_fails_alone(settings):
    logits = random_logits(3).to(DEVICE)
    logits[0, 5], logits[1] = torch.nan, -torch.inf
    first, second, third = kernel.sample(logits, [settings] * 3, [0.5] * 3)
    assert (first, second) == (NO_TOKEN, NO_TOKEN)
    assert third >= 0


@needs_gpu
def test_the_kernel_passes_its_check_at_start():
    assert sampler._sampler(DEVICE, 151_936) is kernel.sample
