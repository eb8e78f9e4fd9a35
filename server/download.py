"""Finds a model's files, downloading them if it is named by a hub id.

The small files, or a GGUF's header, come first. The weights come only once those show that the
model can be served.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub.utils import disable_progress_bars

from server.errors import StartError
from server.hub import Repository, find_repository
from server.variants import choose_variant, gguf_models, model_name

if TYPE_CHECKING:
    from scheduler.gguf import Header

# Never *.bin or *.pt: those are pickles, and loading one runs its code.
SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
UNWANTED = ["original/*", "onnx/*", "metal/*", "runs/*"]
WEIGHTS = (".safetensors", ".gguf")
_HUB_HOST = re.compile(r"^(https?://)?(hf|huggingface)\.co/")
_HUB_FILE = re.compile(
    r"(?P<id>[^/]+/[^/]+)/((blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>.+\.gguf)(\?.*)?"
)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    names: tuple[str, ...]  # to serve it under
    repository: Repository | None = None
    gguf: "Header | None" = None  # for the engine, so without the vocabulary
    metadata: dict[str, Any] | None = None  # all of a GGUF's

    def fetch(self, names: list[str]) -> None:
        """Downloads these files of weights, if it is on the hub."""
        if self.repository:
            self.repository.fetch([self.folder / name for name in names if name.endswith(WEIGHTS)])


def locate(model: str, revision: str | None = None, remote_code: bool = False) -> Checkpoint:
    """`model` is a GGUF file, a folder or a hub id. The last two may end in `:TAG`."""
    place, tag = _split_tag(model)
    path = Path(place).expanduser()
    if not path.exists():
        if place.startswith(("/", ".", "~")):
            raise _not_a_model(model)
        return _locate_on_hub(_HUB_HOST.sub("", place), tag, revision, remote_code)
    if revision:
        raise StartError(f"{place} is on this machine, and only a hub model has a --revision.")
    if path.is_dir():
        return _locate_in_folder(path.absolute(), tag)
    if tag or not path.is_file() or path.suffix in (".json", ".safetensors"):
        raise _not_a_model(model)
    # A link is not followed, because the hub's cache keeps names only in its links.
    return _gguf_checkpoint(path.absolute(), (model_name(path.name),))


def _not_a_model(model: str) -> StartError:
    return StartError(f"{model} is not a folder or a GGUF file. Give one of those, or a hub id.")


def _split_tag(model: str) -> tuple[str, str | None]:
    place, colon, tag = model.rpartition(":")
    if not colon or "/" in tag or Path(model).expanduser().exists():
        return model, None
    return place, None if tag == "latest" else tag  # That is Ollama's word for the default.


def _locate_in_folder(folder: Path, tag: str | None) -> Checkpoint:
    # Large variants have a subfolder each.
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    files = [path.relative_to(folder).as_posix() for path in paths]
    if tag or _is_gguf(files):
        file = choose_variant(files, tag, str(folder))
        return _gguf_checkpoint(folder / file, (model_name(file),))
    _require_config(files, str(folder))
    return Checkpoint(folder, (folder.resolve().name,))


def _locate_on_hub(
    model: str, tag: str | None, revision: str | None, remote_code: bool
) -> Checkpoint:
    link = _HUB_FILE.fullmatch(model)
    if link:
        model, revision = link["id"], revision or link["revision"]
    repository = find_repository(model, revision)
    files = repository.files
    source = (
        f"The hub cannot be reached, and the cached {model}" if repository.is_offline else model
    )
    if link:
        if link["file"] not in files:
            raise StartError(f"{source} has no file {link['file']}.")
        names: tuple[str, ...] = (model_name(link["file"]), f"{model}/{link['file']}")
        return _gguf_checkpoint(repository.snapshot / link["file"], names, repository)
    names = _hub_names(f"{model}:{tag}" if tag else model)
    if tag or _is_gguf(files):
        file = choose_variant(files, tag, source)
        return _gguf_checkpoint(repository.snapshot / file, names, repository)
    _require_config(files, source)
    with disable_progress_bars():
        repository.download([*SMALL_FILES, "*.py"] if remote_code else SMALL_FILES, UNWANTED)
    return Checkpoint(repository.snapshot, names, repository)


def _is_gguf(files: list[str]) -> bool:
    """A config.json alone says nothing, because many GGUF repositories have one."""
    has_safetensors = any(file.endswith(".safetensors") for file in files)
    return bool(gguf_models(files)) and not ("config.json" in files and has_safetensors)


def _require_config(files: list[str], source: str) -> None:
    if "config.json" not in files:
        raise StartError(f"{source} has no config.json. Choose a transformers or GGUF checkpoint.")


def _hub_names(model: str) -> tuple[str, ...]:
    """One without a slash comes first: the Agents SDK takes what is before one for a provider."""
    return tuple(dict.fromkeys([model.rpartition("/")[2], model]))


def _gguf_checkpoint(
    file: Path, names: tuple[str, ...], repository: Repository | None = None
) -> Checkpoint:
    from scheduler.gguf import MAX_HEADER_BYTES, LoadError, Stream, open_local, read_header

    @contextmanager
    def open_part(part: Path) -> Iterator[Stream]:
        if repository and not part.is_file():
            with repository.stream(part, MAX_HEADER_BYTES) as (size, chunks):
                yield Stream(size, chunks)
        else:
            with open_local(part) as stream:
                yield stream

    try:
        header = read_header(file, open_part)
    except LoadError as error:
        raise StartError(str(error)) from error
    return Checkpoint(file.parent, names, repository, header.without_vocabulary(), header.metadata)
