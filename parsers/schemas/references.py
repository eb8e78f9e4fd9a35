"""Checks the chains that references make in a schema in normal form."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from parsers.schemas import Schema, SchemaError, limits


def check_chains(definitions: dict[str, Schema]) -> None:
    """A chain is a run of references and combinators that all describe the same value."""
    links = {name: list(_links(schema, 1)) for name, schema in definitions.items()}
    graph = {name: [target for target, _ in own] for name, own in links.items()}
    try:
        order = list(TopologicalSorter(graph).static_order())
    except CycleError:
        raise SchemaError("it refers to itself without end") from None
    lengths: dict[str, int] = {}
    for name in order:
        lengths[name] = max((lengths[target] + steps for target, steps in links[name]), default=0)
        limits.check(lengths[name], limits.CHAIN, "links in a chain of `$ref`, `allOf` and `anyOf`")


def _links(schema: Schema, steps: int) -> Iterator[tuple[str, int]]:
    """The definitions that a schema takes in, each with the number of links that lead to it."""
    if isinstance(schema, bool):
        return
    if "$ref" in schema:
        yield schema["$ref"].removeprefix("#/$defs/"), steps
    for keyword in ("allOf", "anyOf", "oneOf"):
        for part in schema.get(keyword, ()):
            yield from _links(part, steps + 1)
