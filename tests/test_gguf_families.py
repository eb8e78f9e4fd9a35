"""Tiny random checkpoints, converted by llama.cpp, against transformers' logits for their source."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from runtime.errors import LoadError
from runtime.families import describe
from runtime.layers.linear import Linear
from runtime.layers.parameters import find
from runtime.weights.gguf.blocks import layout_of
from runtime.weights.gguf.config import config_from
from runtime.weights.gguf.header import Header, read_header
from runtime.weights.gguf.weights import GgufWeights
from runtime.weights.packed import Packed
from tests.converter import CONVERTER, FILE, convert
from tests.families import (
    TEXTS,
    TUNED,
    VOCAB,
    WRAPPED,
    edit_config,
    expected_logits,
    load,
    make_config,
    paged_logits,
    relative_errors,
    rope,
    save_random,
)

pytestmark = pytest.mark.skipif(not CONVERTER.is_dir(), reason="run `make .venv/converter`")

FULL = {"layer_types": ["full_attention"] * 2, "sliding_window": None}
LLAMA3 = rope(
    "llama3",
    rope_theta=5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
}
# GGUF has no place for some settings of the tiny configs, so these have what published models do.
PUBLISHED = {
    "llama/llama3 rope": LLAMA3 | {"max_position_embeddings": 131072},
    "mistral": {"sliding_window": None},
    "ministral3": rope(
        "yarn",
        factor=16.0,
        original_max_position_embeddings=64,
        llama_4_scaling_beta=0.3,
        mscale=1.0,
        mscale_all_dim=1.0,
    ),
    "qwen2": FULL | {"use_sliding_window": False},
    "gemma3_text": {
        "num_hidden_layers": 7,
        "layer_types": None,
        "query_pre_attn_scalar": 16,
        "rope_parameters": GEMMA3_ROPES,
    },
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_moe/many": {"mlp_only_layers": []},
    "granitemoehybrid/dense": {"num_experts_per_tok": 0},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "gpt_oss": {"swiglu_limit": 7.0, "max_position_embeddings": 131072},
    "glm4_moe_lite": {"rope_interleave": True},
    "lfm2": {"conv_bias": False},
}
# Every matrix has whole blocks of 32 inputs, and a value head is half a block.
WHOLE_BLOCKS = {"intermediate_size": 64, "moe_intermediate_size": 32}
PACKED_DELTA = WHOLE_BLOCKS | {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
PACKED_LATENT = WHOLE_BLOCKS | {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 16}
MERGED = {"fuse_qkv": True, "fuse_gate_up_exps": True}
Q8_0 = {"ftype": "MOSTLY_Q8_0"}


class Case(NamedTuple):
    family: str
    changes: dict = {}  # to its config
    options: dict = {}  # of the converter


EXACT = {name: Case(name) for name in TUNED | WRAPPED} | {
    "llama/merged": Case("llama/biases", options=MERGED),
    "llama/llama3.2 rope": Case(
        "llama/llama3 rope", {"rope_parameters": LLAMA3["rope_parameters"] | {"factor": 32.0}}
    ),
    "smollm3/usual": Case("smollm3", {"num_hidden_layers": 5, "no_rope_layers": None}),
    "gemma3_text/27b": Case("gemma3_text", {"num_hidden_layers": 62, "head_dim": 8}),
    "nemotron_h/dense": Case(
        "nemotron_h", {"layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"]}
    ),
    "qwen3_5_moe_text/merged": Case("qwen3_5_moe_text", options=MERGED),
    "gemma4_text/merged": Case("gemma4_text/experts", options=MERGED),
}
PACKED = {
    "llama/q8_0": Case("llama", {"intermediate_size": 64}, Q8_0),
    "qwen3_5_moe_text/q8_0": Case(
        "qwen3_5_moe_text", PACKED_DELTA | {"shared_expert_intermediate_size": 32}, Q8_0
    ),
    "deepseek_v3/q8_0": Case("deepseek_v3", PACKED_LATENT | {"q_lora_rank": 32}, Q8_0),
    "gemma4_text/q8_0": Case(
        "gemma4_text/experts", WHOLE_BLOCKS | {"moe_intermediate_size": 64}, Q8_0
    ),
    "gpt_oss/q8_0": Case("gpt_oss", options=Q8_0),
}


def save_source(case, folder):
    """In the form in which such checkpoints are published. Returns transformers' model."""
    config = make_config(case.family, **PUBLISHED.get(case.family, {}) | case.changes)
    if case.family in WRAPPED:
        return save_multimodal(config, folder)
    reference = save_random(config, folder)
    if config.model_type == "granitemoehybrid":
        spellings = {"full_attention": "attention", "linear_attention": "mamba"}
        edit_config(folder, layer_types=[spellings[kind] for kind in config.layer_types])
    if config.model_type.startswith("gemma"):  # The converter counts the tokens.
        tokenizer = {"model": {"vocab": list(range(VOCAB))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return reference


def save_multimodal(text, folder):
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model(
        text.model_type.removesuffix("_text"), text_config=text.to_dict(), vision_config=vision
    )
    reference = save_random(config, folder, AutoModelForImageTextToText)
    tensors = {
        name: (tensor.mT if ".experts." in name else tensor).clone().contiguous()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    return reference


class Converted(NamedTuple):
    folder: Path
    header: Header
    logits: torch.Tensor  # transformers', for the source

    def arrays(self):
        """Each tensor's values, as the `gguf` package decodes them."""
        tensors = gguf.GGUFReader(self.folder / FILE).tensors
        return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in tensors}

    def rewritten(self, folder, arrays, types=None):
        """With these tensors. Those that have `types` are given as bytes."""
        folder.mkdir(exist_ok=True)
        writer = gguf.GGUFWriter(folder / FILE, "none")
        for name, array in arrays.items():
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=(types or {}).get(name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        header = replace(read_header(folder / FILE), metadata=self.header.metadata)
        return self._replace(folder=folder, header=header)

    def edited(self, changes):
        """Keys start with "." for the architecture's name, and None removes one."""
        architecture = self.header.metadata["general.architecture"]
        named = {architecture + k if k[0] == "." else k: value for k, value in changes.items()}
        metadata = {k: v for k, v in (self.header.metadata | named).items() if v is not None}
        return self._replace(header=replace(self.header, metadata=metadata))

    def matrices(self):
        weights = GgufWeights(self.header, self.folder)
        decoder = describe(config_from(self.header), weights)
        return [linear.weight for linear in find(decoder, Linear)]

    def load(self):
        return load(self.folder, gguf=self.header, dtype="float32")

    def errors(self):
        model = self.load()
        assert model.path == "tuned"
        (ours,) = paged_logits(model, TEXTS[:1], [300])
        return relative_errors(ours, self.logits)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    cases = EXACT | PACKED
    folders = {name: tmp_path_factory.mktemp("gguf") for name in cases}
    logits = {
        name: expected_logits(save_source(case, folders[name]), TEXTS[0])
        for name, case in cases.items()
    }
    convert({folders[name]: case.options for name, case in cases.items()})
    return {
        name: Converted(folder, read_header(folder / FILE), logits[name])
        for name, folder in folders.items()
    }


@pytest.mark.parametrize("name", EXACT)
def test_matches_transformers_on_its_source(name, converted):
    assert converted[name].errors().max() < 2e-4


@pytest.mark.parametrize("name", PACKED)
def test_packed_matrices_have_the_values_of_their_unpacked_twins(name, converted, tmp_path):
    model = converted[name]
    assert_same_matrices(model, model.rewritten(tmp_path, model.arrays()))
    assert model.errors().median() < 0.06


def assert_same_matrices(model, twin):
    for ours, expected in zip(model.matrices(), twin.matrices(), strict=True):
        assert torch.equal(ours.whole(), expected.whole())


@pytest.mark.parametrize("name", PACKED)
def test_matrices_stay_packed_and_their_layouts_need_no_files(name, converted, tmp_path):
    model, packed = converted[name], 0
    planned = model._replace(folder=tmp_path).matrices()
    for plan, matrix in zip(planned, model.matrices(), strict=True):
        parts = torch.arange(matrix.shape[0]).split([run.rows for run in plan.runs])
        for run, rows in zip(plan.runs, parts, strict=True):
            values = matrix.read(rows)
            assert run.layout == (values.layout if isinstance(values, Packed) else None)
            packed += len(rows) * matrix.shape[1] if run.layout else 0
    stored = {
        name: np.prod(info.shape)
        for name, info in model.header.tensors.items()
        if info.type == Type.Q8_0 and "attn_k_b" not in name
    }
    tied = 0 if "output.weight" in stored else stored["token_embd.weight"]
    assert packed == sum(stored.values()) + tied


def test_experts_whose_halves_differ_in_type_keep_both_layouts(converted, tmp_path):
    model = converted["qwen3_5_moe_text/q8_0"]
    types = {"blk.0.ffn_gate_exps.weight": Type.Q4_0, "blk.0.ffn_up_exps.weight": Type.Q5_1}
    arrays = model.arrays()
    blocks = {name: gguf.quantize(arrays[name], kind) for name, kind in types.items()}
    mixed = model.rewritten(tmp_path / "mixed", arrays | blocks, types)
    (runs,) = [matrix.runs for matrix in mixed.matrices() if len(matrix.runs) > 1]
    assert runs == [(layout_of(kind), 32) for kind in types.values()] * 4
    assert_same_matrices(mixed, model.rewritten(tmp_path / "twin", mixed.arrays()))


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        ("llama/q8_0", "blk.0.attn_q"),
        ("qwen3_5_moe_text/q8_0", "blk.0.ffn_up_exps"),
        ("qwen3_5_moe_text/q8_0", "blk.0.ssm_out"),
        ("gemma4_text/q8_0", "blk.0.ffn_down_exps"),
    ],
)
def test_nvfp4_factors_are_applied_once(name, stem, converted, tmp_path):
    model, random = converted[name], np.random.default_rng(0)
    arrays, weight, scale = model.arrays(), f"{stem}.weight", f"{stem}.scale"
    *experts, outputs, inputs = arrays[weight].shape
    blocks = random.integers(0, 64, (*experts, outputs, inputs // 64 * 36), np.uint8)
    factors = 2 ** -np.arange(1, 1 + np.prod(experts), dtype=np.float32)
    values = gguf.dequantize(blocks, Type.NVFP4) * factors.reshape(*experts, 1, 1)
    neutral = {scale: np.ones_like(factors)} if scale in arrays else {}
    twin = model.rewritten(tmp_path / "twin", arrays | {weight: values} | neutral)
    arrays |= {weight: blocks, scale: factors, f"{stem}.input_scale": factors}
    packed = model.rewritten(tmp_path / "packed", arrays, {weight: Type.NVFP4})
    assert_same_matrices(packed, twin)
    (ours,), (expected,) = (paged_logits(each.load(), TEXTS[:1], [300]) for each in (packed, twin))
    assert relative_errors(ours, expected).median() < 0.02  # Packed products round their inputs.


def test_an_early_deepseek_file_with_a_whole_kv_b(converted, tmp_path):
    model = converted["deepseek_v3"]
    arrays = model.arrays()
    for layer in range(2):
        keys, values = (arrays.pop(f"blk.{layer}.attn_{role}_b.weight") for role in "kv")
        whole = np.concatenate([keys.swapaxes(1, 2), values], axis=1)
        arrays[f"blk.{layer}.attn_kv_b.weight"] = whole.reshape(-1, 16)
    early = {
        ".attention.head_count_kv": 4,
        ".attention.key_length": 24,
        ".attention.value_length": 12,
        ".attention.key_length_mla": None,
        ".attention.value_length_mla": None,
    }
    assert model.rewritten(tmp_path, arrays).edited(early).errors().max() < 2e-4


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt_oss", {".rope.scaling.yarn_truncate": None}),
        ("llama", {".attention.key_length": None, ".rope.freq_base": None}),
        ("smollm3/usual", {".attention.rope_pattern": None}),
        ("qwen3_5_text", {".attention.recurrent_layers": None}),
        (
            "llama/linear rope",
            {".rope.scaling.type": None, ".rope.scaling.factor": None, ".rope.scale_linear": 2.0},
        ),
    ],
)
def test_the_keys_of_earlier_converters(name, changes, converted):
    assert converted[name].edited(changes).errors().max() < 2e-4


def test_a_draft_head_is_left_out_but_no_other_tensor_is(converted, tmp_path):
    model = converted["glm4_moe"]
    extra = {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)}
    drafting = model.rewritten(tmp_path / "draft", model.arrays() | extra)
    assert drafting.edited({".block_count": 3, ".nextn_predict_layers": 1}).errors().max() < 2e-4
    with pytest.raises(LoadError, match=r"blk\.2\.nextn\.enorm"):
        drafting.load()


