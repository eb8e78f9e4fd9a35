"""On a GPU these run the real thing. Without one, the same kernels run in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from runtime.architecture import Architecture, read_architecture
from runtime.batch import Span, flatten
from runtime.checkpoint import RandomWeights, StoredWeights
from runtime.cuda.operations import CudaOperations
from runtime.decoder import FusedNetwork
from runtime.model import Model
from runtime.operations import Geometry, Heads, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.selfcheck import disagreement
from runtime.stock.norms import replace_norms
from tests import families
from tests.gpu import DEVICE, GPU, needs_gpu

FLOAT32 = Precision(torch.float32)


def attended(ops, spans, qkv):
    ops.begin(flatten(spans))
    return ops.attend(ops.rotate_and_store(qkv.clone(), 0, None), 0)


@pytest.mark.parametrize(
    "heads",
    [
        Heads(2, 2, 16, 0.25),
        Heads(6, 2, 24, 0.2, window=40),
        Heads(5, 1, 32, 0.3, softcap=2.0),
        Heads(4, 2, 16, 0.25, window=70, sinks=torch.tensor([-1.0, 0.0, 2.0, 5.0], device=DEVICE)),
    ],
    ids=["plain", "grouped and windowed", "softcap", "sinks"],
)
@pytest.mark.parametrize("rotated", [False, True])
def test_attention_matches_the_reference_on_mixed_batches(heads, rotated):
    torch.manual_seed(0)
    geometry = Geometry((heads,), torch.rand(heads.size // 2 * rotated))
    both = [kind(geometry, FLOAT32, DEVICE) for kind in (CudaOperations, TorchOperations)]
    for ops in both:
        ops.allocate_cache(16)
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
    ):
        rows = sum(len(span.tokens) for span in spans)
        qkv = torch.randn(rows, (heads.queries + 2 * heads.kv) * heads.size, device=DEVICE)
        torch.testing.assert_close(
            *(attended(ops, spans, qkv) for ops in both), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("name", ["qwen3", "llama/odd sizes", "llama/biases"])
def test_decoder_matches_transformers_with_and_without_padding(name, tmp_path):
    config = families.make_config(name)
    reference = families.save_random(config, tmp_path)
    network = FusedNetwork(read_architecture(config), StoredWeights(tmp_path, lambda _: None))
    ops = CudaOperations(network.geometry, FLOAT32, DEVICE)
    network.load(ops)
    ops.allocate_cache(4)
    run = network.runner()
    first, second = families.random_tokens(44, 1), families.random_tokens(3, 2)
    assert len(run([Span(first[:39], 0, [0, 3], 0)])) == 0
    before = ops.cache[0].clone()
    mixed = run([Span(second, 0, [2], 2), Span(first[39:41], 39, [0, 3], 1)]).cpu().clone()
    last = run([Span(first[41:], 41, [0, 3], 3)]).cpu()
    assert torch.equal(ops.cache[0], before), "a padding row wrote to the cache"
    expected = [families.expected_logits(reference, text) for text in (first, second)]
    wanted = torch.cat([expected[1][1:], expected[0][40:]])
    assert families.relative_errors(torch.cat([mixed, last]), wanted).max() < 2e-4


@pytest.mark.parametrize("rows", [3, 40])
def test_int8_linear_matches_the_reference(rows):
    architecture = Architecture(
        Geometry((Heads(2, 1, 16, 0.25),), torch.rand(8)), 70, 40, 300, mlp_bias=True
    )
    results = []
    for kind in (CudaOperations, TorchOperations):
        network = FusedNetwork(architecture, RandomWeights(DEVICE))
        network.load(
            ops := kind(architecture.geometry, Precision(torch.float32, int8=True), DEVICE)
        )
        ops.allocate_cache(2)
        results.append(network.runner()([Span(range(rows), 0, [0, 1], 2)]))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("rows", [2, 9, 100])
def test_experts_match_the_reference(rows, int8):
    torch.manual_seed(0)
    weights, biases, x = (torch.randn(s, device=DEVICE) for s in [(5, 24, 40), (5, 40), (rows, 24)])
    choices = torch.tensor([[3, n % 3] for n in range(rows)], device=DEVICE)  # 3 is busy, 4 idle
    geometry, results = Geometry((Heads(2, 1, 16, 0.25),), torch.rand(8)), []
    for kind in (CudaOperations, TorchOperations):
        ops = kind(geometry, Precision(torch.float32, int8), DEVICE)
        results.append(
            ops.routed(x, ops.experts(weights.mT, biases), ops.route(choices.flatten(), 5), 2)
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "epsilon"), [("qwen3_moe", 1), ("gemma3_text", 1), ("gpt_oss", 9)]
)
def test_a_stock_norm_is_replaced_only_by_its_equal(name, epsilon, tmp_path):
    model = families.save_random(families.make_config(name), tmp_path).to(DEVICE)
    norm, x = model.model.norm, torch.randn(1, 3, model.config.hidden_size, device=DEVICE) / 100
    geometry = Geometry(
        (Heads(2, 1, 16, 1),), torch.rand(8), 1, model.config.rms_norm_eps * epsilon
    )
    with torch.no_grad():
        expected = norm(x)
        replace_norms(norm, CudaOperations(geometry, FLOAT32, DEVICE))
        torch.testing.assert_close(norm(x), expected)
    assert ("forward" in vars(norm)) == (epsilon == 1)


def test_the_check_at_start_passes_in_half_precision():
    geometry = Geometry((Heads(2, 1, 16, 0.25, window=4096),), torch.rand(8))
    precision = Precision(
        torch.bfloat16 if GPU else torch.float16
    )  # the interpreter has no bfloat16
    assert disagreement(lambda own: CudaOperations(own, precision, DEVICE), geometry, True) is None


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.gpu.compile_for", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    shared = {line.split()[0]: int(line.split()[1]) for line in sorted(result.stdout.splitlines())}
    assert set(shared) == {
        "norm",
        "gate",
        "rotate_and_store",
        "product",
        "route",
        "attend",
        "combine",
        "_sample",
    }
    assert (
        max(int(line.split()[1]) for line in result.stdout.splitlines())
        <= {80: 99, 90: 227}[capability] * 1024
    )


@needs_gpu
@pytest.mark.parametrize("name", [*families.FUSED, *families.STOCK, *families.RECURRENT])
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
    ("name", "int8"),
    [(name, False) for name in (*families.FUSED, *families.STOCK)]
    + [("qwen3", True), ("qwen3_moe", True)],
)
def test_each_family_replays_graphs_in_bfloat16(name, int8, tmp_path, caplog):
    reference = families.save_random(families.make_config(name), tmp_path)
    model = Model(ModelOptions(tmp_path, "cuda", "bfloat16", kv_cache_memory=64 << 20, int8=int8))
    texts = [families.random_tokens(count, count) for count in (200, 9)]
    for ours, text in zip(families.paged_logits(model, texts, [41, 1, 1, 2]), texts, strict=True):
        errors = families.relative_errors(ours, families.expected_logits(reference, text))
        assert errors.median() < (0.1 if int8 else 0.06)
    assert not [record for record in caplog.records if record.name == "reins"]


@needs_gpu
def test_the_engine_says_on_the_gpu_what_transformers_does(tmp_path):
    pytest.importorskip("llguidance")
    from tests.test_engine import Engine, assert_matches, make, request, run, varied_requests

    reference, model, plain = make(tmp_path, device="cuda", drafting=False)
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
