"""Chooses one GGUF file of those in a folder or repository. It is the one that llama.cpp takes."""

import re
from pathlib import PurePosixPath

from server.errors import StartError, one_line

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# These mark vision towers, draft heads and calibration data. Case matters, because "MTP-" in
# capitals marks a whole model that has a draft head.
COMPANIONS = ("mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-")


def gguf_models(files: list[str]) -> list[str]:
    return sorted(
        file
        for file in files
        if file.endswith(".gguf")
        and not any(word in PurePosixPath(file).name for word in COMPANIONS)
    )


def choose_variant(files: list[str], tag: str | None, source: str) -> str:
    """`source` names the folder or repository in messages."""
    if not (models := gguf_models(files)):
        raise StartError(f"{source} has no GGUF model, and only those have tags such as :{tag}.")
    for wanted in (tag,) if tag else DEFAULT_TAGS:
        # An underscore is no delimiter, so Q4_K does not take Q4_K_M.
        delimited = re.compile(rf"(^|[-./]){re.escape(wanted)}[-.]", re.IGNORECASE)
        if found := next(filter(delimited.search, models), None):
            return found
    if not tag:
        return models[0]
    tags = ", ".join(sorted({_tag(model) for model in models}))
    raise StartError(f"{source} has no variant {tag}. Choose one of {one_line(tags, 1000)}.")


def model_name(file: str) -> str:
    """Without its folders, the number of its part and its extension."""
    from scheduler.gguf import SPLIT_SUFFIX

    return SPLIT_SUFFIX.sub("", PurePosixPath(file).name).removesuffix(".gguf")


def _tag(file: str) -> str:
    """The name's last word, with Unsloth's prefix for its own recipes."""
    found = re.search(r"(UD-)?[^-.]*$", model_name(file))
    return found[0] if found else file
