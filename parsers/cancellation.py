"""Lets whoever runs long work stop it. Python cannot interrupt a thread, so the work has to ask."""

from collections.abc import Callable
from contextvars import ContextVar

on_checkpoint: ContextVar[Callable[[], None] | None] = ContextVar("on_checkpoint", default=None)


class Cancelled(BaseException):
    """It is no Exception, so that code which forgives a template's faults lets it through."""


def checkpoint() -> None:
    """Call this in each loop whose length a request decides, and between long native calls."""
    if hook := on_checkpoint.get():
        hook()
