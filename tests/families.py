"""Tiny random checkpoints of each family, and a schedule that exercises paging on them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runtime.batch import PAGE_SIZE, Span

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
FUSED = {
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
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 40},
    "qwen3/yarn": rope("yarn", **STRETCH),
}
STOCK = {
    "qwen3_moe": MOE | {"num_experts": 4},
    "glm4_moe": ROUTED,
    "glm4_moe_lite": ROUTED | LATENT,
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 12},
    "gemma3_text": MIXED,
    "gemma4_text": MIXED
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "deepseek_v3": ROUTED | LATENT,
}
RECURRENT = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "nemotron_h": ROUTED
    | {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "full_attention", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 24,
    },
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
OTHERS = {
    "llama/gelu": {"hidden_act": "gelu"},
    "phi3": {"sliding_window": 20},
    "phimoe": {"sliding_window": 20, "num_local_experts": 4, "intermediate_size": 32},
    "granite": {},
    "olmo3": MIXED,
    "seed_oss": {},
    "cohere2": MIXED,
    "apertus": {},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "ministral3": {},
}
FAMILIES = FUSED | STOCK | RECURRENT | OTHERS


def make_config(name, **changes):
    return AutoConfig.for_model(name.partition("/")[0], **SIZES | FAMILIES.get(name, {}) | changes)


def save_random(config, folder, loader=AutoModelForCausalLM, **saving):
    """Returns transformers' own model. Weights are exact in bfloat16, and none is left at 0 or 1."""
    torch.manual_seed(0)
    model = loader.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.05 * torch.randn_like(parameter)).bfloat16())
    model.save_pretrained(folder, **saving)
    return model


def random_tokens(count, seed):
    return torch.randint(
        3, VOCAB - 20, (count,), generator=torch.Generator().manual_seed(seed)
    ).tolist()


def expected_logits(reference, tokens):
    return reference(torch.tensor([tokens]), use_cache=False).logits[0].float()


def paged_logits(model, texts, chunks):
    """Runs the texts together, in chunks of these sizes in turn, on pages that interleave."""
    pages = [
        list(range(i, len(texts) * (len(t) // PAGE_SIZE + 1), len(texts)))[::-1]
        for i, t in enumerate(texts)
    ]
    states = [model.new_state() for _ in texts]
    done, rows, turn = [0] * len(texts), [[] for _ in texts], 0
    while active := [i for i, text in enumerate(texts) if done[i] < len(text)]:
        spans = []
        for i in active:
            chunk = texts[i][done[i] : done[i] + chunks[(turn + i) % len(chunks)]]
            spans.append(Span(chunk, done[i], pages[i], len(chunk), states[i]))
            done[i] += len(chunk)
        logits = model.forward(spans).cpu().clone().split([span.outputs for span in spans])
        for i, own in zip(active, logits, strict=True):
            rows[i].append(own)
        turn += 1
    return [torch.cat(own) for own in rows]


def relative_errors(ours, expected):
    return (ours - expected).norm(dim=1) / expected.norm(dim=1)
