"""`reins parse`: the server's parser, on text from standard input."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from parsers.events import fold
from parsers.formats import FORMATS
from parsers.parser import Parser
from parsers.prose import Prose
from parsers.schemas import Schema
from parsers.schemas.normal import normalise
from parsers.shapes import Format
from parsers.transitions import Phase
from server.cli.common import FormatName, fail, keep_torch_out


def parse(
    format: Annotated[
        FormatName | None, typer.Option(metavar="ID", help=f"One of: {', '.join(FormatName)}.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file, from which the format is derived.")
    ] = None,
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
    chosen = FORMATS[format] if format else None
    if chat_template:
        chosen = _derive(chat_template, chosen)
    if not chosen:
        fail("Pass --format or --chat-template.")
    text = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    phase = Phase.THINKING if thinking else None
    parser = Parser(chosen, _read_tools(tools) if tools else None, phase)
    size = chunk or len(text) + 1
    events = [
        event
        for start in range(0, len(text), size)
        for event in parser.feed(text[start : start + size])
    ]
    turn = fold(Prose(chosen, (), may_call=True).tidy(events + parser.finish(), last=True))
    for rejected in turn.rejected:
        print(f"reins: rejected {rejected.text!a:.200}: {rejected.reason!a}", file=sys.stderr)
    # Arguments are JSON already, and reading them again would round their numbers.
    calls = ", ".join(
        f'{{"name": {json.dumps(c.name)}, "arguments": {c.arguments}}}' for c in turn.calls
    )
    texts = json.dumps({"reasoning": turn.reasoning, "content": turn.content}, ensure_ascii=False)
    sys.stdout.buffer.write(f'{texts[:-1]}, "tool_calls": [{calls}]}}\n'.encode())


def _derive(file: Path, chosen: Format | None) -> Format:
    keep_torch_out()
    from parsers.derivation.recognition import describe_doubt, recognise
    from server.prompt.probes import Probes
    from server.prompt.template import Template

    try:
        source = file.read_text("utf-8-sig")
        template = Template(source, {"bos_token": "<s>", "eos_token": "</s>"})
    except Exception as error:  # A template may raise anything.
        fail(f"The chat template {file} fails: {str(error)!a:.300}.")
    format, doubt = recognise(Probes(template).specimens, source, (), chosen)
    if doubt:
        print(f"reins: {describe_doubt(doubt, format)}", file=sys.stderr)
    return format


def _read_tools(file: Path) -> dict[str, Schema]:
    try:
        functions = [tool.get("function", tool) for tool in json.loads(file.read_bytes())]
        return {
            function["name"]: normalise(
                function.get("parameters") or {},
                strict=False,
                forgive=None if function.get("strict") else _warn,
            )
            for function in functions
        }
    except (OSError, ValueError) as error:
        fail(f"Cannot use {file}: {error}.")
    except (AttributeError, KeyError, TypeError):
        fail(f'{file} must be a JSON array of {{"type": "function", "function": {{"name": ...}}}}.')


def _warn(fault: str) -> None:
    print(f"reins: relaxed a schema: {fault!a:.300}", file=sys.stderr)
