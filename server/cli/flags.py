"""The flags that say which model to run, and how. `serve` and `check` share them."""

import re
from typing import Annotated, Any, Literal

import typer


def flag(name: str, help: str, **more: Any) -> Any:
    return typer.Option(envvar=f"REINS_{name}", help=help, **more)


def size_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else size(text)


def size(text: str) -> int:
    if not (found := re.fullmatch(r"(?i)\s*(\d+\.?\d*)\s*(?:([kmgt])i?)?b?\s*", text)) or not float(
        found[1]
    ):
        raise typer.BadParameter("give a size such as 512M or 4GiB")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))


def _tokens(text: str) -> int:
    """32k is 32,768, as in the names of models."""
    found = re.fullmatch(r"(?i)\s*(\d[\d_,]*\.?\d*)\s*([km]?)\s*", text)
    unit = 1024 ** " km".index(found[2].lower() or " ") if found else 0
    if not found or (count := int(float(re.sub("[_,]", "", found[1])) * unit)) < 2:
        raise typer.BadParameter("give two tokens or more, such as 4096 or 32k")
    return count


def _kv_cache_dtype(text: str) -> str:
    if text.startswith("fp8"):
        raise typer.BadParameter("there is no fp8 cache; give int8, which also halves it")
    if text not in ("auto", "int8"):
        raise typer.BadParameter("give int8, or auto to follow --dtype")
    return text


Model = Annotated[
    str,
    typer.Argument(
        envvar="REINS_MODEL",
        help="A hub id, a folder or a GGUF file. OWNER/REPO:Q4_K_M names one GGUF variant.",
    ),
]
Revision = Annotated[str | None, flag("REVISION", "A hub model's branch, tag or commit.")]
Device = Annotated[str, flag("DEVICE", "auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    flag("DTYPE", "auto is the checkpoint's."),
]
MaxModelLen = Annotated[
    int | None,
    flag("MAX_MODEL_LEN", "Tokens of prompt and reply, such as 32k.", parser=_tokens, metavar="N"),
]
KvCacheMemory = Annotated[
    int | None,
    flag("KV_CACHE_MEMORY", "Such as 4G; else from free memory.", parser=size, metavar="SIZE"),
]
KvCacheDtype = Annotated[
    str,
    flag("KV_CACHE_DTYPE", "int8 halves the cache.", parser=_kv_cache_dtype, metavar="[auto|int8]"),
]
Quantize = Annotated[
    Literal["int8", "int4"] | None, flag("QUANTIZE", "Round the weights as they load.")
]
TrustRemoteCode = Annotated[bool, flag("TRUST_REMOTE_CODE", "Run the checkpoint's own Python.")]
