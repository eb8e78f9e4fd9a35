"""Would a rounded copy of the weights pay as a drafter, on one stream of sampled free text?

    python -m benchmarks.self_drafting [MODEL]

The model writes stories as `race.py` asks for them. Each copy then predicts every token with the
same random draws, which gives the guesses that it would have drafted. Step times are measured.
"""

import statistics
import sys
import time
from dataclasses import replace

import torch
from transformers import AutoTokenizer

from benchmarks.client import downloaded
from benchmarks.race import SUBJECTS
from logits.sampler import sample, uniform
from logits.settings import Sampling
from runtime.batch import Span
from runtime.model import Model
from runtime.options import ModelOptions

SETTINGS = Sampling(128, 0.8, top_p=0.95, top_k=40)
PAGES, GROUP, LONGEST = range(8), 32, 6


def choose(logits, story, first=0):
    draws = [uniform(story, first + row) for row in range(len(logits))]
    return sample(logits, [SETTINGS] * len(logits), draws)


def write(model, prompt, story):
    tokens, computed = list(prompt), 0
    for position in range(SETTINGS.max_tokens):
        logits = model.forward([Span(tokens[computed:], computed, PAGES, 1)])
        computed, tokens = len(tokens), tokens + choose(logits, story, position)
    return tokens


def agreement(copy, texts):
    count = SETTINGS.max_tokens
    hits = []
    for story, text in enumerate(texts):
        guesses = choose(copy.forward([Span(text[:-1], 0, PAGES, count)]), story)
        hits += [guess == token for guess, token in zip(guesses, text[-count:], strict=True)]
    return hits


def step_seconds(model, rows):
    times = []
    for _ in range(15):
        started = time.perf_counter()
        choose(model.forward([Span([5] * rows, 100, PAGES, rows)]), 0)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def steps_needed(hits, length):
    at = steps = 0
    while at < len(hits):
        at, steps = at + [*hits[at : at + length], False].index(False) + 1, steps + 1
    return steps


def main():
    folder = downloaded((sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"])[0])
    options = ModelOptions(folder, "cpu", kv_cache_memory=1 << 28)
    model, tokenizer = Model(options), AutoTokenizer.from_pretrained(folder)
    texts = []
    for story, subject in enumerate(SUBJECTS[:6]):
        ask = [{"role": "user", "content": f"Now write a very long story about {subject}."}]
        prompt = tokenizer.apply_chat_template(ask, add_generation_prompt=True)["input_ids"]
        texts.append(write(model, prompt, story))
    checks = [step_seconds(model, length + 1) for length in range(LONGEST + 1)]
    print("steps of 1 row and more, in ms:", *(f"{seconds * 1e3:.1f}" for seconds in checks))
    for name in ("int8", "int4"):
        copy = Model(replace(options, quantize=name))
        hits, guess = agreement(copy, texts), step_seconds(copy, 1)
        gain, length = max(
            (len(hits) * checks[0] / steps_needed(hits, n) / (checks[n] + n * guess), n)
            for n in range(1, LONGEST + 1)
        )
        print(
            f"{name}: {statistics.mean(hits):.0%} right at {guess * 1e3:.1f} ms a guess;",
            f"at best {gain:.2f} times as fast, with drafts of {length}",
        )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
