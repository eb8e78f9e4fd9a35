"""Each command imports what it needs when it runs, so that `reins parse` starts at once."""

import typer

from server.cli.chat import chat
from server.cli.parse import parse
from server.cli.serve import serve
from server.cli.top import top

app = typer.Typer(
    help="An OpenAI-compatible inference server for agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, parse, chat, top):
    app.command()(command)
