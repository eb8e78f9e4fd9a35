"""How large a schema may be. docs/operations.md states the same figures."""

from parsers.cancellation import checkpoint
from parsers.schemas import SchemaLimitError

WORK = 100_000  # parts, in all of a request's schemas
# A mask's cost grows with the square of this.
WIDTH = 2_500  # properties of an object, or alternatives for one value
ALTERNATIVES = 256  # for one value, if they are not constants
DEFINITIONS = 2_000  # places that one schema's references lead to
CONSTANT_LENGTH = 16_384  # characters of a property's name, or of a string in `enum` or `const`
PATTERN_LENGTH = 8_192
PATTERN_COST = 600  # of one schema's patterns, as `validation.pattern_cost` counts it
# The validator recurses on the native stack, 250 bytes for each link at each level of a value.
CHAIN = 256  # links of `$ref`, `allOf`, `anyOf` and `oneOf` that describe one value
VALUE_DEPTH = 64


class WorkBudget:
    """A small schema can expand to a vast grammar. A unit of work is a few microseconds."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, work: int = 1) -> None:
        checkpoint()
        self._spent += work
        if self._spent > WORK:
            raise SchemaLimitError(f"the request's schemas expand to more than {WORK} parts")


def check(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise SchemaLimitError(f"it has more than {limit} {what}")
