"""Would a rounded copy of the weights pay as a drafter, on one stream of sampled free text?

    python -m benchmarks.self_drafting [MODEL]

The model writes stories as `race.py` asks for them. Each copy then predicts every token with the
same random draws, which gives the guesses that it would have drafted. Step times are measured, but
for the 4-bit copy: it has no kernel, and is given the int8 copy's time scaled by their sizes.
"""

import statistics
import sys
import time

import torch
from transformers import AutoTokenizer

from benchmarks.client import downloaded
from benchmarks.race import SUBJECTS
from logits.sampler import sample, uniform
from logits.settings import Sampling
from runtime.batch import Span
from runtime.model import Model
from runtime.options import ModelOptions
from runtime.weights.checkpoint import StoredWeights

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


def load_in_four_bits(options):
    """Each group of weights gets 16 levels, and a scale and an offset of 16 bits each."""
    exact = StoredWeights.read

    def read(*arguments):
        values = exact(*arguments)
        if values.dim() == 1:
            return values
        groups = values.float().view(-1, GROUP)
        low, high = groups.aminmax(dim=1, keepdim=True)
        step = (high - low).clamp(min=1e-9) / 15
        return (((groups - low) / step).round() * step + low).view_as(values).bfloat16()

    StoredWeights.read = read
    model, StoredWeights.read = Model(options), exact
    return model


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
    int8 = Model(ModelOptions(folder, "cpu", kv_cache_memory=1 << 28, int8=True))
    guess = step_seconds(int8, 1)
    print("steps of 1 row and more, in ms:", *(f"{seconds * 1e3:.1f}" for seconds in checks))
    for name, copy, share in (("int8", int8, 1), ("4-bit", load_in_four_bits(options), 5 / 8)):
        hits = agreement(copy, texts)
        gain, length = max(
            (len(hits) * checks[0] / steps_needed(hits, n) / (checks[n] + n * guess * share), n)
            for n in range(1, LONGEST + 1)
        )
        print(
            f"{name}: {statistics.mean(hits):.0%} right at {guess * share * 1e3:.1f} ms a guess;",
            f"at best {gain:.2f} times as fast, with drafts of {length}",
        )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
