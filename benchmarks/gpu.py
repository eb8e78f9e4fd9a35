"""Decode and prefill speed on real shapes with random weights, beside transformers' generate_batch.

    python -m benchmarks.gpu [--shape qwen3-0.6b] [--device cuda]

It drives the model and the sampler directly, so it needs no download and nothing but torch,
transformers, Triton and psutil. HTTP, planning and parsing are not in these figures.
"""

import argparse
import gc
import random
import tempfile
import time
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from logits.sampler import sample
from logits.settings import Sampling
from runtime.batch import PAGE_SIZE, Span
from runtime.model import Model
from runtime.options import ModelOptions

FIELDS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers "
    "num_attention_heads num_key_value_heads head_dim"
).split()
SHAPES = {
    "llama-3.1-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "tiny": ("llama", 512, 64, 128, 2, 4, 2, 16),  # for trying this script without a GPU
}
PROMPT, REPLY, STREAMS = 128, 128, 64


def generate(model, prompts, count):
    """Seconds for the prompts, which give the first token, and seconds for the rest."""
    each = (len(prompts[0]) + count) // PAGE_SIZE + 1
    pages = [list(range(n * each, (n + 1) * each)) for n in range(len(prompts))]
    greedy, started, tokens = Sampling(count, temperature=0), time.perf_counter(), []
    batch = max(1, model.max_rows // len(prompts[0]))
    for first in range(0, len(prompts), batch):
        for at in range(0, len(prompts[0]), model.max_rows):
            group = zip(prompts[first : first + batch], pages[first:], strict=False)
            logits = model.forward(
                [Span(p[at : at + model.max_rows], at, own, 1) for p, own in group]
            )
        tokens += sample(logits, [greedy] * len(logits), [0.0] * len(logits))
    prefilled = time.perf_counter()
    for at in range(len(prompts[0]), len(prompts[0]) + count - 1):
        logits = model.forward(
            [Span([token], at, own, 1) for token, own in zip(tokens, pages, strict=True)]
        )
        tokens = sample(logits, [greedy] * len(tokens), [0.0] * len(tokens))
    return prefilled - started, time.perf_counter() - prefilled


def ours(config, device, crowd):
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model = Model(
            ModelOptions(
                Path(folder), device, "bfloat16", kv_cache_memory=4 << 30, random_weights=True
            )
        )
    jobs = (crowd[:1], REPLY), ([crowd[0] * 32], 1), (crowd, REPLY)
    solo, prefill, many = [[generate(model, *job) for _ in range(2)][1] for job in jobs]
    print(f"  one stream   {(REPLY - 1) / solo[1]:9,.0f} tokens/s")
    print(f"  prefill      {32 * PROMPT / prefill[0]:9,.0f} tokens/s")
    return STREAMS * REPLY / sum(many)


def theirs(config, device, crowd):
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).eval()
    settings = GenerationConfig(
        max_new_tokens=REPLY, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    batching = ContinuousBatchingConfig(max_memory_percent=0.2)  # or it takes all that there is
    for prompts in ([prompt[::-1] for prompt in crowd], crowd):  # the first run warms it up
        started = time.perf_counter()
        results = model.generate_batch(
            prompts,
            generation_config=settings,
            continuous_batching_config=batching,
            progress_bar=False,
        )
    return sum(len(result.generated_tokens) for result in results.values()) / (
        time.perf_counter() - started
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", choices=SHAPES)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    crowd = [random.Random(n).choices(range(500), k=PROMPT) for n in range(STREAMS)]
    for name in args.shape or list(SHAPES)[:2]:
        family, *sizes = SHAPES[name]
        config = AutoConfig.for_model(
            family, max_position_embeddings=8192, **dict(zip(FIELDS, sizes, strict=True))
        )
        print(name, flush=True)
        rates = []
        for label, run in (("Reins", ours), ("generate_batch", theirs)):
            with torch.no_grad():
                rates.append(run(config, args.device, crowd))
            print(f"  {STREAMS} streams   {rates[-1]:9,.0f} tokens/s, {label}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
        print(f"  ratio        {rates[0] / rates[1]:9.2f}")


if __name__ == "__main__":
    main()
