"""Reads each tool's quantization_config, and refuses whatever would give the weights a meaning
that the readers do not know.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import regex

from runtime.errors import LoadError, one_line, refusal
from runtime.weights.quantized.schemes import (
    MXFP4,
    NVFP4,
    Modules,
    Quantization,
    Rule,
    Scheme,
    fp8,
    integers,
)

Settings = dict[str, Any]

MODELOPT_FILE = "hf_quant_config.json"

_LAYERS = "layers"  # names every linear layer but the head
_MXFP4, _NVFP4 = Scheme("MXFP4", MXFP4), Scheme("NVFP4", NVFP4)
_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}
_AUTO_ROUND_GPTQ_VERSIONS = {
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,
    "auto_round:gptqmodel": 2,
    "auto_round": 2,
    "auto_round:auto_awq": None,
    "auto_round:awq": None,
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
_COMPRESSED_CLASSES = {"Linear": [_LAYERS, "lm_head"], "Embedding": ["embed_tokens"]}
_MODELOPT_SCHEMES = {
    "FP8": fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": fp8(),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def read_quantization(config: Any, folder: Path) -> Quantization:
    try:
        if not (settings := _find_settings(config, folder)):
            return Quantization()
        name = _method_name(settings)
        if name not in METHODS:
            raise refusal(f"it is quantised with {name}, and only {', '.join(METHODS)} can be read")
        quantization = METHODS[name].read(settings)
    except KeyError as error:
        raise LoadError(f"The quantization config has no {error}. Check the model.") from error
    except (AttributeError, TypeError, ValueError, OSError, regex.error) as error:
        raise LoadError(f"Cannot use the quantization config: {one_line(error)}.") from error
    quantization.method = name
    return quantization


def _find_settings(config: Any, folder: Path) -> Settings | None:
    for owner in (config, getattr(config, "text_config", None)):
        for key in ("quantization_config", "compression_config", "quantization"):
            if settings := getattr(owner, key, None):
                return dict(settings)
    if (file := folder / MODELOPT_FILE).is_file():
        return {"quant_method": "modelopt", **json.loads(file.read_bytes())["quantization"]}
    return None


def _method_name(settings: Settings) -> str:
    """Some tools, or their early versions, state no quant_method."""
    if "quant_algo" in settings:
        return "modelopt"
    if "quant_method" in settings:
        return str(settings["quant_method"]).lower()
    if "load_in_4bit" in settings or "load_in_8bit" in settings:
        return "bitsandbytes"
    return "MLX" if "group_size" in settings else "a method that it does not name"


def _expect(what: str, value: Any, known: Collection[Any]) -> None:
    if value not in known:
        raise refusal(f"its {what} is {value}, and only {', '.join(map(str, known))} can be read")


def _forbid(settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise refusal(f"its quantization config has {key}, which Reins does not apply")


def _rules(entries: Iterable[tuple[str, Scheme | None]]) -> list[Rule]:
    """A rule for each scheme, since a config may have an entry for every matrix."""
    names = defaultdict(list)
    for name, scheme in entries:
        names[scheme].append(name)
    return [Rule(Modules(own), scheme) for scheme, own in names.items()]


def _ignored(settings: Settings) -> Rule:
    keys = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
    return Rule(Modules(name for key in keys for name in settings.get(key) or ()), None)


def _fp8(settings: Settings) -> Quantization:
    kind = settings.get("fmt") or settings.get("format") or "e4m3"
    _expect("FP8 type", kind, ("e4m3", "float8_e4m3fn"))
    # GPTQModel's scales can be true inverses, under the name that others give to factors.
    _forbid(settings, "weight_scale_semantics")
    scheme = fp8(settings.get("weight_block_size", (128, 128)))
    return Quantization(rules=[_ignored(settings), Rule(Modules([_LAYERS]), scheme)])


def _mxfp4(settings: Settings) -> Quantization:
    return Quantization(rules=[_ignored(settings), Rule(Modules(["experts"]), _MXFP4)])


def _awq(settings: Settings) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        _expect("AWQ packing", str(settings.get(key) or "gemm").lower(), ["gemm"])
    _expect("AWQ bit width", settings.get("bits", 4), [4])
    scheme = integers("AWQ", 4, settings.get("group_size", 128), symmetric=False)
    return Quantization(rules=[_ignored(settings), Rule(Modules([_LAYERS]), scheme)])


def _gptq_scheme(settings: Settings, tool: str = "GPTQ") -> Scheme | None:
    if settings["bits"] >= 16:
        return None
    _expect(f"{tool} bit width", settings["bits"], (2, 3, 4, 8))
    group, symmetric = settings.get("group_size", 128), settings.get("sym", True)
    return integers(tool, settings["bits"], group, symmetric)


def _gptq(settings: Settings) -> Quantization:
    packing = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _expect("GPTQ packing", packing, _GPTQ_VERSIONS)
    _expect("GPTQ pack_dtype", settings.get("pack_dtype", "int32"), ["int32"])
    _forbid(settings, "is_marlin_format", "rotation")
    overrides = _rules(
        (f"re:{pattern[2:]}", None)
        if pattern.startswith("-:")
        else (f"re:{pattern.removeprefix('+:')}", _gptq_scheme(settings | changes))
        for pattern, changes in (settings.get("dynamic") or {}).items()
    )
    steps = settings.get("modules_in_block_to_quantize") or [[_LAYERS]]
    targets = [name for step in steps for name in step]
    if settings.get("lm_head"):
        targets.append("lm_head")
    return Quantization(
        rules=[_ignored(settings), *overrides, Rule(Modules(targets), _gptq_scheme(settings))],
        gptq_version=_GPTQ_VERSIONS[packing],
        act_order=bool(settings.get("desc_act")) and not settings.get("static_groups"),
    )


def _auto_round(settings: Settings) -> Quantization:
    packing = settings["packing_format"]
    _expect("auto-round packing", packing, _AUTO_ROUND_GPTQ_VERSIONS)
    _expect("auto-round data_type", settings.get("data_type", "int"), ["int"])
    _forbid(settings, "rotation_config", "spinquant_config", "hadamard_config")
    overrides = _rules(
        (f"re:{name}" if "*" in name else name, _gptq_scheme(settings | changes, "auto-round"))
        for name, changes in (settings.get("extra_config") or {}).items()
    )
    return Quantization(
        rules=[*overrides, Rule(Modules([_LAYERS]), _gptq_scheme(settings, "auto-round"))],
        gptq_version=_AUTO_ROUND_GPTQ_VERSIONS[packing],
    )


def _compressed_tensors(settings: Settings) -> Quantization:
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _expect("sparsity format", sparsity, ["dense"])
    for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        for transform in group["apply"]:  # Those of weights were applied before they were saved.
            _expect(
                "transform's location", transform["location"], ("weight_input", "weight_output")
            )
    groups = [
        each for each in (settings.get("config_groups") or {}).values() if each.get("weights")
    ]
    by_name, by_class = [], []  # A target that is a name takes precedence.
    for group in groups:
        packing = group.get("format") or settings["format"]
        scheme = _compressed_scheme(group["weights"], packing)
        by_name.append(Rule(Modules(group["targets"]), scheme))
        classes = (_COMPRESSED_CLASSES.get(target, []) for target in group["targets"])
        by_class.append(Rule(Modules(name for names in classes for name in names), scheme))
    orders = {group["weights"].get("actorder") for group in groups}
    return Quantization(
        rules=[_ignored(settings), *by_name, *by_class], act_order=orders == {"group"}
    )


def _compressed_scheme(weights: Settings, packing: str) -> Scheme:
    _expect("compressed-tensors format", packing, _COMPRESSED_FORMATS)
    bits, group = weights["num_bits"], weights.get("group_size")
    rows, inputs = weights.get("block_structure") or (1, group)
    if weights["type"] == "int":
        stored_bits = 8 if packing in ("int-quantized", "naive-quantized") else bits
        scheme = integers("compressed-tensors", stored_bits, inputs, weights.get("symmetric", True))
        return scheme._replace(block_rows=rows)
    if bits == 8:
        return fp8((rows, inputs))
    _expect("float format", f"{bits} bits by {group}", ("4 bits by 16", "4 bits by 32"))
    return _NVFP4 if group == NVFP4.group else _MXFP4


def _modelopt(settings: Settings) -> Quantization:
    def scheme(entry: Settings) -> Scheme:
        _expect("ModelOpt algorithm", entry["quant_algo"], _MODELOPT_SCHEMES)
        return _MODELOPT_SCHEMES[entry["quant_algo"]]

    _forbid(settings, "pre_quant_scale")
    if settings["quant_algo"] is None:  # Only the cache is quantised.
        return Quantization()
    if settings["quant_algo"] == "MIXED_PRECISION":
        rules = _rules((name, scheme(own)) for name, own in settings["quantized_layers"].items())
    else:
        rules = [Rule(Modules([_LAYERS, "lm_head"]), scheme(settings))]
    return Quantization(rules=[_ignored(settings), *rules])


class Method(NamedTuple):
    read: Callable[[Settings], Quantization]
    # The config that has transformers expand it as it loads. Its own kernels would be code that is
    # fetched from the hub.
    stock_config: str | None = None


METHODS = {
    "awq": Method(_awq),
    "gptq": Method(_gptq),
    "auto-round": Method(_auto_round),
    "compressed-tensors": Method(_compressed_tensors),
    "fp8": Method(_fp8, "FineGrainedFP8Config"),
    "mxfp4": Method(_mxfp4, "Mxfp4Config"),
    "modelopt": Method(_modelopt),
}
