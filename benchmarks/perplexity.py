"""Perplexity on Python's documentation and library, through /v1/completions.

python -m benchmarks.perplexity [URL]
"""

import math
import random
import statistics
import sys

from benchmarks.client import URL, post
from benchmarks.race import FUNCTIONS, passage

texts = [passage(random.Random(seed), 2000) for seed in range(8)] + [
    code for _, code in FUNCTIONS[:8]
]
reply = post(
    (sys.argv[1:] or [URL])[0], "/v1/completions", prompt=texts, echo=True, logprobs=0, max_tokens=0
)
scores = [
    score for choice in reply["choices"] for score in choice["logprobs"]["token_logprobs"][1:]
]
print(f"perplexity {math.exp(-statistics.mean(scores)):.4f} over {len(scores)} tokens")
