"""A model on the Hugging Face hub: its list of files, their downloads, and what failures mean."""

import glob
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from server.errors import StartError, one_line


@dataclass(frozen=True)
class Repository:
    """At one commit, so that all its files belong together."""

    id: str
    snapshot: Path  # the cache's folder for that commit, which is named for it
    files: list[str]
    is_offline: bool = False  # Then `files` are only those in the cache.

    def download(self, wanted: list[str], unwanted: list[str] | None = None) -> None:
        """Takes patterns."""
        with _explained(self.id):
            snapshot_download(
                self.id,
                revision=self.snapshot.name,
                allow_patterns=wanted,
                ignore_patterns=unwanted,
            )

    def fetch(self, files: list[Path]) -> None:
        if missing := [file for file in files if not file.is_file()]:
            self.download([glob.escape(self._name(file)) for file in missing])

    @contextmanager
    def stream(self, file: Path, limit: int) -> Iterator[tuple[int, Iterator[bytes]]]:
        """The file's size, and up to `limit` bytes from its start. They come only as they are
        read, even from a mirror that ignores ranges.
        """
        if self._name(file) not in self.files:
            raise FileNotFoundError(file)
        url = hf_hub_url(self.id, self._name(file), revision=self.snapshot.name)
        headers = build_hf_headers() | {
            "Range": f"bytes=0-{limit - 1}",
            "Accept-Encoding": "identity",
        }
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with ExitStack() as stack:
            with _explained(self.id):
                response = stack.enter_context(
                    http_stream_backoff("GET", url, headers=headers, timeout=timeout)
                )
                hf_raise_for_status(response)
                extent = response.headers.get("Content-Range") or response.headers["Content-Length"]
                size = int(extent.rpartition("/")[2])
            yield size, self._explain_chunks(response.iter_bytes())

    def _explain_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        with _explained(self.id):
            yield from chunks

    def _name(self, file: Path) -> str:
        return file.relative_to(self.snapshot).as_posix()


def find_repository(id: str, revision: str | None) -> Repository:
    """From the cache, if the hub does not give it."""
    with _explained(id, revision):
        try:
            return _ask_hub(id, revision)
        except RevisionNotFoundError:
            raise
        except Exception:  # the network, or a token that is no longer set
            with suppress(LocalEntryNotFoundError):
                return _ask_cache(id, revision)
            raise


def _ask_hub(id: str, revision: str | None) -> Repository:
    api = HfApi()
    info = api.model_info(id, revision=revision)
    # This also notes the commit in the cache, where a start without the network looks for it.
    commit = api.resolve_revision(id, revision=revision).resolved
    folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=id, repo_type="model"))
    snapshot = folder.expanduser().resolve() / "snapshots" / commit
    return Repository(id, snapshot, [file.rfilename for file in info.siblings or ()])


def _ask_cache(id: str, revision: str | None) -> Repository:
    snapshot = Path(
        snapshot_download(id, revision=revision, allow_patterns=[], local_files_only=True)
    )
    files = [file.relative_to(snapshot).as_posix() for file in snapshot.rglob("*")]
    return Repository(id, snapshot, files, is_offline=True)


@contextmanager
def _explained(id: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise StartError(
            f"{id} is gated. Accept its terms on huggingface.co and set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise StartError(f"{id} has no revision {revision!r}. Check --revision.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise StartError(
            f"There is no folder or hub model {id!r}. Check the name, or set HF_TOKEN."
        ) from error
    except Exception as error:  # the network, the disk, or a mirror that answers in its own way
        also = ", --revision" if revision else ""
        raise StartError(
            f"Cannot download {id} ({one_line(error)}). Check the name{also} and the network."
        ) from error
