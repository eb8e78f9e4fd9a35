"""Perplexity on Python's documentation and library, through /v1/completions.

    python -m benchmarks.perplexity [URL] [--beside GGUF | --context TOKENS]

With --beside, llama-perplexity scores the text first, and the server is then given the very tokens
that it used. Like it, we score only the second half of each chunk.

With --context, the text is one passage of documentation of that many tokens. Its second half is
scored by itself too, since those tokens read the most of the KV cache.
"""

import argparse
import math
import random
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.client import URL, post
from benchmarks.race import FUNCTIONS, PROSE, passage

CHUNK = 512
PEER = Path(__file__).with_name("llama-cpp")


def run_peer(gguf, text):
    """Its perplexity, and its chunks of tokens."""
    with tempfile.TemporaryDirectory() as folder:
        source, saved = Path(folder, "text"), Path(folder, "logits")
        source.write_text(text)
        flags = ["-f", source, "-c", str(CHUNK), "--no-escape", "--save-all-logits", saved]
        log = subprocess.check_output([PEER, "perplexity", gguf, *flags], stderr=subprocess.STDOUT)
        # After eight letters come the chunk's size, the vocabulary's, and the number of chunks.
        count = np.fromfile(saved, np.int32, 3, offset=8)[2]
        chunks = np.fromfile(saved, np.int32, count * CHUNK, offset=20).reshape(count, CHUNK)
    return float(re.search(rb"PPL = ([\d.]+)", log)[1]), chunks.tolist()


def logprobs(url, prompts, first):
    """Of each prompt's tokens from this one on."""
    reply = post(url, "/v1/completions", prompt=prompts, echo=True, logprobs=0, max_tokens=0)
    return [s for choice in reply["choices"] for s in choice["logprobs"]["token_logprobs"][first:]]


def report(scores, which="tokens"):
    perplexity = math.exp(-statistics.mean(scores))
    print(f"perplexity {perplexity:.4f} over {len(scores)} {which}")
    return perplexity


def score_long_text(url, length):
    scores = logprobs(url, [post(url, "/tokenize", prompt=PROSE)["tokens"][:length]], first=1)
    report(scores)
    report(scores[len(scores) // 2 :], "tokens of the second half")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?", default=URL)
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--beside", metavar="GGUF")
    text.add_argument("--context", metavar="TOKENS", type=int)
    args = parser.parse_args()
    if args.context:
        score_long_text(args.url, args.context)
        return
    prompts = [passage(random.Random(seed), 2000) for seed in range(8)]
    prompts += [code for _, code in FUNCTIONS[:8]]
    if args.beside:
        theirs, prompts = run_peer(args.beside, "\n\n".join(prompts))
    ours = report(logprobs(args.url, prompts, CHUNK // 2 + 1 if args.beside else 1))
    if args.beside:
        print(f"llama.cpp's is {theirs:.4f}, so ours differs by {ours / theirs - 1:+.2%}")


if __name__ == "__main__":
    main()
