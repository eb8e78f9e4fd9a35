"""One name for each tensor, whichever way its checkpoint spells it."""

import re

NON_TEXT_MODALITIES = ("vision", "visual", "audio", "multi_modal")

_RENAMES = [
    (re.compile(pattern), name)
    for pattern, name in (
        (r"^(model\.language_model\.(model\.)?|language_model\.model\.|backbone\.)", "model."),
        (r"^language_model\.lm_head\.", "lm_head."),
        (r"\.(block_sparse_moe|feed_forward)\.", ".mlp."),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w2\.", ".down_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.mlp\.input_linear\.weight", ".mlp.experts.gate_up_proj"),
        (r"\.mlp\.output_linear\.weight", ".mlp.experts.down_proj"),
        (r"\.mlp\.router\.layer\.", ".mlp.router."),
    )
]
# Serving text needs no other modality, no draft head and no scales for quantised activations
# or caches.
_UNUSED = re.compile(
    "|".join(NON_TEXT_MODALITIES)
    + r"|^(model\.)?mtp\.|rotary_emb\.inv_freq$"
    + r"|[._](activation|input|output|kv|k|v|q|prob)_(scale|global_scale|zero_point)$"
)


def canonical(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def is_unused(name: str) -> bool:
    return bool(_UNUSED.search(name))
