"""Finds a model's files, downloading them if it is named by a hub id.

The small files come first. The weights come only once those show that the model can be served.
"""

import glob
import textwrap
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import disable_progress_bars

from server.errors import StartError

# Never *.bin or *.pt: those are pickles, and loading one runs its code.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
UNWANTED = ["original/*", "onnx/*", "metal/*", "runs/*"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    hub_id: str | None = None

    def fetch(self, names: list[str]) -> None:
        """Downloads these files of weights, if it is on the hub."""
        if self.hub_id:
            patterns = [glob.escape(name) for name in names if name.endswith(".safetensors")]
            # A snapshot's folder is named for its commit, so all its files belong together.
            _download(self.hub_id, self.folder.name, patterns, [])


def locate(model: str, revision: str | None = None, remote_code: bool = False) -> Checkpoint:
    folder, hub_id = Path(model).expanduser(), None
    if not folder.is_dir():
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StartError(f"{model} is not a folder. Give a checkpoint's folder or a hub id.")
        patterns = [*SMALL_FILES, "*.py"] if remote_code else SMALL_FILES
        with disable_progress_bars():
            folder, hub_id = _download(model, revision, patterns, UNWANTED), model
    elif revision:
        raise StartError(f"{model} is a folder, and only a hub model has a --revision.")
    if not (folder / "config.json").is_file():
        raise StartError(f"{model} has no config.json. Choose a transformers checkpoint.")
    return Checkpoint(folder.absolute(), hub_id)


def _download(model: str, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                model, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
            )
        )
    except GatedRepoError as error:
        raise StartError(
            f"{model} is gated. Accept its terms on huggingface.co and set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise StartError(f"{model} has no revision {revision!r}. Check --revision.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise StartError(
            f"There is no folder or hub model {model!r}. Check the name, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the network, the disk, or a mirror that answers in its own way
        reason = textwrap.shorten(str(error), 200, placeholder="...")
        also = ", --revision" if revision else ""
        raise StartError(
            f"Cannot download {model} ({reason}). Check the name{also} and the network."
        ) from error
