"""Each family's logits against transformers', on tiny random checkpoints."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from runtime import families
from runtime.batch import Span
from runtime.layers.feed_forward import MLP
from runtime.weights.random import RandomWeights
from tests.families import (
    DENSE,
    EXPERTS,
    FAMILIES,
    RECURRENT,
    STOCK,
    STOCK_RECURRENT,
    TEXTS,
    TUNED,
    VOCAB,
    WRAPPED,
    edit_config,
    errors,
    expected_logits,
    load,
    make_config,
    paged_logits,
    relative_errors,
    rope,
    save_random,
    with_window,
    worst_error,
)
from tests.shared import SHARED

PUBLISHED = sorted((SHARED / "models/configs").glob("*.json"))
DOCS = (Path(__file__).parents[1] / "docs/models.md").read_text()


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_batched_chunked_and_past_its_window(name, tmp_path, caplog):
    reference = save_random(make_config(name), tmp_path)
    model = load(tmp_path)
    assert model.path == ("tuned" if name in TUNED else "stock"), caplog.text
    assert bool(model.slots) == (name in RECURRENT | STOCK_RECURRENT)
    assert worst_error(model, reference) < 2e-4
    (alone,) = paged_logits(model, TEXTS[:1], [300])
    assert relative_errors(alone, expected_logits(reference, TEXTS[0])).max() < 2e-4
    if name not in STOCK_RECURRENT:
        assert worst_error(model, reference, wrong_guesses=5) < 2e-4


@pytest.mark.parametrize("name", [*TUNED, "gemma2", "lfm2_moe"])
@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", None), ("float32", "int8")])
def test_matches_to_rounding_in_lower_precision(name, dtype, quantize, tmp_path):
    reference = save_random(make_config(name), tmp_path)
    model = load(tmp_path, dtype=dtype, quantize=quantize)
    assert model.path != "plain"
    # Rounding can change a choice of experts, or of keys under Gemma 4's sharp attention.
    # With int8, the inputs of products are rounded as coarsely as the weights are.
    found = errors(model, reference) / (1.5 if quantize else 1)
    assert found.median() < 0.06
    if name in (*DENSE, "gemma2", "lfm2") and name != "gemma4_text":
        assert found.max() < (0.08 if name == "ministral3" else 0.06)


@pytest.mark.parametrize("name", ["qwen2", "gpt_oss", "gemma4_text", "deepseek_v3", "gemma2"])
def test_an_int8_cache_matches_to_rounding_and_takes_what_was_planned(name, tmp_path):
    reference = save_random(make_config(name), tmp_path)
    model = load(tmp_path, dtype="bfloat16", kv_cache_dtype="int8")
    assert model.path == ("tuned" if name in TUNED else "stock")
    assert (model._ops.cache.dtype, model._ops.cache[0].nbytes) == (
        torch.int8,
        model._ops.page_bytes,
    )
    model._ops.cache[:100] = -1  # Four of these bytes are a NaN.
    assert errors(model, reference, wrong_guesses=3).median() < 0.06


@pytest.mark.parametrize("name", [*TUNED, "gemma2", "phimoe"])
def test_the_reference_operations_match(name, tmp_path, monkeypatch):
    reference = save_random(make_config(name), tmp_path)
    monkeypatch.setattr("runtime.choices.disagreement", lambda *_: "they are not under test")
    model = load(tmp_path)
    assert model.path == "plain"
    assert worst_error(model, reference, wrong_guesses=3) < 2e-4


@pytest.mark.parametrize(
    ("name", "allowed"),
    [("qwen3", 0.01), ("mistral", 0.01), ("gemma2", 0.01), ("qwen3_5_text", 0.02)],
)
def test_float16_runs_on_the_reference_operations(name, allowed, tmp_path):
    reference = save_random(make_config(name), tmp_path)
    assert worst_error(load(tmp_path, dtype="float16"), reference) < allowed


@pytest.mark.parametrize(
    ("name", "quantize"),
    [(name, None) for name in ("qwen2", *EXPERTS, *RECURRENT)] + [("qwen3_5_moe_text", "int4")],
)
def test_bfloat16_logits_are_identical_however_the_work_is_cut(name, quantize, tmp_path):
    save_random(make_config(name), tmp_path)
    model, other = (load(tmp_path, dtype="bfloat16", quantize=quantize, threads=n) for n in (1, 3))
    (alone,) = paged_logits(model, TEXTS[:1], [300])
    assert torch.equal(alone, paged_logits(model, TEXTS, [1], wrong_guesses=4)[0])
    assert torch.equal(alone, paged_logits(other, TEXTS, [7, 1, 64])[0])
    # Sequences that share their first nine pages are attended to together.
    model.forward([model.sliding.spread(Span(TEXTS[0][:288], 0, list(range(9)), 0))])
    for slot in (1, 2) if model.slots else ():
        model.copy_state(0, slot)
    twins = [Span(TEXTS[0][288:290], 288, [*range(9), 9 + slot], 2, slot) for slot in range(3)]
    twins = [with_window(model.sliding, span) for span in twins]
    assert torch.equal(model.forward(twins), alone[288:290].repeat(3, 1))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3", "qwen3_5_moe_text", "nemotron_h", "lfm2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_spoils_no_other_sequence_and_no_later_user_of_its_memory(name, dtype, tmp_path):
    reference = save_random(make_config(name, tie_word_embeddings=False), tmp_path)
    reference.get_input_embeddings().weight[VOCAB - 1] = torch.nan
    reference.save_pretrained(tmp_path)
    model = load(tmp_path, dtype=dtype)
    (expected,) = paged_logits(model, TEXTS[1:2], [9, 1])
    for memory in (model._ops.cache, model._ops.rings, model._ops.states):
        memory[:40] = torch.nan
    spoilt, ours = paged_logits(model, [[VOCAB - 1] * 50, TEXTS[1]], [9, 1])
    assert spoilt.isnan().all()
    assert torch.equal(ours, expected)


def test_a_torch_call_in_a_layer_fails_while_it_is_recorded(tmp_path, monkeypatch):
    save_random(make_config("llama"), tmp_path)
    monkeypatch.setattr("runtime.choices.disagreement", lambda *_: None)
    monkeypatch.setattr(MLP, "__call__", lambda self, ops, x, add_to: torch.add(add_to, x))
    with pytest.raises(TypeError):
        load(tmp_path)


NARROW = {
    "vocab_size": VOCAB,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 32,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
}
HEAD_COUNTS = (
    "num_attention_heads",
    "num_key_value_heads",
    "linear_num_key_heads",
    "linear_num_value_heads",
)


def shrunk(published):
    """Six layers, half the heads and narrow widths. Head sizes, ropes and routing are unchanged."""
    config = json.loads(published.read_text())
    text = config.get("text_config", config)
    size = text.get("head_dim", text["hidden_size"] // text["num_attention_heads"])
    text |= {name: width for name, width in NARROW.items() if text.get(name)}
    if "kv_lora_rank" in text:
        text |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    else:
        text |= {name: text[name] // 2 for name in HEAD_COUNTS if name in text} | {"head_dim": size}
    by_layer = ("layer_types", "attn_type_list", "hybrid_override_pattern")
    text |= {name: text[name][:6] for name in by_layer if name in text} | {"num_hidden_layers": 6}
    text |= {"initializer_range": 0.05, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    dropped = ("quantization_config", "auto_map", "architectures", "dtype", "torch_dtype")
    return {name: value for name, value in text.items() if name not in dropped}


@pytest.mark.parametrize(
    "published",
    PUBLISHED or [pytest.param(None, marks=pytest.mark.skip("../shared is absent"))],
    ids=lambda file: file and file.stem,
)
def test_a_published_config_is_understood_and_matches_when_shrunk(published, tmp_path, caplog):
    whole = json.loads(published.read_text())
    whole.pop("quantization_config", None)
    assert families.describe(AutoConfig.for_model(**whole), RandomWeights(torch.device("cpu")))
    config, loader = AutoConfig.for_model(**shrunk(published)), AutoModelForCausalLM
    if config.model_type in WRAPPED:
        vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "deepstack_visual_indexes": []}
        config = AutoConfig.for_model(
            whole["model_type"], text_config=config.to_dict(), vision_config=vision
        )
        loader = AutoModelForImageTextToText
    reference = save_random(config, tmp_path, loader)
    model = load(tmp_path, kv_cache_memory=256 << 20)
    assert model.path == "tuned", caplog.text
    ours = paged_logits(model, TEXTS[1:], [41, 1, 2], wrong_guesses=2)[0]
    assert relative_errors(ours, expected_logits(reference, TEXTS[1])).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"clip_qkv": 8.0}, "clip_qkv"),
        ("llama", {"hidden_act": "relu"}, "activation is relu"),
        ("qwen3", rope("default", beta_slower=3), "beta_slower"),
        ("gemma3_text", {"attn_logit_softcapping": 1.0}, "attn_logit_softcapping"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("nemotron_h", {"time_step_limit": [0.0, 0.5]}, "time step"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_a_field_that_a_family_does_not_know_sends_it_to_the_stock_path(
    name, changes, reason, tmp_path, caplog
):
    reference = save_random(make_config(name, **changes), tmp_path)
    model = load(tmp_path)
    assert model.path == "stock"
    assert reason in caplog.text
    assert worst_error(model, reference) < 2e-4


def test_fields_that_only_keep_records_do_not(tmp_path):
    save_random(make_config("llama"), tmp_path)
    edit_config(
        tmp_path,
        unsloth_version="1",
        layer_types=["full_attention"] * 2,
        use_cache=False,
        sliding_window=None,
        use_mrope=False,
    )
    assert load(tmp_path).path == "tuned"


def test_the_docs_list_the_families_that_are_tested():
    def listed(start):
        rows = [line.split("|")[2] for line in DOCS.splitlines() if line.startswith(start)]
        return {word for row in rows for word in row.split("`")[1::2]}

    def types(names):
        return {name.partition("/")[0] for name in names}

    assert listed("| Tuned") == types(TUNED | WRAPPED) == set(families.FAMILIES)
    assert listed("| Stock") == types(STOCK) - {"llama"}


def test_the_docs_example_is_the_real_family():
    assert inspect.getsource(families.FAMILIES["smollm3"]) in DOCS
