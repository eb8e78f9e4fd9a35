"""How fast one stream decodes at long contexts, beside the limit that memory bandwidth sets.

    python -m benchmarks.long_context MODEL [--contexts 8000 30000]

Only the first FILLED tokens are really computed, and their pages are copied to make up the rest.
The model's words are then nonsense, but each step reads as many bytes, from as many different
pages, and does the same arithmetic as after a real prompt. A step is the forward pass alone, with
no sampling. The limit counts every weight, so it is right only for dense models with tied
embeddings and no recurrent state or window.
"""

import argparse
import statistics
import time

import torch

from benchmarks.ceilings import bandwidth
from benchmarks.client import downloaded
from runtime.batch import PAGE_SIZE, Span, pages_for
from runtime.check import check
from runtime.model import Model
from runtime.options import ModelOptions

FILLED = 256
WARM_UP = 3


def fill(model, pages):
    computed = FILLED // PAGE_SIZE
    model.forward([Span(range(1000, 1000 + FILLED), 0, range(computed), 0)])
    for page in range(computed, pages):
        model.copy_pages([page % computed], [page])


def step_seconds(model, position):
    span = Span([1000], position, list(range(pages_for(position + 1))), 1)
    started = time.perf_counter()
    model.forward([span])
    return time.perf_counter() - started


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 8000, 30000])
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()
    longest = max(FILLED, *args.contexts) + args.steps + WARM_UP
    folder, models = downloaded(args.model), []
    for kv_cache_dtype in ("auto", "int8"):
        options = ModelOptions(folder, "cpu", kv_cache_dtype=kv_cache_dtype)
        model = Model(options)
        if model.slots or model.sliding.pages or model.max_length < longest:
            parser.error(f"it needs a model with full attention over {longest} tokens")
        fill(model, pages_for(longest))
        models.append((model, check(options)))

    print("context  cache     MB a token  tokens/s  limit  share  bandwidth")
    for context in args.contexts:
        # On a shared machine both drift, so the caches take turns and bandwidth is measured anew.
        ceiling = bandwidth()
        positions = range(context, context + WARM_UP + args.steps)
        rounds = [[step_seconds(model, at) for model, _ in models] for at in positions]
        for (_, report), times in zip(models, zip(*rounds[WARM_UP:], strict=True), strict=True):
            size = report.weight_bytes + context * report.token_bytes
            speed, limit = 1 / statistics.median(times), ceiling / size
            print(
                f"{context:7}  {report.kv_cache_dtype:8}  {size / 1e6:10.0f}  {speed:8.1f}  "
                f"{limit:5.1f}  {speed / limit:5.0%}  {ceiling / 1e9:.1f} GB/s"
            )


if __name__ == "__main__":
    main()
