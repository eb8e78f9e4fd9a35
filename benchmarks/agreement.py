"""How far a trained model's logits are from transformers' in float32, beside transformers' own
bfloat16. Ours are computed in chunks, among other sequences, with rejected drafts between.

python -m benchmarks.agreement MODEL
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.client import downloaded
from benchmarks.race import PROSE
from runtime.model import Model
from runtime.options import ModelOptions
from tests.families import expected_logits, paged_logits, relative_errors

TOKENS = 300


def main():
    folder = downloaded(sys.argv[1])
    tokens = AutoTokenizer.from_pretrained(folder)(PROSE[:10_000])["input_ids"]
    texts = [tokens[:TOKENS], tokens[TOKENS : TOKENS + 50]]

    def theirs(dtype):
        return expected_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), texts[0])

    def ours(dtype):
        model = Model(ModelOptions(folder, dtype=dtype, kv_cache_memory=1 << 30))
        return paged_logits(model, texts, [97, 1, 41], wrong_guesses=3)[0]

    exact = theirs("float32")
    for label, run, dtype in (
        ("transformers", theirs, "bfloat16"),
        ("Reins", ours, "bfloat16"),
        ("Reins", ours, "float32"),
    ):
        logits = run(dtype)
        errors = relative_errors(logits, exact)
        same = (logits.argmax(dim=1) == exact.argmax(dim=1)).float().mean()
        print(
            f"{label} in {dtype}: median error {errors.median():.4%}, largest {errors.max():.4%}, "
            f"the same best token for {same:.1%}"
        )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
