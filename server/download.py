"""Finds a model's folder, downloading it if it is named by a hub id."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

from server.errors import StartError

# Never *.bin or *.pt: those are pickles, and loading one runs its code.
WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
UNWANTED = ["original/*", "onnx/*", "metal/*", "runs/*"]


def locate(model: str, remote_code: bool, weights: bool) -> Path:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StartError(f"{model} is not a folder. Give a checkpoint's folder or a hub id.")
        folder = _download(
            model, WANTED + ["*.py"] * remote_code + ["model*.safetensors"] * weights
        )
    if not (folder / "config.json").is_file():
        raise StartError(f"{model} has no config.json. Choose a transformers checkpoint.")
    return folder.absolute()


def _download(model: str, wanted: list[str]) -> Path:
    try:
        return Path(snapshot_download(model, allow_patterns=wanted, ignore_patterns=UNWANTED))
    except GatedRepoError as error:
        raise StartError(
            f"{model} is gated. Accept its terms on huggingface.co and set HF_TOKEN."
        ) from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise StartError(
            f"There is no folder or hub model {model!r}. Check the name, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the network, the disk, or a mirror that answers in its own way
        reason = str(error).partition("\n")[0][:200]
        raise StartError(
            f"Cannot download {model} ({reason}). Check the name and the network."
        ) from error
