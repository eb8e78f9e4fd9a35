"""`reins chat`: a small terminal client."""

import json
import re
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from server.cli.common import DEFAULT_URL, ApiKey, Url, fail, fetch

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HELP = """/clear      forget the conversation
/think      think before answering, if the model can; /no_think turns that off
/exit       leave, as Ctrl-D does
Ctrl-C stops a reply. The arrow keys edit a line and recall earlier ones.
"""


def chat(
    url: Url = DEFAULT_URL,
    api_key: ApiKey = "",
    system: Annotated[str, typer.Option(help="A system prompt.", show_default=False)] = "",
    tools: Annotated[
        Path | None, typer.Option(help="An OpenAI `tools` array. You type the results.")
    ] = None,
) -> None:
    """Talk to a server, and see reasoning, calls and speed. Ctrl-C stops; Ctrl-D leaves."""
    import readline  # noqa: F401  Importing it gives `input` line editing and a history.

    opening = [{"role": "system", "content": system}] if system else []
    messages: list[dict[str, Any]] = list(opening)
    try:
        request: dict[str, Any] = {
            "tools": json.loads(tools.read_bytes()) if tools else None,
            "messages": messages,
        }
        model = json.load(fetch(url, "/v1/models", api_key))["data"][0]["id"]
        _show(f"{model} at {url}. /help lists the commands.\n", dim=True)
    except (OSError, ValueError) as error:
        fail(error)
    while True:
        kept = len(messages)
        try:
            print()
            line = input("you> ")
        except (EOFError, KeyboardInterrupt):
            return
        match line.strip():
            case "/exit" | "/quit":
                return
            case "/clear":
                messages[:] = opening
                continue
            case "/think" | "/no_think" as switch:
                request["reasoning_effort"] = "medium" if switch == "/think" else "none"
                continue
            case command if re.fullmatch(r"(/[a-z_?]*|/(no_)?think \w+)?", command):
                _show(HELP if command else "", dim=True)
                continue
        messages.append({"role": "user", "content": line})
        try:
            while calls := _reply(url, api_key, request):
                for call in calls:
                    result = input(f"result of {_printable(call['function']['name'])}> ")
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        except (OSError, EOFError, KeyboardInterrupt) as error:
            _show(f"\n{error or ''} That turn is forgotten.\n", fg="red")
            del messages[kept:]


def _reply(url: str, api_key: str, request: dict[str, Any]) -> list[dict[str, Any]]:
    """Shows one reply, adds it to the messages and returns its calls."""
    body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}})
    turn: dict[str, Any] = {"role": "assistant", "content": "", "reasoning": "", "tool_calls": []}
    started, first, showing = time.monotonic(), None, None
    with fetch(url, "/v1/chat/completions", api_key, body.encode()) as response:
        for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if "error" in chunk:
                raise OSError(chunk["error"]["message"])
            for choice in chunk["choices"]:
                for kind in filter(choice["delta"].get, ("reasoning", "content", "tool_calls")):
                    _show("\n" * (showing not in (None, kind)))
                    _add(turn, kind, choice["delta"][kind])
                    first, showing = first or time.monotonic(), kind
                if choice["finish_reason"] == "length":
                    turn["tool_calls"] = []
    usage, now = chunk["usage"], time.monotonic()
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    for intervention in chunk["interventions"]:
        _show(f"\n{intervention['kind']}: {intervention['reason']}", fg="yellow")
    _show(
        f"\n{usage['prompt_tokens']} in ({cached} cached), "
        f"{usage['completion_tokens']} out, first after {(first or now) - started:.2f} s, "
        f"{usage['completion_tokens'] / (now - (first or started)):.0f} tokens/s\n",
        dim=True,
    )
    request["messages"].append(turn)
    return list(turn["tool_calls"])


def _add(turn: dict[str, Any], kind: str, delta: Any) -> None:
    if kind != "tool_calls":
        turn[kind] += delta
        _show(delta, dim=kind == "reasoning", italic=kind == "reasoning")
        return
    for call in delta:
        if "id" in call:
            _show("\n" * bool(turn[kind]) + f"→ {call['function']['name']} ", fg="cyan", bold=True)
            turn[kind].append(call)
        else:
            turn[kind][-1]["function"]["arguments"] += call["function"]["arguments"]
            _show(call["function"]["arguments"], fg="cyan")


def _printable(text: str) -> str:
    """A model's text must not drive the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _show(text: str, **style: Any) -> None:
    typer.secho(_printable(text), nl=False, **style)
