"""On a GPU these run the real thing. Without one, the same kernels run in Triton's interpreter."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from runtime.batch import Span, flatten
from runtime.cuda.operations import CudaOperations
from runtime.decoder import TunedNetwork
from runtime.families import describe
from runtime.geometry import GELU, SILU, Convolution, Geometry, Heads, Recurrence, Rope, Routing
from runtime.model import Model
from runtime.operations import Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.selfcheck import disagreement
from runtime.stock.norms import replace_norms
from runtime.weights.checkpoint import StoredWeights
from runtime.weights.lazy import constant
from tests import families
from tests.gpu import DEVICE, GPU, needs_gpu
from tests.packed import LAYOUTS, random_weight

FLOAT32 = Precision(torch.float32)


PLAIN = Heads(2, 1, 16, 16, 0.25)
# Compute capabilities, with the KiB of shared memory that one block may have on each.
GPUS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def attended(ops, heads, spans, qkv):
    ops.begin(flatten([families.with_window(ops.layout.sliding, span) for span in spans]))
    sinks = torch.tensor([-1.0, 0.0, 2.0, 5.0], device=DEVICE) if heads.sinks else None
    return ops.attend(heads, ops.rotate_and_store(heads, *qkv), sinks)


@pytest.mark.parametrize(
    "heads",
    [
        Heads(2, 2, 16, 16, 0.25),
        Heads(6, 2, 24, 12, 0.2, Rope((1.0, 0.3, 0.01)), window=40),
        Heads(5, 1, 32, 32, 0.3, Rope((0.5,) * 16, 1.1), softcap=2.0),
        Heads(4, 2, 16, 16, 0.25, window=70, sinks=True),
    ],
    ids=["plain", "grouped and windowed", "softcap", "sinks"],
)
def test_attention_matches_the_reference_on_mixed_batches(heads):
    torch.manual_seed(0)
    # Behind two layers like it, one with a window lies in the second window page.
    geometry = Geometry((replace(heads), replace(heads), heads))
    both = [kind(geometry, FLOAT32, DEVICE) for kind in (CudaOperations, TorchOperations)]
    for ops in both:
        ops.allocate_cache(3 * 16)
        ops.cache.fill_(torch.nan)
    pages = [7, 2, 9, 0, 4, 15, 14, 13, 12, 11]
    for spans in (
        [Span([0] * 300, 0, pages, 0)],
        [Span([0], 300, pages, 0), Span([0] * 35, 64, [7, 2, 1, 3], 0), Span([0] * 3, 0, [5], 0)],
        [Span([0], 301, pages, 0)],
        [  # a prefix of all three, and a longer one of two
            Span([0] * 2, 128, [*pages[:4], 6], 0),
            Span([0], 302, pages, 0),
            Span([0] * 3, 288, [*pages[:9], 8], 0),
        ],
        [Span([0], 303, pages, 0), Span([0], 290, [*pages[:9], 8], 0)],
    ):
        rows = sum(len(span.tokens) for span in spans)
        widths = [heads.queries * heads.size, heads.kv * heads.size, heads.kv * heads.value_size]
        qkv = torch.randn(rows, sum(widths), device=DEVICE).split(widths, dim=1)
        ours, expected = (attended(ops, heads, spans, qkv) for ops in both)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "heads",
    [
        Heads(6, 2, 24, 12, 0.2, Rope((1.0, 0.3, 0.01)), window=8),
        Heads(4, 1, 32, 32, 0.3, softcap=2.0, sinks=True),
    ],
    ids=["grouped and windowed", "softcap and sinks"],
)
def test_an_int8_cache_matches_the_reference(heads):
    torch.manual_seed(0)
    geometry = Geometry((replace(heads), replace(heads), heads))
    precision = Precision(torch.float32, int8_cache=True)
    both = [kind(geometry, precision, DEVICE) for kind in (CudaOperations, TorchOperations)]
    for ops in both:
        ops.allocate_cache(3 * 3)
        ops.cache.fill_(-1)  # Four of these bytes are a NaN.
    widths = [heads.queries * heads.size, heads.kv * heads.size, heads.kv * heads.value_size]
    for spans in (
        [Span([0] * 33, 0, [2, 0], 0)],
        [Span([0], 33, [2, 0], 0), Span([0] * 2, 32, [2, 1], 0)],
    ):
        rows = sum(len(span.tokens) for span in spans)
        qkv = torch.randn(rows, sum(widths), device=DEVICE).split(widths, dim=1)
        ours, expected = (attended(ops, heads, spans, qkv) for ops in both)
        # An element that lies between two codes may be rounded to either.
        assert families.relative_errors(ours, expected).max() < 2e-3


@pytest.mark.parametrize("int8_cache", [False, True])
def test_latent_attention_matches_the_reference_when_its_heads_and_keys_are_split(int8_cache):
    torch.manual_seed(0)
    heads = Heads(18, 1, 8, 300, 0.06, Rope((1.0, 0.3)), latent=True)  # too many for one program
    precision = Precision(torch.float32, int8_cache=int8_cache)
    widths = [heads.queries * heads.size, heads.size, heads.value_size]
    spans = [Span([0] * 2, 256, range(9), 0), Span([0], 0, [9], 0)]
    earlier, qkv = (torch.randn(rows, sum(widths), device=DEVICE) for rows in (256, 3))
    latent_queries = torch.randn(3, heads.queries * heads.value_size, device=DEVICE)
    ours, reference = (
        kind(Geometry((heads,)), precision, DEVICE) for kind in (CudaOperations, TorchOperations)
    )
    reference.allocate_cache(10)
    reference.cache.view(torch.int8).fill_(-1)  # These bytes are NaN as any kind of float.
    reference.begin(flatten([Span([0] * 256, 0, range(8), 0)]))
    reference.rotate_and_store(heads, *earlier.split(widths, dim=1))
    ours.cache, results = reference.cache.clone(), []
    for ops in (ours, reference):
        ops.begin(flatten(spans))
        queries = ops.rotate_and_store(heads, *qkv.split(widths, dim=1))
        results.append(ops.attend(heads, queries, latent_queries=latent_queries))
    assert families.relative_errors(*results).max() < (2e-3 if int8_cache else 1e-5)


# Between them, these have every kind of layer. A GPU runs all the families, further down.
KINDS = [
    "llama/odd sizes",
    "ministral3",
    "gemma4_text",
    "gemma4_text/experts",
    "gpt_oss",
    "minimax_m2",
    "deepseek_v3",
    "lfm2",
    "qwen3_5_moe_text",
    "granitemoehybrid",
    "nemotron_h/latent",
]


@pytest.mark.parametrize("name", families.TUNED if os.environ.get("EVERY_KERNEL") else KINDS)
def test_decoder_matches_transformers_with_padding_and_a_rejected_draft(name, tmp_path):
    config = families.make_config(name)
    reference, weights = families.save_random(config, tmp_path), StoredWeights(tmp_path)
    network = TunedNetwork(describe(config, weights), weights, config.tie_word_embeddings)
    ops = CudaOperations(network.geometry, FLOAT32, DEVICE)
    network.load(ops)
    sliding = ops.layout.sliding
    ops.allocate_cache(4 * (1 + sliding.pages), slots=3)
    memory = ops.cache, ops.rings, ops.states
    for part in memory:
        part.fill_(torch.nan)
    runner = network.runner()

    def run(spans):
        return runner([sliding.spread(span) for span in spans])

    first, second = families.random_tokens(10, 1), families.random_tokens(2, 2)
    assert len(run([Span(first[:4], 0, [3], 0, state=2, revocable=1)])) == 0
    guessing = Span([*first[4:6], 9], 4, [3], 2, state=2, replayed=1, revocable=3)
    mixed = run([Span(second, 0, [2], 2, state=1), guessing]).cpu().clone()
    last = run([Span(first[6:9], 6, [3], 3, state=2, replayed=2)]).cpu()
    assert all(part[0].isnan().all() for part in memory), "a padding row wrote to the cache"
    expected = [families.expected_logits(reference, text) for text in (first, second)]
    wanted = torch.cat([expected[1], expected[0][5:9]])
    assert families.relative_errors(torch.cat([mixed[:3], last]), wanted).max() < 2e-4


@pytest.mark.parametrize("delta_rule", [False, True])
def test_states_match_the_reference_where_their_rings_wrap(delta_rule):
    torch.manual_seed(0)
    recurrence = Recurrence(2, 1, 6, 5, delta_rule)
    convolution = Convolution(sum(recurrence.widths[:3]), 4, SILU, recurrence.widths[3])
    geometry = Geometry((PLAIN,), (convolution,), (recurrence,))
    both = [kind(geometry, FLOAT32, DEVICE) for kind in (CudaOperations, TorchOperations)]
    filters, parameters = torch.randn(5, 22, device=DEVICE), -torch.rand(3, 2, device=DEVICE)
    for ops in both:
        ops.allocate_cache(2, slots=1)
    for start, rows, replayed, revocable in (
        (0, 20, 0, 12),
        (9, 3, 1, 3),
        (12, 7, 3, 0),
        (19, 1, 0, 1),
    ):
        x, results = torch.randn(rows, sum(recurrence.widths), device=DEVICE), []
        for ops in both:
            ops.begin(flatten([Span([0] * rows, start, [0], 0, 0, replayed, revocable)]))
            results.append(ops.recur(ops.convolve(x, convolution, filters), recurrence, parameters))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", LAYOUTS)
def test_packed_weights_unpack_bit_for_bit_and_multiply(name):
    ops, weight = (
        CudaOperations(Geometry((PLAIN,)), FLOAT32, DEVICE),
        random_weight(LAYOUTS[name], 40, 300),
    )
    matrix, expected = ops.matrix(weight), weight.whole().to(DEVICE)
    ops.begin(flatten([Span([39, 0, 17], 0, [0], 0)]))
    assert torch.equal(ops.embed(matrix, range(300)), expected[[39, 0, 17]])
    assert torch.equal(ops.embed(matrix, range(270, 290)), expected[[39, 0, 17], 270:290])
    for rows in (3, 300):  # Many rows go to cuBLAS.
        x = torch.randn(rows, 300, generator=torch.Generator().manual_seed(0)).to(DEVICE)
        torch.testing.assert_close(ops.linear(x, matrix), x @ expected.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [None, LAYOUTS["Q4_K"]], ids=["plain", "packed"])
@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("routed", [False, True])
def test_products_match_the_reference(routed, rows, layout):
    torch.manual_seed(0)
    count = 5 if routed else 1
    weight = random_weight(layout, count * 40, 300)
    bias, x = (torch.randn(shape, device=DEVICE) / 4 for shape in ((count * 40,), (rows, 300)))
    choices = torch.tensor([[3, n % 3] for n in range(rows)], device=DEVICE)  # 3 is busy, 4 idle
    results = []
    for kind in (CudaOperations, TorchOperations):
        ops = kind(Geometry((PLAIN,)), FLOAT32, DEVICE)
        matrix = ops.matrix(weight, bias, experts=count, gate=GELU)
        routes = ops.group(choices, count) if routed else None
        results.append(ops.linear(x, matrix, scale=0.5, routes=routes))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", [None, LAYOUTS["Q4_K"]], ids=["plain", "packed"])
@pytest.mark.parametrize("rows", [3, 40, 300])
def test_each_head_has_a_product_of_its_own(rows, layout):
    ops = CudaOperations(Geometry((PLAIN,)), FLOAT32, DEVICE)
    weight = random_weight(layout, 3 * 20, 70)
    x = torch.randn(rows, 3 * 70, generator=torch.Generator().manual_seed(0))
    expected = x @ torch.block_diag(*weight.whole().chunk(3)).T
    ours = ops.linear_by_head(x.to(DEVICE), ops.matrix(weight, experts=3))
    torch.testing.assert_close(ours.cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_still_chooses_distinct_experts():
    ops, routing = (
        CudaOperations(Geometry((PLAIN,)), FLOAT32, DEVICE),
        Routing(6, 3, groups=3, chosen_groups=2),
    )
    x, parameters = torch.full((1, 16), torch.nan, device=DEVICE), torch.ones(2, 6, device=DEVICE)
    choices, _ = ops.choose(x, ops.matrix(constant(1.0, 6, 16)), routing, parameters)
    assert len(set(choices[0].tolist()) & set(range(6))) == 3


@pytest.mark.parametrize(("name", "epsilon"), [("olmo3", 1), ("gemma2", 1), ("seed_oss", 9)])
def test_a_stock_norm_is_replaced_only_by_its_equal(name, epsilon, tmp_path):
    model = families.save_random(families.make_config(name), tmp_path).to(DEVICE)
    norm, x = model.model.norm, torch.randn(1, 3, model.config.hidden_size, device=DEVICE) / 100
    ops = CudaOperations(Geometry((PLAIN,)), FLOAT32, DEVICE)
    with torch.no_grad():
        expected = norm(x)
        replace_norms(norm, ops, model.config.rms_norm_eps * epsilon)
        torch.testing.assert_close(norm(x), expected)
    assert ("forward" in vars(norm)) == (epsilon == 1)


def test_the_check_at_start_passes_in_half_precision():
    geometry = Geometry((Heads(2, 1, 16, 16, 0.25, Rope((0.1,) * 8), window=4096),))
    precision = Precision(
        torch.bfloat16 if GPU else torch.float16
    )  # The interpreter has no bfloat16.
    assert (
        disagreement(lambda own: CudaOperations(own, precision, DEVICE), geometry, DEVICE) is None
    )


@pytest.mark.parametrize("capability", GPUS if os.environ.get("EVERY_KERNEL") else [75, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [
        sys.executable,
        "-m",
        "tests.gpu.compile_for",
        str(capability),
        str(GPUS[capability]),
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    compiled = [line.split() for line in result.stdout.splitlines()]
    assert {name for name, _ in compiled} == set(
        "norm pointwise rotate_and_store attend combine product choose group weighted_sum "
        "convolve remember recur unpack_rows _sample".split()
    )
    assert not [(name, size) for name, size in compiled if int(size) > GPUS[capability] << 10]


@needs_gpu
@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_on_the_gpu(name, tmp_path, caplog):
    reference = families.save_random(families.make_config(name), tmp_path)
    model = Model(ModelOptions(tmp_path, "cuda", kv_cache_memory=64 << 20))
    texts = [families.random_tokens(count, count) for count in (200, 9)]
    for ours, text in zip(families.paged_logits(model, texts, [41, 1, 1, 2]), texts, strict=True):
        assert (
            families.relative_errors(ours, families.expected_logits(reference, text)).max() < 2e-3
        )
    assert "tuned kernels are not used" not in caplog.text


@needs_gpu
@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, None) for name in families.FAMILIES if name not in families.STOCK_RECURRENT]
    + [("qwen3", "int8"), ("qwen3_moe", "int8")],
)
def test_each_family_replays_graphs_in_bfloat16(name, quantize, tmp_path, caplog):
    reference = families.save_random(families.make_config(name), tmp_path)
    model = Model(
        ModelOptions(tmp_path, "cuda", "bfloat16", kv_cache_memory=64 << 20, quantize=quantize)
    )
    texts = [families.random_tokens(count, count) for count in (200, 9)]
    for ours, text in zip(families.paged_logits(model, texts, [41, 1, 1, 2]), texts, strict=True):
        errors = families.relative_errors(ours, families.expected_logits(reference, text))
        assert errors.median() < (0.1 if quantize else 0.06)
    assert model.has_graphs
    assert not [record for record in caplog.records if record.name == "reins"]


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text"])
def test_the_engine_says_on_the_gpu_what_transformers_does(name, tmp_path):
    pytest.importorskip("llguidance")
    from tests.test_engine import Engine, assert_matches, make, request, run, varied_requests

    reference, model, plain = make(tmp_path, name, device="cuda", drafting=False)
    shared = families.random_tokens(200, 0)

    def requests():
        return [*varied_requests(), *(request(6 + n, [*shared, n]) for n in range(5))]

    expected, engine = run(plain, *requests()), Engine(model, plain._vocabulary)
    for _ in range(2):  # the second time, its earlier replies are there to draft from
        for own, ours, theirs in zip(requests(), run(engine, *requests()), expected, strict=True):
            assert ours.tokens == theirs.tokens
            if own.id > 5:
                assert_matches(reference, own.prompt, ours)
    assert engine.stats.drafts_accepted > 100


@needs_gpu
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_sessions_come_back_to_the_gpu_from_host_memory(name, tmp_path):
    pytest.importorskip("llguidance")
    from tests.test_engine import assert_sessions_come_back_from_host_memory

    reference = families.save_random(families.make_config(name), tmp_path)
    model = Model(ModelOptions(tmp_path, "cuda", kv_cache_memory=64 << 20))
    assert_sessions_come_back_from_host_memory(reference, model)
