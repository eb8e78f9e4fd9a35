"""What a config says of its matrices, in the same terms whichever tool wrote it."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import regex
import torch

from runtime.errors import LoadError
from runtime.weights.names import canonical
from runtime.weights.packed import E2M1, Layout
from runtime.weights.quantized.groups import fitted
from runtime.weights.source import Shape

WHOLE_ROW = 1 << 30  # the size of a group or block that covers a row of any length
PATTERN_SECONDS = 1.0  # A config's regular expressions may take any time.

# These layouts are as checkpoints store them, before their groups are fitted to the kernels.
FP8 = Layout(8, WHOLE_ROW, torch.float32, is_fp8=True)
MXFP4 = Layout(4, 32, torch.float8_e8m0fnu, table=E2M1)
NVFP4 = Layout(4, 16, torch.float8_e4m3fn, table=E2M1, block=WHOLE_ROW, factor_type=torch.float32)

_ROUTER = re.compile(r"\.(gate|router(\.proj)?|shared_expert_gate)$")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


class Scheme(NamedTuple):
    name: str
    layout: Layout
    block_rows: int = 1  # how many rows share their scales


class Modules:
    """Some of a model's modules. A name may be any run of parts of a module's own, and may have
    wildcards. After `re:` it is a regular expression, which must match from the start.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names, self._patterns = set(), []
        for name in names:
            if name.startswith("re:"):
                # Plain dots match all that escaped ones do, and let `canonical` see the prefix.
                self._patterns.append(regex.compile(canonical(name[3:].replace(r"\.", "."))))
            elif "*" in name:
                self._patterns.append(regex.compile(fnmatch.translate(canonical(name) + "*")))
            else:
                self._names.add(canonical(f"{name}.").rstrip("."))

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (parts[start:end] for end in range(len(parts) + 1) for start in range(end))
        if any(".".join(run) in self._names for run in runs):
            return True
        try:
            return any(each.match(module, timeout=PATTERN_SECONDS) for each in self._patterns)
        except TimeoutError as error:
            raise LoadError("A pattern in quantization_config takes too long to match.") from error


class Rule(NamedTuple):
    modules: Modules
    scheme: Scheme | None  # None if they are not quantised


@dataclass
class Quantization:
    method: str | None = None
    rules: list[Rule] = field(default_factory=list)  # The first that names a module holds.
    gptq_version: int | None = None  # Version 1 stores each zero less one.
    act_order: bool = False  # whether each matrix of integers must have a g_idx
    _found: dict[str, Scheme | None] = field(default_factory=dict, init=False)

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    @property
    def name(self) -> str:
        """Such as "GPTQ 4/8-bit" or "FP8 + NVFP4"."""
        names = []
        for name in sorted({scheme.name for scheme in self.schemes}):
            layouts = [scheme.layout for scheme in self.schemes if scheme.name == name]
            widths = "/".join(sorted({str(layout.bits) for layout in layouts}))
            is_float = layouts[0].is_fp8 or layouts[0].table
            names.append(name if is_float else f"{name} {widths}-bit")
        return " + ".join(names)

    def scheme(self, name: str) -> Scheme | None:
        """What the config says of a tensor. For speed, a layer's experts all follow its first."""
        module = _EXPERT_NUMBER.sub("0", name.removesuffix(".weight"))
        if module not in self._found:
            named = (rule.scheme for rule in self.rules if module in rule.modules)
            self._found[module] = next(named, None)
        return self._found[module]

    def estimate(self, name: str, shape: Shape) -> Layout | None:
        """The layout that a tensor is likely to have."""
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        is_stack = len(shape) == 3 and ".experts." in name
        # Configs that do not list their routers leave them out because they are no Linear modules.
        if not (is_matrix or is_stack) or _ROUTER.search(name.removesuffix(".weight")):
            return None
        if self.act_order and ".experts." in name:  # Each has its own order, so they are unpacked.
            return None
        scheme = self.scheme(name)
        return fitted(scheme.layout, shape[-1]) if scheme else None


def integers(tool: str, bits: int, group: int | None, symmetric: bool) -> Scheme:
    if bits not in range(1, 9):
        raise ValueError(f"it has codes of {bits} bits")
    layout = Layout(bits, _size(group), torch.float16, has_zeros=True)
    if symmetric:
        layout = replace(layout, has_zeros=False, zero=2 ** (bits - 1))
    return Scheme(tool, layout)


def fp8(block: tuple[int, int | None] | None = None) -> Scheme:
    rows, inputs = block or (1, None)
    return Scheme("FP8", replace(FP8, group=_size(inputs)), _size(rows))


def _size(stated: int | None) -> int:
    if stated in (None, -1):
        return WHOLE_ROW
    if not isinstance(stated, int) or stated < 1:
        raise ValueError(f"it has groups of {stated!r}")
    return stated
