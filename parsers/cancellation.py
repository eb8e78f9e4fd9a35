"""Lets another thread stop long work. Python cannot interrupt a thread, so the work has to ask."""

from contextvars import ContextVar
from threading import Event

cancelled: ContextVar[Event] = ContextVar("cancelled", default=Event())  # noqa: B039


class Cancelled(BaseException):
    """It is no Exception, so that code which forgives a template's faults lets it through."""


def checkpoint() -> None:
    """Call this in each loop whose length a request decides."""
    if cancelled.get().is_set():
        raise Cancelled
