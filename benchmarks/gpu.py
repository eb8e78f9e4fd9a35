"""Speed on real shapes with random weights, beside transformers' generate_batch.

    python -m benchmarks.gpu [--shape qwen3-0.6b] [--quantize int4] [--alone] [--device cuda]

It drives the model and the sampler directly, so it needs no download and nothing but torch,
transformers, Triton, Numba and psutil. HTTP, planning and parsing are not in these figures. For
those, `--save FOLDER` writes each shape's config.json: add a tokenizer, and serve it with
`--random-weights`.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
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
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
    "num_key_value_heads head_dim num_experts num_experts_per_tok moe_intermediate_size"
).split()
SHAPES = {
    "llama-3.1-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, 128),
    "qwen3-0.6b": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128),
    "qwen3-30b-a3b": ("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, 128, 8, 768),
    "tiny": ("llama", 512, 64, 128, 2, 4, 2, 16),  # for trying this script without a GPU
}
PROMPT, REPLY, STREAMS = 128, 128, 64
# Sequences, the tokens that they share, the tokens of their own, and the new tokens of each.
STEPS = {
    "1 stream after 16,000 tokens": (1, 0, 16000, 1),
    "64 streams that share 8,000 tokens": (64, 8000, 200, 1),
    "100 new tokens after 8,000": (1, 0, 8000, 100),
}
GREEDY = Sampling(REPLY, temperature=0)


def next_tokens(logits):
    return sample(logits, [GREEDY] * len(logits), [0.0] * len(logits))


def generate(model, prompts, count):
    """Seconds for the prompts, which give the first token, and seconds for the rest."""
    each, rows = (len(prompts[0]) + count) // PAGE_SIZE + 1, model.limits.rows
    pages = [list(range(n * each, (n + 1) * each)) for n in range(len(prompts))]
    started, tokens, batch = time.perf_counter(), [], max(1, rows // len(prompts[0]))
    for first in range(0, len(prompts), batch):
        for at in range(0, len(prompts[0]), rows):
            group = zip(prompts[first : first + batch], pages[first:], strict=False)
            logits = model.forward([Span(p[at : at + rows], at, own, 1) for p, own in group])
        tokens += next_tokens(logits)
    prefilled = time.perf_counter()
    for at in range(len(prompts[0]), len(prompts[0]) + count - 1):
        spans = [Span([token], at, own, 1) for token, own in zip(tokens, pages, strict=True)]
        tokens = next_tokens(model.forward(spans))
    return prefilled - started, time.perf_counter() - prefilled


def step_seconds(model, sequences, shared, own, new):
    rng, common = random.Random(0), shared // PAGE_SIZE
    each, spans, times = (own + new) // PAGE_SIZE + 1, [], []
    for first in range(common, common + sequences * each, each):
        pages = np.r_[:common, first : first + each]
        spans.append(Span(rng.choices(range(500), k=new), shared + own, pages, 1))
    for _ in range(9):
        started = time.perf_counter()
        next_tokens(model.forward(spans))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def ours(config, args, crowd):
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        settings = {"kv_cache_memory": 4 << 30, "random_weights": True, "quantize": args.quantize}
        model = Model(ModelOptions(Path(folder), args.device, "bfloat16", **settings))
    jobs = (crowd[:1], REPLY), ([[t for prompt in crowd[:32] for t in prompt]], 1), (crowd, REPLY)
    solo, prefill, many = [[generate(model, *job) for _ in range(2)][1] for job in jobs]
    for first in range(0, 800, 4):  # so that every page read below holds real keys and values
        model.forward([Span(crowd[first % STREAMS], 0, range(first, first + 4), 0)])
    for label, sizes in STEPS.items():
        print(f"  a step of {label}: {step_seconds(model, *sizes) * 1e3:.2f} ms")
    print(f"  one stream   {(REPLY - 1) / solo[1]:9,.0f} tokens/s")
    print(f"  prefill      {32 * PROMPT / prefill[0]:9,.0f} tokens/s")
    return STREAMS * REPLY / sum(many)


def theirs(config, args, crowd):
    with torch.device(args.device):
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
    written = sum(len(result.generated_tokens) for result in results.values())
    return written / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", choices=SHAPES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--alone", action="store_true", help="leave out generate_batch")
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    crowd = [random.Random(n).choices(range(500), k=PROMPT) for n in range(STREAMS)]
    for name in args.shape or list(SHAPES)[:2]:
        family, *sizes = SHAPES[name]
        fields = dict(zip(FIELDS, sizes, strict=False))
        config = AutoConfig.for_model(
            family, max_position_embeddings=32768, dtype="bfloat16", **fields
        )
        if args.save:
            config.save_pretrained(args.save / name)
            continue
        print(name, flush=True)
        rates = []
        for label, run in [("Reins", ours)] + [("generate_batch", theirs)] * (not args.alone):
            with torch.no_grad():
                rates.append(run(config, args, crowd))
            print(f"  {STREAMS} streams   {rates[-1]:9,.0f} tokens/s, {label}", flush=True)
            gc.collect()
            torch.cuda.empty_cache()
        if not args.alone:
            print(f"  ratio        {rates[0] / rates[1]:9.2f}")


if __name__ == "__main__":
    main()
