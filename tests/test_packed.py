"""Packed matrices, on the CPU's kernels and on the reference operations."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.batch import Span, flatten
from runtime.cpu.operations import CpuOperations
from runtime.geometry import SILU, Geometry, Heads
from runtime.layers.linear import Linear, Role
from runtime.operations import Precision
from runtime.reference import TorchOperations
from runtime.selfcheck import disagreement
from runtime.weights.lazy import concatenate, in_memory
from runtime.weights.planes import from_planes, to_planes
from runtime.weights.rounding import INT4, INT6, INT8, rounded
from tests.families import relative_errors
from tests.packed import LAYOUTS, random_weight

CHECKED_ON_EVERY_CPU = ["Q4_K", "Q5_0", "Q6_K", "Q8_0", "IQ4_XS", "MXFP4", "ModelOpt", "FP8"]
GEOMETRY = Geometry((Heads(2, 1, 16, 16, 0.25),))
FLOAT32 = Precision(torch.float32)
quick = settings(derandomize=True, deadline=None, database=None, max_examples=30)


def cpu(precision=FLOAT32):
    return CpuOperations(GEOMETRY, precision, 200, 2)


def reference(precision=FLOAT32):
    return TorchOperations(GEOMETRY, precision, torch.device("cpu"))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def looked_up(ops, matrix, tokens, columns):
    run = ops.runner(lambda: ops.embed(matrix, columns))
    return run(flatten([Span(tokens, 0, range(9), len(tokens))]))


def check_cpu_kernels(name):
    ops, weight = cpu(Precision(torch.bfloat16)), random_weight(LAYOUTS[name], 70, 300)
    matrix, expected = ops.matrix(weight), weight.whole()
    assert torch.equal(looked_up(ops, matrix, range(70), range(7, 300)), expected[:, 7:])
    # These inputs lose nothing as bytes: each strip's largest is 127, alone or with its neighbour.
    x = (noise(200, 300) * 25).round().clamp(-63, 63)
    x[:70], x[:, ::32], x[:, 1::32] = 63 * expected.sign(), 127, 0
    product = partial(ops.linear, matrix=matrix)
    ours = ops.at_once(product, x)
    assert relative_errors(ours, x @ expected.T).max() < 1e-5
    assert torch.equal(ops.at_once(product, x[150:151]), ours[150:151])


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_cpu_unpacks_bit_for_bit_and_multiplies(name):
    check_cpu_kernels(name)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_0", "Q6_K", "7 bits", "Q8_0"])
def test_the_largest_codes_and_inputs_do_not_overflow(name):
    ops, weight = cpu(), random_weight(LAYOUTS[name], 2, 256)
    packed = weight.packed(torch.arange(2))
    packed.codes[0], packed.codes[1] = 0, 2**packed.layout.bits - 1
    weight, x = (
        replace(weight, read=packed.__getitem__),
        torch.tensor([[1.0], [-1.0]]).repeat(1, 256),
    )
    ours = ops.at_once(partial(ops.linear, matrix=ops.matrix(weight)), x)
    torch.testing.assert_close(ours, x @ weight.whole().T, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_reference_keeps_weights_packed_and_exact(name):
    ops, weight = reference(), random_weight(LAYOUTS[name], 70, 300)
    matrix = ops.matrix(weight)
    assert torch.equal(looked_up(ops, matrix, range(70), range(300)), weight.whole())
    stored = [matrix.weight, *(matrix.fields[name] for name in weight.layout.fields)]
    assert sum(part.nbytes for part in stored) == Linear(weight).nbytes(FLOAT32)


def test_one_huge_input_costs_only_its_own_strip_any_precision():
    ops, x, weight = cpu(), noise(4, 256), random_weight(None, 64, 256).whole()
    x[:, 0], weight[:, :32] = 3000, 0
    weight = rounded(in_memory(weight), INT6)
    ours = ops.at_once(partial(ops.linear, matrix=ops.matrix(weight)), x)
    assert relative_errors(ours, x @ weight.whole().T).max() < 0.01


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_gives_nan_and_spoils_no_other(poison):
    ops, x = cpu(), noise(3, 64)
    x[1, 40] = poison
    matrix = ops.matrix(random_weight(LAYOUTS["Q8_0"], 8, 64))
    ours = ops.at_once(partial(ops.linear, matrix=matrix), x)
    assert ours.isnan().all(dim=1).tolist() == [False, True, False]
    assert ours[[0, 2]].isfinite().all()


@quick
@given(st.integers(1, 8), st.integers(1, 5), st.randoms(use_true_random=False))
def test_planes_waste_no_bit_and_lose_none(bits, strips, rng):
    codes = torch.tensor([rng.choices(range(2**bits), k=32 * strips)], dtype=torch.uint8)
    words = torch.cat(to_planes(codes, bits), dim=1)
    assert words.nbytes * 8 == codes.numel() * bits
    assert torch.equal(from_planes(words, bits), codes)


@quick
@given(
    st.sampled_from([INT4, INT6, INT8]),
    st.integers(1, 100),
    st.integers(-30, 10),
    st.integers(-3, 3),
)
def test_rounding_moves_no_weight_by_more_than_half_a_step(layout, inputs, exponent, mean):
    values = (noise(4, inputs) + mean) * 2.0**exponent
    values[3] = 0
    ours = rounded(in_memory(values), layout).whole()
    step = 2 * values.abs().amax(dim=1, keepdim=True) / (2**layout.bits - 2)
    assert ((ours - values).abs() <= 0.51 * step).all()


def test_rounding_leaves_weights_that_are_already_as_small():
    small, large = (random_weight(LAYOUTS[name], 4, 256) for name in ("Q4_K", "Q8_0"))
    assert rounded(small, INT4).layout == rounded(small, INT8).layout == small.layout
    assert rounded(large, INT4).layout == INT4


SHUFFLED = tuple(torch.randperm(256, generator=torch.Generator().manual_seed(0)).tolist())
MIXED = [LAYOUTS["Q4_K"], LAYOUTS["Q6_K"], None, replace(INT4, order=SHUFFLED), LAYOUTS["FP8"]]


@pytest.mark.parametrize("make", [cpu, reference])
@quick
@given(
    layouts=st.lists(st.sampled_from(MIXED), min_size=2, max_size=2),
    experts=st.sampled_from([1, 3]),
    is_regular=st.booleans(),
    gated=st.booleans(),
    rounding=st.sampled_from([None, "int8"]),
)
def test_a_layer_whose_rows_differ_in_format_is_one_product(
    make, layouts, experts, is_regular, gated, rounding
):
    layouts = layouts * experts if is_regular else [*layouts * (experts - 1), *layouts[::-1]]
    weight = concatenate([random_weight(own, 24, 256, n) for n, own in enumerate(layouts)])
    bias, x, ops = noise(48 * experts), noise(5, 256), make(Precision(torch.float32, rounding))
    linear = Linear(weight, in_memory(bias), 0.5, SILU if gated else None, experts)
    linear.load(ops)
    expected = (x @ weight.whole().T + bias)[:, -48:]
    if gated:
        expected = torch.nn.functional.silu(expected[:, :24]) * expected[:, 24:]

    def through_the_last_expert(x, choices):
        return linear(ops, x, routes=ops.group(choices, experts) if experts > 1 else None)

    ours = ops.at_once(through_the_last_expert, x, torch.full((5, 1), experts - 1))
    assert relative_errors(ours, 0.5 * expected).max() < 0.02
    if is_regular and None not in layouts:
        assert linear.nbytes(FLOAT32) < 1.1 * linear.parameters


def test_a_router_is_never_rounded_and_a_table_less_than_a_layer():
    weight, precision = in_memory(noise(4, 256)), Precision(torch.bfloat16, "int4")
    bits = {role: Linear(weight, role=role).nbytes(precision) * 8 / 1024 for role in Role}
    assert bits == {Role.LAYER: 4.75, Role.HEAD: 6.5, Role.TABLE: 6.5, Role.ROUTER: 16}


def test_the_check_at_start_notices_a_wrong_packed_product(monkeypatch):
    samples = [random_weight(LAYOUTS["Q4_K"], 64, 256)]
    check = partial(
        disagreement, lambda own: CpuOperations(own, FLOAT32, 384, 2), GEOMETRY, torch.device("cpu")
    )
    assert check(samples) is None
    monkeypatch.setattr(
        "runtime.cpu.packing.to_planes", lambda codes, bits: to_planes(codes ^ 1, bits)
    )
    assert "packed weights are off" in check(samples)
