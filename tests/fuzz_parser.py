"""Coverage-guided fuzzing: no text makes the parser raise, or depend on how it is cut.

pip install atheris
python -m tests.fuzz_parser -max_total_time=600 -timeout=10
"""

import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["parsers"]):
    from parsers.formats import FORMATS
    from tests.reading import CASES, read

NAMES = list(FORMATS)
TOOLS = {
    tool["function"]["name"]: tool["function"]["parameters"]
    for case in CASES
    for tool in case["tools"]
}


def one_input(data):
    """The first byte chooses the format, and the second how the text is read."""
    if len(data) < 2:
        return
    name, flags, text = NAMES[data[0] % len(NAMES)], data[1], data[2:].decode(errors="replace")
    tools, options = (
        (TOOLS, None, {}, TOOLS)[flags & 3],
        {"thinking": bool(flags & 4), "cut": bool(flags & 8)},
    )
    whole = read(name, text, tools, **options)
    assert whole == read(name, text, tools, 1 + (flags >> 4), **options)
    assert all(
        isinstance(json.loads(call.arguments.encode(), parse_int=str), dict) for call in whole.calls
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for case in CASES:
            head = bytes([NAMES.index(case["format"]), 4 * case["thinking"]])
            Path(corpus, case["id"]).write_bytes(head + case["text"].encode())
        atheris.Setup([*sys.argv, corpus], one_input)
        atheris.Fuzz()
