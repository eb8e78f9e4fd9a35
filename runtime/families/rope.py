"""Reads a config's rotary embedding."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from runtime.families.fields import Fields, Unsupported
from runtime.geometry import Rope

# Dynamic scaling starts past max_position_embeddings, which is as far as we serve.
TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "proportional")
# Text has the same position on all three of mrope's axes, which makes it an ordinary rope.
_PARAMETERS = set(
    "rope_type type rope_theta factor partial_rotary_factor original_max_position_embeddings "
    "max_position_embeddings low_freq_factor high_freq_factor attention_factor beta_fast beta_slow "
    "mscale mscale_all_dim truncate mrope_section mrope_interleaved".split()
)


def read_rope(
    fields: Fields,
    size: int,
    *,
    partial: bool = False,
    kind: str | None = None,
    config: Any = None,
    known: tuple[str, ...] = (),
) -> Rope:
    """For heads of this size. `partial` says whether the family may rotate only part of a head.
    Where each `kind` of layer has its own rope, `config` may be that layer's.
    """
    fields.expect(rope_interleaved=False)
    parameters = fields.rope_parameters[kind] if kind else fields.rope_parameters
    if (rope_type := parameters.get("rope_type")) not in TYPES:
        raise Unsupported(f"its rope_type is {rope_type}")
    if unknown := parameters.keys() - _PARAMETERS - set(known):
        raise Unsupported(f"its rope has {min(unknown)}, which Reins does not know")
    share = parameters.get("partial_rotary_factor") or 1
    rotated = size if rope_type == "proportional" else int(size * share)
    if rotated % 2 or (rotated != size and not partial):
        raise Unsupported(f"its rope turns {rotated} of a head's {size} dimensions")
    if rope_type == "default":
        frequencies = 1 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated)
        return Rope(tuple(frequencies.tolist()))
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config or fields.config, layer_type=kind)
    return Rope(tuple(frequencies.tolist()), float(scale))


def pairs_to_halves(dimensions: Tensor) -> Tensor:
    """Some ropes pair neighbouring dimensions. Reordering those of queries and keys alike changes
    no score, and gives the pairing that `Rope` has.
    """
    return torch.cat([dimensions[..., 0::2], dimensions[..., 1::2]], dim=-1)
