"""Tiny random checkpoints of each family, and a schedule that exercises paging on them."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runtime.batch import MOST_REVOCABLE, PAGE_SIZE, Span
from runtime.model import Model
from runtime.options import ModelOptions

VOCAB = 301
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 264,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
MOE = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
SHARED_EXPERT = MOE | {"num_experts": 4, "shared_expert_intermediate_size": 24}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **parameters}}


STRETCH = {"factor": 4.0, "original_max_position_embeddings": 256}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
GEMMA4 = MIXED | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCAB}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 4.0,
}
GRANITE4 = MULTIPLIERS | {
    "shared_intermediate_size": 40,
    "mamba_n_heads": 4,
    "mamba_d_head": 32,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
}
NEMOTRON = MOE | {
    "n_routed_experts": 4,
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 24,
}
DENSE = {
    "llama": {"tie_word_embeddings": True},
    "llama/biases": {"attention_bias": True, "mlp_bias": True},
    "llama/odd sizes": {
        "hidden_size": 75,
        "intermediate_size": 101,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 22,
    },
    "llama/llama3 rope": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCH),
    "llama/linear rope": rope("linear", factor=2.0),
    "llama/dynamic rope": rope("dynamic", factor=2.0),
    "mistral": {"sliding_window": 37},
    "ministral3": rope(
        "yarn", factor=16.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.3
    ),
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 40},
    "qwen3/yarn": rope("yarn", **STRETCH),
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"sliding_window": 20} | rope("default", partial_rotary_factor=0.75),
    "glm4": {},
    "granite": MULTIPLIERS,
    "granitemoehybrid/dense": GRANITE4
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 12},
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 2.0,
    },
}
EXPERTS = {
    "qwen3_moe": MOE | {"num_experts": 4},
    "qwen3_moe/many": MOE
    | {"num_experts": 37, "num_experts_per_tok": 5, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "mixtral": LOCAL_EXPERTS,
    "minimax_m2": LOCAL_EXPERTS | {"rotary_dim": 8},
    "granitemoe": MULTIPLIERS | LOCAL_EXPERTS,
    "gpt_oss": MIXED | LOCAL_EXPERTS | {"swiglu_limit": 1.0},
    "glm4_moe": ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": ROUTED | LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "deepseek_v3": ROUTED
    | LATENT
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    | rope("yarn", mscale=1.0, mscale_all_dim=1.0, **STRETCH),
    "gemma4_text/experts": GEMMA4
    | {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
}
RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "qwen3_5_text": DELTA | {"linear_key_head_dim": 20, "linear_value_head_dim": 72},
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "granitemoehybrid": GRANITE4 | LOCAL_EXPERTS | {"layer_types": ["attention", "mamba"]},
    "nemotron_h": NEMOTRON,
    "nemotron_h/latent": NEMOTRON | {"moe_latent_size": 40, "mlp_bias": True, "use_bias": True},
}
TUNED = DENSE | EXPERTS | RECURRENT
# These exist only inside a multimodal checkpoint.
MROPE = rope("default", mrope_section=[4, 2, 2])
WRAPPED = {"qwen3_vl_text": MROPE, "qwen3_vl_moe_text": MROPE | MOE | {"num_experts": 4}}
STOCK_RECURRENT = {
    "lfm2_moe": MOE
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4},
    "inkling_text": MOE
    | {
        "layer_types": ["hybrid_sliding", "hybrid"],
        "sliding_window": 20,
        "n_routed_experts": 4,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 16,
        "rel_extent": 32,
        "log_scaling_n_floor": 16,
    },
}
STOCK = STOCK_RECURRENT | {
    "llama/gelu": {"hidden_act": "gelu"},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 12},
    "phimoe": {"sliding_window": 20} | LOCAL_EXPERTS,
    "olmo3": MIXED,
    "seed_oss": {},
    "cohere2": MIXED,
    "apertus": {},
}
FAMILIES = TUNED | STOCK


def make_config(name, **changes):
    family = name.partition("/")[0]
    return AutoConfig.for_model(family, **SIZES | (FAMILIES | WRAPPED).get(name, {}) | changes)


def save_random(config, folder, loader=AutoModelForCausalLM, **saving):
    """Returns transformers' own model. Weights are exact in bfloat16, and none is left at 0 or 1."""
    torch.manual_seed(0)
    model = loader.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    stored = (tensor for name, tensor in model.named_buffers() if name in model.state_dict())
    for parameter in (*model.parameters(), *stored):
        parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).bfloat16())
    model.save_pretrained(folder, **saving)
    return model


def random_tokens(count, seed):
    return torch.randint(
        3, VOCAB - 20, (count,), generator=torch.Generator().manual_seed(seed)
    ).tolist()


def expected_logits(reference, tokens):
    return reference(torch.tensor([tokens]), use_cache=False).logits[0].float()


def with_window(sliding, span):
    """It is given only the window pages that it may read."""
    first, span = sliding.first_seen(span.start), sliding.spread(span)
    return span._replace(window_pages=span.window_pages[first:], first_window=first)


def paged_logits(model, texts, chunks, wrong_guesses=0):
    """Runs the texts together, in chunks of these sizes in turn, on pages that interleave.

    With `wrong_guesses`, each chunk ends in a rejected draft, and a recurrent state stays as far
    behind as it can.
    """
    pages = [
        list(range(i, len(texts) * (len(t) // PAGE_SIZE + 2), len(texts)))[::-1]
        for i, t in enumerate(texts)
    ]
    draft = random_tokens(wrong_guesses, 99)
    done, behind, rows, turn = [0] * len(texts), [0] * len(texts), [[] for _ in texts], 0
    while active := [i for i, text in enumerate(texts) if done[i] < len(text)]:
        spans = []
        for i in active:
            chunk = texts[i][done[i] : done[i] + chunks[(turn + i) % len(chunks)]]
            tokens = chunk + draft
            revocable = min(MOST_REVOCABLE, behind[i] + len(tokens)) if draft else 0
            span = Span(tokens, done[i], pages[i], len(tokens), i, behind[i], revocable)
            spans.append(with_window(model.sliding, span))
            done[i], behind[i] = done[i] + len(chunk), revocable - len(draft)
        logits = model.forward(spans).cpu().clone().split([span.outputs for span in spans])
        for i, own in zip(active, logits, strict=True):
            rows[i].append(own[: len(own) - len(draft)])
        turn += 1
    return [torch.cat(own) for own in rows]


TEXTS = [random_tokens(300, 1), random_tokens(70, 2), random_tokens(5, 3)]


def load(folder, **options):
    return Model(ModelOptions(folder, device="cpu", **{"kv_cache_memory": 32 << 20} | options))


def errors(model, reference, wrong_guesses=0):
    ours = torch.cat(paged_logits(model, TEXTS, (41, 1, 1, 97, 2), wrong_guesses))
    return relative_errors(ours, torch.cat([expected_logits(reference, text) for text in TEXTS]))


def worst_error(model, reference, wrong_guesses=0):
    return errors(model, reference, wrong_guesses).max()


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def relative_errors(ours, expected):
    return (ours - expected).norm(dim=1) / expected.norm(dim=1)
