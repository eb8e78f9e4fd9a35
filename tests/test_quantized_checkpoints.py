"""Quantised safetensors: exact values, layouts before and after the download, and refusals."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from runtime.check import check
from runtime.errors import LoadError
from runtime.model import Model
from runtime.options import ModelOptions
from runtime.weights.checkpoint import StoredWeights
from runtime.weights.packed import LARGEST_GROUP, STRIP
from tests.families import TUNED, edit_config, errors, load, make_config, save_random
from tests.quantized import (
    FORMATS,
    compressed_format,
    fp8,
    gptq,
    gptq_format,
    integers,
    modelopt_fp8,
    modelopt_nvfp4,
    random_bytes,
)

MODULE = "model.layers.0.mlp.up_proj"
NAME, SHAPE = f"{MODULE}.weight", (160, 192)
LOGITS_ERROR = 0.05  # Kernels may round activations for packed matrices.


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def open_weights(folder, settings, fetch=lambda names: pytest.fail("It downloaded.")):
    return StoredWeights(folder, fetch=fetch, config=SimpleNamespace(quantization_config=settings))


def save(folder, tensors):
    (folder / "model.safetensors").unlink(missing_ok=True)  # The old tensors may be mapped.
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})


def named(module, stored):
    return {f"{module}.{name}": tensor for name, tensor in stored.items()}


def one_matrix(folder, settings, stored):
    save(folder, named(MODULE, stored))
    return open_weights(folder, settings)


def read(weights, rows=None):
    return weights.read(NAME, SHAPE, 1, False, torch.arange(SHAPE[0]) if rows is None else rows)


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_read_exactly_into_the_layout_that_was_planned(format, tmp_path):
    settings, make = FORMATS[format]
    stored, expected = make(*SHAPE)
    estimate = open_weights(tmp_path, settings).layout(NAME, SHAPE)
    weights = one_matrix(tmp_path, settings, stored)
    layout, rows = weights.layout(NAME, SHAPE), torch.randint(SHAPE[0], (300,))
    packed = read(weights, rows)
    assert torch.equal(packed.unpack().to(expected.dtype), expected[rows])
    assert packed.layout == layout
    assert layout.group == 16 or (layout.group % STRIP == 0 and layout.group <= LARGEST_GROUP)
    assert layout.block % max(layout.group, STRIP) == 0
    for name, field in layout.fields.items():
        tensor = packed.fields[name]
        assert (tensor.dtype, tensor.shape) == (field.dtype, (300, -(-SHAPE[1] // field.inputs)))
    assert estimate == replace(layout, order=(), scale_type=estimate.scale_type)
    assert weights.finish() == []


@pytest.mark.parametrize(("inputs", "group"), [(576, 192), (4096, 256), (1376, 128)])
def test_a_scale_for_a_whole_row_is_repeated_as_little_as_it_can_be(inputs, group, tmp_path):
    weights = open_weights(tmp_path, FORMATS["fp8 tensor"][0])
    assert weights.layout(NAME, (8, inputs)).group == group


@pytest.mark.parametrize("options", [{"group": 24}, {"order": "uneven"}])
def test_groups_that_no_kernel_takes_are_unpacked(options, tmp_path):
    settings, make = gptq_format(**options)
    stored, expected = make(*SHAPE)
    weights = one_matrix(tmp_path, settings, stored)
    assert weights.layout(NAME, SHAPE) is None
    assert torch.equal(read(weights), expected)


def test_stored_zeros_overrule_a_config_that_says_symmetric(tmp_path):
    settings, make = FORMATS["gptq symmetric"]
    stored, expected = make(*SHAPE)
    stored["qzeros"][-1, -1] -= 1 << 28
    expected[-1, -32:] += stored["scales"][-1, -1]
    assert torch.equal(read(one_matrix(tmp_path, settings, stored)).unpack(), expected)


@pytest.mark.parametrize("is_used", [True, False])
def test_compressed_tensors_g_idx_reorders_the_inputs(is_used, tmp_path):
    settings, make = FORMATS["w4a16"]
    stored, expected = make(*SHAPE)
    groups = torch.arange(SHAPE[1]) // 32
    stored["weight_g_idx"] = torch.full_like(groups, -1)
    if is_used:
        stored["weight_g_idx"] = groups[torch.randperm(SHAPE[1])]
        codes = (expected / stored["weight_scale"][:, groups]).round()
        expected = codes * stored["weight_scale"][:, stored["weight_g_idx"]]
    assert torch.equal(read(one_matrix(tmp_path, settings, stored)).unpack(), expected)


@pytest.mark.parametrize("outputs", [64, 128])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("block", [None, [32, 32], [1, 64]])
def test_stacked_fp8_experts(block, transposed, outputs, tmp_path):
    name, shape = "model.layers.0.mlp.experts.down_proj", (3, outputs, 64)
    stored, expected = fp8(*shape, block=block)
    tensors = {name + key.removeprefix("weight"): tensor for key, tensor in stored.items()}
    save(tmp_path, {k: t.mT if transposed and t.dim() == 3 else t for k, t in tensors.items()})
    weights = open_weights(tmp_path, {"quant_method": "fp8", "weight_block_size": [32, 32]})
    rows = torch.randperm(3 * outputs)
    packed = weights.read(name, shape, 2, transposed, rows)
    assert torch.equal(packed.unpack(), expected.flatten(0, 1)[rows])
    assert packed.layout == weights.layout(name, shape)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("format", ["gptq act-order", "awq", "w8a16 zeros", "modelopt fp8"])
def test_what_has_been_read_does_not_stay_mapped(format, tmp_path):
    settings, make = FORMATS[format]
    weights = one_matrix(tmp_path, settings, make(*SHAPE)[0])
    packed = read(weights)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text(), packed.layout


@pytest.mark.parametrize(
    ("format", "part", "damage", "reason"),
    [
        ("awq", "scales", lambda t: t[::2], "qzeros is I32"),
        ("awq", "scales", torch.Tensor.int, "should be F32 or F16 or BF16"),
        ("awq", "qweight", lambda t: t.T, "qweight is I32"),
        ("awq", "qzeros", None, "no tensor .*qzeros"),
        ("gptq 4 bits", "qweight", lambda t: t[1:], "192 inputs"),
        ("gptq 4 bits", "qzeros", lambda t: t[:, 1:], "qzeros is I32"),
        ("gptq 4 bits", "qzeros", torch.Tensor.half, "should be I32"),
        ("gptq act-order", "g_idx", lambda t: t + 1, "group that has no scale"),
        ("gptq act-order", "g_idx", lambda t: t[1:], r"describes \[192\]"),
        ("gptq act-order", "g_idx", torch.Tensor.float, "should be I64 or I32"),
        ("gptq act-order", "g_idx", None, "no tensor .*g_idx"),
        ("w4a16", "weight_scale", lambda t: t[:, ::2], "no group size"),
        ("w4a16", "weight_shape", lambda t: t * 2, "values are not"),
        ("w4a16 zeros", "weight_zero_point", None, "no tensor .*zero_point"),
        ("w4a16 zeros", "weight_zero_point", lambda t: t.T, "zero_point is I32"),
        ("w8a8", "weight_scale", None, "no tensor .*weight_scale"),
        ("fp8 block", "weight_scale_inv", lambda t: t.T, "no group size"),
        ("fp8 block", "weight", lambda t: t.view(torch.float8_e5m2), "F8_E5M2"),
        ("nvfp4", "weight_global_scale", None, "no tensor .*global_scale"),
        ("nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "no group size"),
        ("modelopt nvfp4", "weight_scale_2", lambda t: t.repeat(2), "no group size"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(format, part, damage, reason, tmp_path):
    settings, make = FORMATS[format]
    stored, _ = make(*SHAPE)
    tensor = stored.pop(part)
    if damage:
        stored[part] = damage(tensor)
    with pytest.raises(LoadError, match=reason):
        read(one_matrix(tmp_path, settings, stored))


def test_gptq_zeros_are_not_guessed_at_without_a_config(tmp_path):
    with pytest.raises(LoadError, match="does not say so"):
        read(one_matrix(tmp_path, None, gptq(*SHAPE, group=-1)[0]))


def test_scaled_inputs_are_refused(tmp_path):
    settings, make = FORMATS["modelopt nvfp4"]
    with pytest.raises(LoadError, match="pre_quant_scale"):
        one_matrix(tmp_path, settings, make(*SHAPE)[0] | {"pre_quant_scale": torch.rand(192)})


def changed(name, **changes):
    return FORMATS[name][0] | changes


def transform(location):
    return {"config_groups": {"u": {"type": "hadamard", "apply": [{"location": location}]}}}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "exl3"}, "exl3"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (changed("awq", version="gemv"), "gemv"),
        (changed("awq", version="marlin"), "marlin"),
        (changed("awq", group_size=0), "groups of 0"),
        (changed("awq", modules_to_not_convert=3), "Cannot use the quantization config"),
        (changed("gptq v2", checkpoint_format="marlin"), "marlin"),
        (changed("gptq v2", bits=5), "bit width is 5"),
        (changed("gptq v2", dynamic={"-:(": {}}), "Cannot use the quantization config"),
        ({"quant_method": "gptq"}, "no 'bits'"),
        (changed("auto-round v2", packing_format="auto_round:mlx"), "mlx"),
        (changed("auto-round v2", rotation_config={"block_size": 32}), "rotation_config"),
        (changed("w4a16", format="marlin-24"), "marlin-24"),
        (changed("w4a16", sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (changed("w4a16", transform_config=transform("input")), "transform's location is input"),
        (changed("fp8 block", fmt="e5m2"), "e5m2"),
        (changed("fp8 block", weight_scale_semantics="inverse"), "weight_scale_semantics"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (changed("modelopt nvfp4", pre_quant_scale=True), "pre_quant_scale"),
    ],
)
def test_a_config_that_cannot_be_read_is_refused_before_the_download(settings, reason, tmp_path):
    make_config("llama", dtype="bfloat16").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(LoadError, match=reason):
        Model(ModelOptions(tmp_path, "cpu"), fetch=lambda names: pytest.fail("It downloaded."))


def test_transforms_and_sparsity_that_are_already_in_the_weights_are_accepted(tmp_path):
    extras = {"transform_config": transform("weight_input"), "sparsity_config": {"format": "dense"}}
    assert open_weights(tmp_path, changed("w4a16", **extras)).format == "compressed-tensors 4-bit"


def test_the_formats_name_has_every_bit_width(tmp_path):
    settings = changed("gptq v2", dynamic={".*attn.*": {"bits": 8}})
    assert open_weights(tmp_path, settings).format == "GPTQ 4/8-bit"


def test_a_pattern_that_would_never_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.weights.quantized.schemes.PATTERN_SECONDS", 0.01)
    weights = open_weights(tmp_path, changed("w4a16", ignore=[r"re:(.*?)(.|..|...)*\1\1\d{3}"]))
    with pytest.raises(LoadError, match="too long"):
        weights.layout(f"{MODULE}.{'ab' * 40}.weight", SHAPE)


Q_PROJ, EXPERT = "model.layers.1.self_attn.q_proj", "model.layers.1.mlp.experts.7.up_proj"
ESTIMATED = MODULE, Q_PROJ, EXPERT, "lm_head", "model.embed_tokens", "model.layers.1.mlp.gate"
BY_NAME = integers(8, strategy="channel")[0]["config_groups"]["group_0"] | {
    "targets": [r"re:model\.language_model\.layers\.\d+\.self_attn\..*"]
}


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        (changed("awq", modules_to_not_convert=["self_attn"]), [4, 0, 4, 0, 0, 0]),
        (changed("gptq v2", lm_head=True), [4, 4, 4, 4, 0, 0]),
        (
            changed("gptq v2", modules_in_block_to_quantize=[["self_attn.q_proj"]]),
            [0, 4, 0, 0, 0, 0],
        ),
        (
            changed("gptq v2", dynamic={"-:.*attn.*": {}, "+:.*experts.*": {"bits": 2}}),
            [4, 0, 2, 0, 0, 0],
        ),
        (
            changed("auto-round v2", extra_config={MODULE: {"bits": 16}, ".*attn.*": {"bits": 8}}),
            [0, 8, 4, 0, 0, 0],
        ),
        (changed("w4a16", ignore=["re:.*experts.*"]), [4, 4, 0, 4, 0, 0]),
        (
            changed("w4a16", config_groups=changed("w4a16")["config_groups"] | {"own": BY_NAME}),
            [4, 8, 4, 0, 0, 0],
        ),
        (changed("fp8 block", ignored_layers=["model.layers.1.mlp"]), [8, 8, 0, 0, 0, 0]),
        (
            {"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.1.*"]},
            [4, 0, 0, 4, 0, 0],
        ),
    ],
)
def test_the_estimate_follows_the_configs_lists(settings, bits, tmp_path):
    weights = open_weights(tmp_path, settings)
    layouts = [weights.layout(f"{module}.weight", SHAPE) for module in ESTIMATED]
    assert [layout.bits if layout else 0 for layout in layouts] == bits


def quantize_model(folder, family, choose):
    """`choose` gives each module's format. Returns transformers' model with the same weights."""
    sizes = {"intermediate_size": 96, "moe_intermediate_size": 32}
    if family == "deepseek_v3":  # Act-order needs several groups to shuffle.
        sizes |= {"q_lora_rank": 32, "kv_lora_rank": 64, "v_head_dim": 16}
    save_random(make_config(family, **sizes), folder)
    plain, packed = load_file(folder / "model.safetensors"), {}
    for name, tensor in plain.items():
        if name.endswith("proj.weight"):
            module = name.removesuffix(".weight")
            stored, plain[name] = choose(module)(*tensor.shape)
            packed |= named(module, stored)
        else:
            packed[name] = tensor
    save(folder, plain)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    save(folder, packed)
    return reference.requires_grad_(False)


def assert_matches(model, reference):
    """The median, because rounding can change a token's experts."""
    assert errors(model, reference).median() < LOGITS_ERROR


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("qwen3_moe", "awq"),
        ("qwen3_moe", "gptq act-order"),
        ("qwen3_moe", "fp8 block"),
        ("deepseek_v3", "gptq act-order"),
        ("deepseek_v3", "fp8 block"),
        ("olmo3", "fp8 block"),
        ("olmo3", "fp8 tensor"),
    ],
)
def test_a_quantised_model_matches_transformers(family, format, tmp_path):
    settings, make = FORMATS[format]
    reference = quantize_model(tmp_path, family, lambda module: make)
    edit_config(tmp_path, quantization_config=settings)
    model = load(tmp_path)
    assert_matches(model, reference)
    assert model.path == ("tuned" if family in TUNED else "stock")


