"""On a GPU these run the real thing. Without one, the same kernels run in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from logits.sampler import sample
from logits.settings import Sampling
from runtime.architecture import Architecture, read_architecture
from runtime.batch import Span, flatten
from runtime.checkpoint import RandomWeights, StoredWeights
from runtime.cuda import graphs, operations
from runtime.cuda.operations import CudaOperations
from runtime.decoder import FusedNetwork
from runtime.model import Model
from runtime.operations import Geometry, Heads, Precision
from runtime.options import ModelOptions
from runtime.reference import TorchOperations
from runtime.selfcheck import disagreement
from tests import families

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
FLOAT32 = Precision(torch.float32)
needs_gpu = pytest.mark.skipif(not GPU, reason="there is no GPU")


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    if not GPU:  # the interpreter runs them one after another
        monkeypatch.setattr(operations, "PROGRAMS", 8)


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
        ops.allocate_cache(10)
        ops.cache.fill_(torch.nan)
    pages = [7, 2, 9, 0, 4]
    for spans in (
        [Span([0] * 140, 0, pages, 0)],
        [Span([0], 140, pages, 0), Span([0] * 35, 64, [7, 2, 1, 3], 0), Span([0] * 3, 0, [5], 0)],
        [Span([0], 141, pages, 0)],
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


def test_int8_linear_matches_the_reference():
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
        results.append(network.runner()([Span(range(40), 0, [0, 1], 2)]))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_the_check_at_start_passes_in_half_precision():
    geometry = Geometry((Heads(2, 1, 16, 0.25, window=4096),), torch.rand(8))
    precision = Precision(
        torch.bfloat16 if GPU else torch.float16
    )  # the interpreter has no bfloat16
    assert disagreement(lambda own: CudaOperations(own, precision, DEVICE), geometry, True) is None


def test_static_buffers_keep_their_addresses_and_forget_the_last_batch():
    static = graphs.StaticBatch(4, DEVICE)
    addresses = static.tokens.data_ptr(), static.tiles.data_ptr(), static.page_tables.data_ptr()
    static.fill(flatten([Span(range(1, 10), 30, [3, 1], 9)]))
    small = flatten([Span([5, 6], 0, [2], 1), Span([7], 33, [0, 1], 1)])
    static.fill(small)
    assert static.size_for(small) == 4
    assert static.tokens[:5].tolist() == [7, 5, 6, 0, 0]
    assert static.slots[:5].tolist() == [33, 64, 65, -1, -1]
    assert static.tiles[:4].tolist() == [[0, 1, 1], [1, 1, 0], [2, 1, 0], [3, 1, 0]]
    assert addresses == (
        static.tokens.data_ptr(),
        static.tiles.data_ptr(),
        static.page_tables.data_ptr(),
    )
    assert static.size_for(flatten([Span(range(33), 0, [0, 1], 1)])) is None


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.gpu.compile_for", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    shared = {line.split()[0]: int(line.split()[1]) for line in sorted(result.stdout.splitlines())}
    assert set(shared) == {"norm", "gate", "rotate_and_store", "int8_linear", "attend", "combine"}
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
def test_sampling_on_the_gpu_agrees_with_the_cpu():
    logits = 4 * torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    settings = [
        Sampling(1, 0),
        Sampling(1),
        Sampling(1, top_k=40),
        Sampling(1, top_p=0.9, min_p=0.01),
    ]
    draws = [0.1, 0.4, 0.6, 0.9]
    assert sample(logits.cuda(), settings, draws) == sample(logits.clone(), settings, draws)
