"""Tells someone who pastes a vLLM command what each of its flags is here."""

from typing import Any

from typer.core import TyperCommand

_ALWAYS = "leave it out; this is always on"
_DERIVED = "leave it out; the format is derived from the chat template (see --format)"
_LEARNED = "leave it out; steps are sized by time, as the server runs"
_ONE_GPU = "a model must fit one GPU; run a replica on each (see docs/deployment.md)"
HINTS = {
    **dict.fromkeys(
        ("--enable-auto-tool-choice", "--enable-prefix-caching", "--enable-chunked-prefill"),
        _ALWAYS,
    ),
    **dict.fromkeys(("--enable-reasoning", "--enable-prompt-tokens-details"), _ALWAYS),
    **dict.fromkeys(("--tool-call-parser", "--reasoning-parser"), _DERIVED),
    **dict.fromkeys(("--max-num-seqs", "--max-num-batched-tokens"), _LEARNED),
    **dict.fromkeys(("--tensor-parallel-size", "-tp", "--pipeline-parallel-size"), _ONE_GPU),
    "--data-parallel-size": _ONE_GPU,
    "--model": "give the model with no flag, as in `reins serve MODEL`",
    "--gpu-memory-utilization": "the cache takes 90% of what is free; use --kv-cache-memory",
    "--quantization": "the checkpoint's is found by itself; to round at load, use --quantize",
    "--calculate-kv-scales": "leave it out; --kv-cache-dtype int8 finds each token's own scales",
    "--speculative-config": "leave it out; drafts are on by default",
    "--enforce-eager": "leave it out; a model that cannot use CUDA graphs runs without them",
    "--guided-decoding-backend": "leave it out; there is one backend",
    "--structured-outputs-config": "leave it out; there is one backend",
    "--disable-log-requests": "leave it out; no prompt is ever logged",
    **dict.fromkeys(("--swap-space", "--kv-offloading-size"), "use --host-cache-memory"),
    "--tokenizer-mode": "leave it out; the tokenizer is found by its files",
    "--allowed-origins": "use --allow-origin",
    "--download-dir": "set HF_HOME",
}


class HintingCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = dict.fromkeys(arg.partition("=")[0].replace("_", "-") for arg in args)
        if hints := [f"{flag}: {HINTS[flag]}." for flag in flags if flag in HINTS]:
            ctx.fail("\n".join(["Reins does not take these flags of vLLM's.", *hints]))
        return super().parse_args(ctx, args)
