"""Loading: checkpoints as they are published, and those that are refused."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from runtime.batch import LIMITS
from runtime.errors import LoadError
from runtime.model import Model, largest_step
from runtime.options import ModelOptions
from tests.families import (
    edit_config,
    load,
    make_config,
    rope,
    save_random,
    worst_error,
)


def test_kernels_that_disagree_with_the_reference_never_serve(tmp_path, monkeypatch, caplog):
    reference = save_random(make_config("llama"), tmp_path)
    monkeypatch.setattr("runtime.cpu.operations.NO_WINDOW", 9)
    assert worst_error(load(tmp_path), reference) < 2e-4
    assert "tuned kernels are not used" in caplog.text


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral", "granitemoe", "nemotron_h"])
def test_a_checkpoint_with_transformers_inner_names_loads(name, tmp_path):
    reference = save_random(make_config(name), tmp_path, save_original_format=False)
    assert worst_error(load(tmp_path), reference) < 2e-4


def test_a_stored_head_overrides_a_tied_one_only_if_it_differs(tmp_path):
    reference = save_random(make_config("llama", tie_word_embeddings=False), tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert worst_error(load(tmp_path), reference) < 2e-4


def test_a_draft_head_that_is_stored_as_a_further_layer_is_left_out(tmp_path):
    reference = save_random(make_config("deepseek_v3", num_hidden_layers=3), tmp_path)
    del reference.model.layers[2]
    edit_config(tmp_path, num_hidden_layers=2, num_nextn_predict_layers=1)
    assert worst_error(load(tmp_path), reference) < 2e-4
    edit_config(tmp_path, num_nextn_predict_layers=0)
    with pytest.raises(LoadError, match="does not describe"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["llama/biases", "qwen3_moe"])
def test_sharded_checkpoint(name, tmp_path):
    reference = save_random(make_config(name), tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert worst_error(load(tmp_path), reference) < 2e-4


QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("gemma3", "gemma3_text", VISION | {"image_size": 32, "patch_size": 2}),
        ("qwen3_5", "qwen3_5_text", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe_text", QWEN_VISION),
        ("qwen3_vl", "qwen3_vl_text", QWEN_VISION | {"deepstack_visual_indexes": [0]}),
        ("qwen3_vl_moe", "qwen3_vl_moe_text", QWEN_VISION | {"deepstack_visual_indexes": [0]}),
        ("gemma4", "gemma4_text", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
        ("mistral3", "ministral3", VISION | {"model_type": "pixtral"}),
    ],
)
def test_multimodal_checkpoint_serves_text(family, text, vision, tmp_path):
    config = AutoConfig.for_model(
        family, text_config=make_config(text).to_dict(), vision_config=vision
    )
    reference = save_random(config, tmp_path, AutoModelForImageTextToText)
    model = load(tmp_path)
    assert worst_error(model, reference) < 2e-4
    assert model.path == "tuned"


LONGROPE = rope(
    "longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8, original_max_position_embeddings=64
)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("phi3", LONGROPE, "longrope"),
        ("llama", LONGROPE, "longrope"),
        ("llama4_text", {"attention_chunk_size": 32, "intermediate_size_mlp": 32}, "chunks"),
        ("bloom", {}, "attention"),
        ("mamba", {}, "attention"),
        (
            "jamba",
            {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
            "off transformers",
        ),
        ("gemma3_text", {"use_bidirectional_attention": True}, "neither causal"),
    ],
)
def test_a_model_that_would_be_wrong_is_refused(name, changes, reason, tmp_path):
    save_random(make_config(name, **changes), tmp_path)
    with pytest.raises(LoadError, match=reason):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "not a causal"),
        ("llama", {"intermediate_size": 96}, "belong together"),
        ("llama", {"num_hidden_layers": 3}, "no tensor"),
        ("llama/biases", {"mlp_bias": False}, "does not describe"),
        ("qwen3_moe", {"attention_bias": True}, "no tensor"),
        (
            "llama",
            {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
            "trust-remote-code",
        ),
    ],
)
def test_a_config_that_does_not_fit_is_refused(name, changes, reason, tmp_path):
    save_random(make_config(name), tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(LoadError, match=reason):
        load(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_pickled_weights_are_never_loaded(name, tmp_path):
    torch.save(
        save_random(make_config(name), tmp_path).state_dict(), tmp_path / "pytorch_model.bin"
    )
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(LoadError, match="safetensors"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["lfm2_moe"])
@pytest.mark.parametrize(("dtype", "quantize"), [("float32", None), ("bfloat16", "int8")])
def test_a_known_family_whose_mixer_is_renamed_is_refused(
    name, dtype, quantize, tmp_path, monkeypatch
):
    save_random(make_config(name), tmp_path)
    monkeypatch.setattr("runtime.stock.network.MIXERS", ("Renamed",))
    with pytest.raises(LoadError, match="off transformers"):
        load(tmp_path, dtype=dtype, quantize=quantize)


def test_rounding_to_int8_is_not_blamed_on_the_model(tmp_path):
    """Trained weights have outliers, which leave the rest of their row few levels."""
    reference = save_random(make_config("seed_oss"), tmp_path)
    for layer in reference.model.layers:
        layer.mlp.up_proj.weight[:, 0] = 20
        layer.post_attention_layernorm.weight[0] = 0
    reference.save_pretrained(tmp_path)
    assert 0.06 < worst_error(load(tmp_path, quantize="int8"), reference) < 1


def test_the_kernels_pass_their_check_at_an_attention_scale_of_one(tmp_path):
    save_random(make_config("gemma4_text", head_dim=256, global_head_dim=512), tmp_path)
    assert load(tmp_path, dtype="bfloat16").path == "tuned"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_dtype_that_the_config_does_not_state_is_the_weights_own(dtype, tmp_path):
    save_random(make_config("gpt_oss"), tmp_path).to(dtype).save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    assert f"torch.{load(tmp_path).precision}" == str(dtype)


@pytest.mark.parametrize("longest", [100, 1024, 4000, 131_072])
def test_the_trial_step_is_full_and_stays_within_the_models_positions(longest):
    limits = LIMITS["cuda"]
    spans = largest_step(limits, longest)
    assert max(len(span.tokens) for span in spans) <= longest
    assert sum(len(span.tokens) for span in spans) == limits.rows
    assert sum(span.outputs for span in spans) == limits.outputs


def test_a_driver_that_is_too_old_is_named(tmp_path, monkeypatch, caplog):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    save_random(make_config("llama"), tmp_path)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert Model(ModelOptions(tmp_path, kv_cache_memory=1 << 20)).device.type == "cpu"
    assert "too old" in caplog.text
    with pytest.raises(LoadError, match="too old"):
        Model(ModelOptions(tmp_path, device="cuda"))
