import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from runtime.batch import LIMITS, Span
from runtime.errors import LoadError
from runtime.model import Model, largest_step
from runtime.options import ModelOptions
from tests.families import (
    FAMILIES,
    FUSED,
    RECURRENT,
    expected_logits,
    make_config,
    paged_logits,
    random_tokens,
    relative_errors,
    rope,
    save_random,
)

TEXTS = [random_tokens(300, 1), random_tokens(70, 2), random_tokens(5, 3)]


def load(folder, **options):
    return Model(ModelOptions(folder, device="cpu", kv_cache_memory=32 << 20, **options))


def worst_error(model, reference, chunks=(41, 1, 1, 97, 2)):
    pairs = zip(paged_logits(model, TEXTS, chunks), TEXTS, strict=True)
    return max(
        relative_errors(ours, expected_logits(reference, text)).max() for ours, text in pairs
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_batched_chunked_and_past_its_window(name, tmp_path, caplog):
    reference = save_random(make_config(name), tmp_path)
    model = load(tmp_path)
    assert worst_error(model, reference) < 2e-4
    (alone,) = paged_logits(model, TEXTS[:1], [300])
    assert relative_errors(alone, expected_logits(reference, TEXTS[0])).max() < 2e-4
    assert model.recurrent == (name in RECURRENT)
    assert "tuned kernels are not used" not in caplog.text


@pytest.mark.parametrize("name", [*FUSED, "gemma2", "lfm2"])
@pytest.mark.parametrize(("dtype", "int8"), [("bfloat16", False), ("float32", True)])
def test_matches_to_rounding_in_lower_precision(name, dtype, int8, tmp_path, caplog):
    reference = save_random(make_config(name), tmp_path)
    assert worst_error(load(tmp_path, dtype=dtype, int8=int8), reference) < 0.06
    assert "tuned kernels are not used" not in caplog.text


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gemma2"])
def test_plain_torch_operations_match(name, tmp_path):
    reference = save_random(make_config(name), tmp_path)
    assert worst_error(load(tmp_path, dtype="float16"), reference) < 0.01


@pytest.mark.parametrize("int8", [False, True])
def test_bfloat16_logits_are_identical_however_the_work_is_cut(int8, tmp_path):
    save_random(make_config("qwen2"), tmp_path)
    model = load(tmp_path, dtype="bfloat16", int8=int8)
    (alone,) = paged_logits(model, TEXTS[:1], [300])
    assert torch.equal(alone, paged_logits(model, TEXTS, [7, 1, 64])[0])
    assert torch.equal(
        alone, paged_logits(load(tmp_path, dtype="bfloat16", int8=int8, threads=5), TEXTS, [1])[0]
    )
    # Sequences that share their first nine pages are attended to together.
    model.forward([Span(TEXTS[0][:288], 0, list(range(9)), 0)])
    twins = [Span(TEXTS[0][288:290], 288, [*range(9), own], 2) for own in (9, 10, 11)]
    assert torch.equal(model.forward(twins), alone[288:290].repeat(3, 1))


def test_a_page_that_held_nan_does_not_spoil_its_next_user(tmp_path):
    reference = save_random(make_config("llama"), tmp_path)
    for dtype, allowed in (("float32", 2e-4), ("bfloat16", 0.06)):
        model = load(tmp_path, dtype=dtype)
        model._cache[:40] = torch.nan
        assert worst_error(model, reference) < allowed


def test_kernels_that_disagree_with_the_reference_never_serve(tmp_path, monkeypatch, caplog):
    from runtime.cpu.operations import CpuOperations

    reference = save_random(make_config("llama"), tmp_path)
    right = CpuOperations._heads
    monkeypatch.setattr(CpuOperations, "_heads", lambda *given: right(*given) | {"window": 9})
    assert worst_error(load(tmp_path), reference) < 2e-4
    assert "tuned kernels are not used" in caplog.text


@pytest.mark.parametrize("name", ["llama/biases", "qwen3_moe"])
def test_sharded_checkpoint(name, tmp_path):
    reference = save_random(make_config(name), tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert worst_error(load(tmp_path), reference) < 2e-4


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
        (
            "qwen3_5",
            "qwen3_5_text",
            {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 64},
        ),
        ("mistral3", "ministral3", VISION | {"model_type": "pixtral"}),
    ],
)
def test_multimodal_checkpoint_serves_text(family, text, vision, tmp_path):
    config = AutoConfig.for_model(
        family, text_config=make_config(text).to_dict(), vision_config=vision
    )
    reference = save_random(config, tmp_path, AutoModelForImageTextToText)
    assert worst_error(load(tmp_path), reference) < 2e-4


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_fp8_checkpoint_is_expanded_at_load(tmp_path):
    reference = save_random(make_config("qwen3", head_dim=16, intermediate_size=64), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full(
            [size // 16 for size in tensors[name].shape], 0.25
        )
        reference.get_parameter(name).copy_(tensors[name].float() / 4)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(
        tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]}
    )
    assert worst_error(load(tmp_path), reference) < 2e-4


