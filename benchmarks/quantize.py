#!/usr/bin/env python3
"""Quantises a model with the tools that people use, and checks that Reins reads what they write.

    pip install auto-round llmcompressor gptqmodel nvidia-modelopt  # in a spare environment
    python -m benchmarks.quantize HuggingFaceTB/SmolLM2-135M-Instruct FOLDER [RECIPE ...]

A recipe writes FOLDER/RECIPE, unless that is there. Each matrix is then compared with what the
tool's own decoder gives, in that decoder's type, and the logits with transformers' on those
weights. Groups are 32 or 64, because that model is 576 wide.
"""

import copy
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from runtime.weights.checkpoint import StoredWeights
from runtime.weights.names import canonical
from runtime.weights.packed import unpacked
from tests.families import errors, load

TEXT = (Path(__file__).parents[1] / "README.md").read_text()


def auto_round(model, tokenizer, folder, format, **scheme):
    from auto_round import AutoRound

    tool = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **scheme)
    with tempfile.TemporaryDirectory() as parent:  # It chooses the name of its folder.
        tool.quantize_and_save(parent, format=format)
        shutil.copytree(next(Path(parent).rglob("config.json")).parent, folder)


def llmcompressor(model, tokenizer, folder, scheme, **weights):
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    group = preset_name_to_scheme(scheme, ["Linear"])
    # The default observer for 4-bit floats searches for minutes.
    group.weights = group.weights.model_copy(update=weights | {"observer": "memoryless_minmax"})
    ignore = ["lm_head", "re:.*router.*", "re:.*gate$"]
    recipe = QuantizationModifier(config_groups={"group_0": group}, ignore=ignore)
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    model.save_pretrained(folder, save_compressed=True)


def gptqmodel(model, tokenizer, folder, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
    tool = GPTQModel.load(model.name_or_path, config)
    tool.quantize([TEXT[:1500]])
    tool.save(str(folder))


def modelopt(model, tokenizer, folder, preset):
    from modelopt.torch import export, quantization

    tokens = tokenizer(TEXT[:300], return_tensors="pt").input_ids
    settings = copy.deepcopy(getattr(quantization, preset))
    quantization.quantize(model, settings, lambda model: model(tokens))
    export.export_hf_checkpoint(model, export_dir=folder)


MIXED = {"q_proj": {"bits": 8}, "down_proj": {"bits": 2, "group_size": 32}, "v_proj": {"bits": 16}}
RECIPES = {
    "awq": partial(auto_round, format="auto_awq", group_size=64, sym=False),
    "gptq": partial(auto_round, format="auto_gptq", group_size=64),
    "gptq-3bit": partial(auto_round, format="auto_gptq", bits=3, group_size=32, sym=False),
    "gptq-8bit-channel": partial(auto_round, format="auto_gptq", bits=8, group_size=-1),
    "gptq-act-order": partial(gptqmodel, group_size=64, desc_act=True, sym=False),
    "auto-round-mixed": partial(auto_round, format="auto_round", group_size=64, layer_config=MIXED),
    "auto-round-awq": partial(auto_round, format="auto_round", group_size=32, sym=False),
    "auto-round-v2": partial(auto_round, format="auto_round", bits=2, group_size=32, sym=False),
    "w4a16": partial(llmcompressor, scheme="W4A16", group_size=64),
    "w4a16-zeros": partial(llmcompressor, scheme="W4A16_ASYM", group_size=32),
    "w8a8": partial(llmcompressor, scheme="W8A8"),
    "fp8-channel": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    "fp8-block": partial(llmcompressor, scheme="FP8_BLOCK"),
    "nvfp4": partial(llmcompressor, scheme="NVFP4A16"),
    "mxfp4": partial(llmcompressor, scheme="MXFP4A16"),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
}


def decode_auto_round(own, settings, module):
    from auto_round.export.formats.awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    settings = settings | settings.get("extra_config", {}).get(module, {})
    bits, group = settings["bits"], settings["group_size"]
    packing = settings.get("packing_format", settings["quant_method"])
    if "awq" in packing:
        return dequantize_gemm(own["qweight"], own["qzeros"], own["scales"], bits, group).T
    linear = (qlinear_torch_zp if "gptq" in packing else qlinear_torch).QuantLinear
    words, outputs = own["qweight"].shape
    layer = linear(bits, group, words * 32 // bits, outputs, bias=False)
    own.pop("g_idx", None)  # It is in order, and with it the decoder drops some outputs.
    layer.load_state_dict(own)
    return layer._dequantize().T


def decode_gptqmodel(own, settings, module):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    names = "bits", "group_size", "sym", "desc_act"
    sizes = {"in_features": len(own["g_idx"]), "out_features": own["scales"].shape[1]}
    layer = TorchLinear(**{name: settings[name] for name in names}, **sizes, register_buffers=True)
    layer.load_state_dict(own)
    convert_gptq_v1_to_v2_format_module(layer, settings["bits"], torch.int32)
    layer.post_init()
    return layer.dequantize_weight().T


def decode_llmcompressor(own, settings, module):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    (group,) = settings["config_groups"].values()
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    return compressor.decompress(own, QuantizationScheme(**group))["weight"]


def decode_modelopt(own, settings, module):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = own["weight"], own["weight_scale"]
    if codes.dtype != torch.uint8:
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    tensor = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
    return tensor.dequantize(scale=scale, double_scale=own["weight_scale_2"], block_sizes={-1: 16})


DECODERS = {
    auto_round: decode_auto_round,
    gptqmodel: decode_gptqmodel,
    llmcompressor: decode_llmcompressor,
    modelopt: decode_modelopt,
}


def check(folder, decode):
    config = json.loads((folder / "config.json").read_text())
    settings, tensors = config.pop("quantization_config"), {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    weights = StoredWeights(folder, config=AutoConfig.from_pretrained(folder))
    scaled = [name for name in tensors if name.endswith((".scales", ".weight_scale"))]
    count = wrong = 0
    for module in (name.rpartition(".")[0] for name in scaled):
        names = [name for name in tensors if name.rpartition(".")[0] == module]
        own = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
        theirs = tensors[f"{module}.weight"] = decode(own, settings, module).contiguous()
        name, rows = canonical(f"{module}.weight"), torch.arange(theirs.shape[:-1].numel())
        ours = unpacked(weights.read(name, tuple(theirs.shape), theirs.dim() - 1, False, rows))
        count += theirs.numel()
        wrong += int((ours.to(theirs.dtype).view_as(theirs) != theirs).sum())
    with tempfile.TemporaryDirectory() as plain:
        Path(plain, "config.json").write_text(json.dumps(config))
        save_file(tensors, Path(plain, "model.safetensors"))
        reference = AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
        error = errors(load(folder, dtype="float32"), reference.requires_grad_(False)).median()
    print(
        f"{folder.name} ({weights.format}): {wrong} of {count} weights in {len(scaled)} matrices "
        f"differ in {theirs.dtype}. The logits' median error is {error:.1e}."
    )


def main(source: str, parent: str, *names: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    for name in names or RECIPES:
        if not (folder := Path(parent, name)).exists():
            model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
            RECIPES[name](model, tokenizer, folder)
            tokenizer.save_pretrained(folder)
        check(folder, DECODERS[RECIPES[name].func])


if __name__ == "__main__":
    main(*sys.argv[1:])
