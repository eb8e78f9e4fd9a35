"""Our own words for tools and their results, for templates that have none."""

from typing import Any

from parsers.events import Call
from parsers.shapes import Format
from parsers.writer import write_calls
from server.conversation import as_json

_SPECIMEN = '{"argument1": "value1", "argument2": "value2"}'


def describe_tools(format: Format, tools: list[dict[str, Any]]) -> str:
    specimen = write_calls(format, [Call("func_name1", _SPECIMEN), Call("func_name2", _SPECIMEN)])
    return (
        "You are an expert at using functions. You are given a question and some tools. "
        "Make one or more tool calls to get what the question needs.\n\n"
        f"These are the tools:\n<tools>{as_json(tools)}</tools>\n\n"
        f"Write the calls in exactly this format:\n{specimen}\n"
        "Once you have the results that you need, answer the user in plain words."
    )


def describe_result(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"


def describe_schema(description: str, parameters: Any) -> str:
    return f"{description}\nIts parameters, as a JSON Schema: {as_json(parameters)}".lstrip()


NO_RESULT = "No result was given."
GO_ON = "Go on."  # for a template that needs a user's turn where a history has none
AFTER_RESULTS = "Use this result to answer in plain words."