def test_mxfp4_checkpoint_is_expanded_at_load(tmp_path):
    reference = save_random(make_config("gpt_oss"), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith("_proj") and "experts" in name]:
        codes = torch.randint(16, tensors.pop(name).mT.shape)
        reference.get_parameter(name).copy_(torch.cat([magnitudes, -magnitudes])[codes].mT / 32)
        blocks = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{name}_blocks"] = blocks
        tensors[f"{name}_scales"] = torch.full(blocks.shape[:-1], 127 - 5, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert worst_error(load(tmp_path), reference) < 2e-4
    edit_config(tmp_path, dtype=None)  # as gpt-oss is published
    assert load(tmp_path).precision == "bfloat16"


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
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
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


def test_the_docs_list_the_families_that_are_tested():
    page = (Path(__file__).parents[1] / "docs/models.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith(("| Fused", "| Stock"))]
    listed = {word for row in rows for word in row.split("|")[2].split("`")[1::2]}
    assert listed == {name.partition("/")[0] for name in FAMILIES}


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5_text"])
@pytest.mark.parametrize(("dtype", "int8"), [("float32", False), ("bfloat16", True)])
def test_a_known_family_whose_mixer_is_renamed_is_refused(name, dtype, int8, tmp_path, monkeypatch):
    save_random(make_config(name), tmp_path)
    monkeypatch.setattr("runtime.stock.network.MIXERS", ("Renamed",))
    with pytest.raises(LoadError, match="off transformers"):
        load(tmp_path, dtype=dtype, int8=int8)


def test_rounding_to_int8_is_not_blamed_on_the_model(tmp_path):
    """Trained weights have outliers, which leave the rest of their row few levels."""
    reference = save_random(make_config("granite"), tmp_path)
    for layer in reference.model.layers:
        layer.mlp.up_proj.weight[:, 0] = 20
        layer.post_attention_layernorm.weight[0] = 0
    reference.save_pretrained(tmp_path)
    assert 0.06 < worst_error(load(tmp_path, int8=True), reference) < 1


def test_the_kernels_pass_their_check_at_an_attention_scale_of_one(tmp_path):
    save_random(make_config("gemma4_text", head_dim=256, global_head_dim=512), tmp_path)
    assert load(tmp_path, dtype="bfloat16").path == "stock"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_dtype_that_the_config_does_not_state_is_the_weights_own(dtype, tmp_path):
    save_random(make_config("gpt_oss"), tmp_path).to(dtype).save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=None)
    assert f"torch.{load(tmp_path).precision}" == str(dtype)


@pytest.mark.parametrize("longest", [100, 1024, 4000, 131_072])
def test_the_trial_step_is_full_and_stays_within_the_models_positions(longest):
    limits = LIMITS["cuda"]
    spans = largest_step(limits, longest, lambda: None)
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
