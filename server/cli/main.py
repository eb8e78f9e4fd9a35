"""Each command imports what it needs when it runs, so that `reins parse` starts at once."""

from typing import Annotated

import typer

from server.cli.chat import chat
from server.cli.check import check
from server.cli.parse import parse
from server.cli.serve import serve
from server.cli.top import top
from server.cli.vllm_flags import HintingCommand

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"reins {version('reins-server')}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """An OpenAI-compatible inference server for agents."""


app.command(cls=HintingCommand)(serve)
for command in (check, parse, chat, top):
    app.command()(command)