def test_download_fetches_what_is_missing_and_refuses_a_truncated_file(converted, tmp_path):
    model, fetched = converted["llama/q8_0"], []

    def fetch(names):
        fetched.extend(names)
        (tmp_path / FILE).write_bytes((model.folder / FILE).read_bytes()[:-100])

    with pytest.raises(LoadError, match=f"has no {FILE}"):
        GgufWeights(model.header, tmp_path).download()
    weights = GgufWeights(model.header, tmp_path, fetch=fetch)
    assert (weights.format, fetched) == ("GGUF Q8_0", [])
    with pytest.raises(LoadError, match="is truncated"):
        weights.download()
    assert fetched == [FILE]


def test_a_rope_that_was_assumed_is_checked_after_the_download(converted, tmp_path):
    def download(name):
        model, folder = converted[name], tmp_path / name
        folder.mkdir(parents=True, exist_ok=True)
        weights = GgufWeights(
            model.header, folder, fetch=lambda _: shutil.copy(model.folder / FILE, folder)
        )
        weights.download()

    download("llama/llama3 rope")
    with pytest.raises(LoadError, match="Start Reins again"):
        download("llama/llama3.2 rope")
    download("llama/llama3.2 rope")


@pytest.mark.parametrize("name", ["llama/llama3 rope", "gemma4_text"])
def test_other_divisors_of_the_rope_are_refused(name, converted, tmp_path):
    arrays = converted[name].arrays()
    arrays["rope_freqs.weight"] = arrays["rope_freqs.weight"][::-1]
    with pytest.raises(LoadError, match="rope_freqs"):
        converted[name].rewritten(tmp_path, arrays).load()


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llama", {"general.architecture": "rwkv7"}, "architecture is 'rwkv7'"),
        ("llama", {"general.architecture": None}, "no general.architecture"),
        ("llama", {"general.architecture": "clip"}, "mmproj"),
        ("llama", {"general.type": "adapter"}, "LoRA"),
        ("llama", {"prism.hadamard.version": 1}, "Hadamard"),
        ("qwen3", {".pooling_type": 3}, "embeds or ranks"),
        ("llama", {".attention.causal": False}, "embeds or ranks"),
        ("llama", {".attention.layer_norm_rms_epsilon": None}, "no llama.attention.layer_norm"),
        ("llama", {".rope.freq_base": float("nan")}, "freq_base is nan"),
        ("llama", {".block_count": 2**32 - 1}, "block_count is 4294967295"),
        ("llama", {".block_count": 1}, r"tensor blk\.1\."),
        ("llama", {".block_count": 3}, "lacks layer 2"),
        ("llama", {".attention.head_count": 0}, "head_count is 0"),
        ("llama", {".attention.head_count": "4\n"}, "head_count is '4"),
        ("llama", {".attention.head_count_kv": 3}, "4 and 3 heads"),
        ("llama", {".attention.head_count_kv": 1}, r"attn_k.weight is \[32, 64\]"),
        ("llama", {".embedding_length": 128}, "token_embd"),
        ("llama", {".rope.dimension_count": 8}, "turns 8"),
        ("llama", {".attention.clamp_kqv": 8.0}, "clamp_kqv"),
        ("llama/merged", {".attention.head_count_kv": 1}, "attn_k"),
        ("mixtral", {".expert_used_count": 5}, "expert_used_count is 5"),
        ("phi3", {".rope.scaling.type": "longrope"}, "longrope"),
        ("deepseek_v3", {".expert_gating_func": 1}, "softmax"),
        ("glm4", {".rope.dimension_sections": [2, 1, 1, 0]}, "dimension_sections"),
    ],
)
def test_refuses_settings_that_it_would_compute_wrongly(name, changes, cause, converted):
    with pytest.raises(LoadError, match=cause) as raised:
        converted[name].edited(changes).load()
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "removed", "added", "cause"),
    [
        ("phi3", None, "rope_factors_long.weight", "longrope"),
        ("deepseek_v3", "blk.1.exp_probs_b.bias", None, "DeepSeek-V2"),
        ("qwen3", "blk.1.attn_v.weight", None, "no tensor blk.1.attn_v.weight"),
        ("qwen3", None, "blk.1.attn_v.scale", "attn_v.scale"),
    ],
)
def test_refuses_tensors_that_do_not_fit(name, removed, added, cause, converted):
    model = converted[name]
    tensors = {key: info for key, info in model.header.tensors.items() if key != removed}
    if added:
        tensors[added] = tensors["output_norm.weight"]
    with pytest.raises(LoadError, match=cause):
        model._replace(header=replace(model.header, tensors=tensors)).load()
