import json
import shutil

import pytest
from transformers import AutoConfig

from runtime.check import check
from runtime.options import ModelOptions
from tests.families import load, make_config, save_random
from tests.serving import reins
from tests.shared import SHARED, needs_shared

PUBLISHED = sorted((SHARED / "models/configs").glob("*.json"))
GIB = 2**30
# What the published weights of the text model take, from their parameters and formats.
SIZES = {
    "openai--gpt-oss-20b": (12.5, 13),
    "Qwen--Qwen3-30B-A3B-FP8": (29, 30.5),
    "meta-llama--Meta-Llama-3.1-8B": (14.9, 15),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (19, 22),
}


@needs_shared
@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_every_published_config_is_on_the_tuned_path(file, tmp_path):
    shutil.copy(file, tmp_path / "config.json")
    report = check(ModelOptions(tmp_path, "cpu"))
    assert report.tuned
    least, most = SIZES.get(file.stem, (4, 700))
    assert least < report.weight_bytes / GIB < most


@needs_shared
@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("nvidia--Gemma-4-31B-IT-NVFP4", 80, 100), ("openai--gpt-oss-20b", 24, 25)],
)
def test_a_long_sequence_pays_only_for_its_window(name, least, most, tmp_path):
    shutil.copy(SHARED / f"models/configs/{name}.json", tmp_path / "config.json")
    report = check(ModelOptions(tmp_path, "cpu", max_model_len=100_000))
    assert least < report.token_bytes / 1024 < most


@pytest.mark.parametrize(("family", "layers"), [("deepseek_v3", 61), ("glm4_moe_lite", 47)])
def test_latent_attention_caches_only_the_latent_and_the_rotated_key(family, layers, tmp_path):
    """transformers' defaults are the attention of DeepSeek-V3 and of GLM-4.7-Flash."""
    few_experts = {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
    AutoConfig.for_model(family, **few_experts).save_pretrained(tmp_path)
    report = check(ModelOptions(tmp_path, "cpu", "bfloat16"))
    assert report.token_bytes == layers * (512 + 64) * 2
    # The reference serves float16 here, and its pages are those of CUDA.
    assert check(ModelOptions(tmp_path, "cpu", "float16")).token_bytes == report.token_bytes


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_plan_is_the_one_that_serving_makes(quantize, tmp_path):
    save_random(make_config("qwen3_5_moe_text"), tmp_path)
    model = load(tmp_path, quantize=quantize, kv_cache_memory=1 << 20)
    report = check(ModelOptions(tmp_path, "cpu", quantize=quantize, kv_cache_memory=1 << 20))
    assert (report.context, report.dtype) == (model.max_length, model.precision)
    assert report.state_bytes == model._ops.slot_bytes > 0


def test_a_stock_model_has_figures_and_a_reason(tmp_path):
    reference = save_random(make_config("gemma2"), tmp_path)
    report = check(ModelOptions(tmp_path, "cpu"))
    assert not report.tuned
    assert "gemma2" in report.why_not_tuned
    assert report.weight_bytes == 4 * reference.num_parameters()
    assert report.token_bytes == load(tmp_path)._network.geometry.attention[0].kv * 2 * 4 * (
        reference.config.head_dim * reference.config.num_hidden_layers
    )


def test_a_model_that_does_not_fit_still_has_its_figures(tmp_path):
    config = make_config("llama")
    config.vocab_size = 10**11
    config.save_pretrained(tmp_path)
    result = reins("check", tmp_path, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["runs"], report["tuned"], report["context"]) == (
        1,
        False,
        True,
        0,
    )
    assert report["weight_bytes"] > 10**12
    assert "Not enough memory" in report["problem"]


def test_the_command_describes_a_checkpoint_and_refuses_a_broken_one(tmp_path):
    save_random(make_config("llama"), tmp_path)
    result = reins("check", tmp_path, "--quantize", "int8", "--kv-cache-dtype", "int8")
    assert result.returncode == 0
    assert "would run here" in result.stdout
    assert "safetensors, with --quantize int8" in result.stdout
    assert "cache    int8, " in result.stdout
    (tmp_path / "config.json").write_text("{")
    result = reins("check", tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
