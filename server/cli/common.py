import os
import sys
from enum import StrEnum
from typing import Annotated, Any, NoReturn

import typer

from parsers.formats import FORMATS

FormatName = StrEnum("FormatName", sorted(FORMATS))  # type: ignore[misc]
Url = Annotated[str, typer.Option(envvar="REINS_URL", help="The server.")]
ApiKey = Annotated[str, typer.Option(envvar="REINS_API_KEY", show_default=False)]
DEFAULT_URL = "http://127.0.0.1:8000"


def fail(message: object) -> NoReturn:
    print(f"reins: {message}", file=sys.stderr)
    raise typer.Exit(1)


def keep_torch_out() -> None:
    """For a process that only tokenises. transformers would import torch anyway: 2 s and 200 MB."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.modules["torch"] = None  # type: ignore[assignment]


def fetch(url: str, path: str, api_key: str, body: bytes | None = None) -> Any:
    """The open response. Raises OSError with a message that is fit to show."""
    import json
    from urllib import error, request

    base = url.rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    opener = request.build_opener(request.ProxyHandler({}))
    try:
        return opener.open(request.Request(base + path, body, headers), timeout=60)
    except error.HTTPError as refusal:
        is_json = refusal.headers.get_content_type() == "application/json"
        raise OSError(
            json.load(refusal)["error"]["message"] if is_json else str(refusal)
        ) from refusal
    except (error.URLError, ValueError) as failure:
        raise OSError(f"No server answers at {base}. Start one, or pass --url.") from failure
