"""`reins parse`: the server's parser, on text from standard input."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from parsers import schemas
from parsers.events import fold
from parsers.formats import FORMATS
from parsers.parser import Parser
from parsers.prose import Prose
from parsers.transitions import Phase
from server.cli.common import FormatName, fail


def parse(
    format: Annotated[
        FormatName, typer.Option(metavar="ID", help=f"One of: {', '.join(FormatName)}.")
    ],
    tools: Annotated[
        Path | None, typer.Option(help="An OpenAI `tools` array. Without it, any name is a tool.")
    ] = None,
    thinking: Annotated[
        bool, typer.Option("--thinking", help="The prompt has opened a thought.")
    ] = False,
    chunk: Annotated[
        int | None, typer.Option(min=1, help="Feed this many characters at a time.")
    ] = None,
) -> None:
    """Read a model's raw output, and print its reasoning, content and calls as JSON."""
    text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    parser = Parser(
        FORMATS[format], _read_tools(tools) if tools else None, Phase.THINKING if thinking else None
    )
    size = chunk or len(text) + 1
    events = [
        event
        for start in range(0, len(text), size)
        for event in parser.feed(text[start : start + size])
    ]
    turn = fold(Prose(FORMATS[format], (), may_call=True).tidy(events + parser.finish(), last=True))
    for rejected in turn.rejected:
        print(f"reins: rejected {rejected.text!a:.200}: {rejected.reason!a}", file=sys.stderr)
    # Arguments are JSON already, and reading them again would round their numbers.
    calls = ", ".join(
        f'{{"name": {json.dumps(c.name)}, "arguments": {c.arguments}}}' for c in turn.calls
    )
    texts = json.dumps({"reasoning": turn.reasoning, "content": turn.content}, ensure_ascii=False)
    sys.stdout.buffer.write(f'{texts[:-1]}, "tool_calls": [{calls}]}}\n'.encode())


def _read_tools(file: Path) -> dict[str, schemas.Schema]:
    try:
        functions = [tool.get("function", tool) for tool in json.loads(file.read_bytes())]
        tools = {function["name"]: function.get("parameters") or {} for function in functions}
        for schema in tools.values():
            schemas.check(schema)
    except (OSError, ValueError) as error:
        fail(f"Cannot use {file}: {error}.")
    except (AttributeError, KeyError, TypeError):
        fail(f'{file} must be a JSON array of {{"type": "function", "function": {{"name": ...}}}}.')
    return tools