def test_modelopt_may_mix_formats_and_keep_its_config_apart(tmp_path):
    reference = quantize_model(
        tmp_path, "qwen3_moe", lambda module: modelopt_nvfp4 if "mlp" in module else modelopt_fp8
    )
    layers = {"mlp": {"quant_algo": "NVFP4"}, "self_attn": {"quant_algo": "FP8"}}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert StoredWeights(tmp_path).format == "FP8 + NVFP4"
    assert_matches(load(tmp_path), reference)


@pytest.mark.parametrize(
    ("settings", "make", "reason"),
    [
        (*FORMATS["awq"], "awq, and for a model that is off the tuned path"),
        (FORMATS["fp8 tensor"][0], modelopt_fp8, "does not apply its scales"),
    ],
)
def test_the_stock_path_refuses_what_it_cannot_expand(settings, make, reason, tmp_path):
    quantize_model(tmp_path, "olmo3", lambda module: make)
    edit_config(tmp_path, quantization_config=settings)
    with pytest.raises(LoadError, match=reason):
        load(tmp_path)


@pytest.mark.parametrize(("value", "left"), [(0.0, []), (1.0, [f"{MODULE}.bias"])])
def test_a_bias_that_the_config_lacks_is_left_out_only_if_it_is_blank(value, left, tmp_path):
    settings, make = FORMATS["gptq 4 bits"]
    weights = one_matrix(tmp_path, settings, make(*SHAPE)[0] | {"bias": torch.full((160,), value)})
    read(weights)
    assert weights.finish() == left


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    reference = save_random(make_config("gpt_oss"), tmp_path)
    tensors, expected = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = random_bytes(experts, outputs, inputs // 32, 16)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
        expected[name] = reference.get_parameter(name).mT
    save(tmp_path, tensors)
    weights = open_weights(tmp_path, {"quant_method": "mxfp4"})
    for name, stack in expected.items():
        packed = weights.read(name, stack.shape, 2, True, torch.arange(stack.shape[:2].numel()))
        assert torch.equal(packed.unpack(), stack.flatten(0, 1))
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_matches(load(tmp_path), reference)
    edit_config(tmp_path, dtype=None)  # as gpt-oss is published
    assert load(tmp_path).precision == "bfloat16"


def test_the_earlier_name_of_compressed_tensors_config_stays_on_the_tuned_path(tmp_path):
    config = make_config("llama")
    config.compression_config = compressed_format("pack-quantized", 4, "int", "channel")[0]
    config.save_pretrained(tmp_path)
    report = check(ModelOptions(tmp_path, "cpu"))
    assert (report.tuned, report.format) == (True, "compressed-tensors 4-bit")


def test_experts_in_act_order_are_planned_as_unpacked(tmp_path):
    weights = open_weights(tmp_path, {"quant_method": "gptq", "bits": 4, "desc_act": True})
    assert weights.layout("model.layers.0.self_attn.q_proj.weight", SHAPE)
    assert not weights.layout("model.layers.0.mlp.experts.3.up_proj.weight", SHAPE)
