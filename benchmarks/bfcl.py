"""How often calls are valid and right, on the Berkeley Function Calling Leaderboard's questions.

    pip install --no-deps bfcl-eval
    python -m benchmarks.bfcl [--split tune] [--count 30]

Each question goes through `tools`, and then as the same prompt through /v1/completions, where no
grammar applies. Even-numbered questions are for tuning our prompt, odd ones for reporting.
"""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import permutations
from pathlib import Path

from jsonschema import Draft202012Validator

from benchmarks.client import URL, post
from parsers.events import fold
from parsers.formats import FORMATS
from parsers.parser import Parser

CATEGORIES = ("simple_python", "multiple", "parallel")
TYPES = {"dict": "object", "float": "number", "tuple": "array"}
OPTIONS = {"temperature": 0, "max_tokens": 400}


def questions(category, split, count):
    data = Path(find_spec("bfcl_eval").submodule_search_locations[0], "data")
    (file,) = data.glob(f"BFCL_v?_{category}.json")
    asked, answers = (
        map(json.loads, f.read_bytes().splitlines())
        for f in (file, data / "possible_answer" / file.name)
    )
    half = list(zip(asked, answers, strict=True))[split == "report" :: 2]
    return [half[index * len(half) // count] for index in range(count)]


def as_json_schema(value):
    if not isinstance(value, dict):
        return value
    schema = {key: as_json_schema(item) for key, item in value.items()}
    if isinstance(kind := schema.get("type"), str):
        schema["type"] = TYPES.get(kind, kind)
    return {key: item for key, item in schema.items() if (key, item) != ("type", "any")}


def equal(value, wanted):
    """As BFCL compares: strings without case, spaces or some punctuation."""
    if isinstance(value, str) and isinstance(wanted, str):
        return (
            len({re.sub(r"[ ,./\-_*^]", "", s).lower().replace("'", '"') for s in (value, wanted)})
            == 1
        )
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(equal, value, wanted))
    if isinstance(value, dict) and isinstance(wanted, dict):
        return fits(value, wanted)
    return value == wanted


def fits(arguments, options):
    """Each key has a list of right values, in which "" means that it may be left out."""
    return arguments.keys() <= options.keys() and all(
        any(equal(arguments[key], one) for one in right) if key in arguments else "" in right
        for key, right in options.items()
    )


def grade(calls, schemas, truth):
    valid = sum(
        name in schemas and Draft202012Validator(schemas[name]).is_valid(given)
        for name, given in calls
    )
    right = valid == len(calls) == len(truth) and any(
        all(
            name in wanted and fits(given, wanted[name])
            for (name, given), wanted in zip(calls, order, strict=True)
        )
        for order in permutations(truth)
    )
    return {"right": right, "calls": len(calls), "valid": valid}


def ask(args, question, answer):
    tools = [
        {"type": "function", "function": f | {"parameters": as_json_schema(f["parameters"])}}
        for f in question["function"]
    ]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    request = {"messages": question["question"][0], "tools": tools}
    message = post(args.url, "/v1/chat/completions", **request, **OPTIONS)["choices"][0]["message"]
    made = {
        "constrained": [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    }
    if args.split == "report":
        prompt = post(args.url, "/tokenize", **request)["tokens"]
        text = post(args.url, "/v1/completions", prompt=prompt, **OPTIONS)["choices"][0]["text"]
        parser = Parser(FORMATS[args.format])
        turn = fold(parser.feed(text) + parser.finish())
        malformed = [("", "{}")] * len(turn.rejected)  # each counts as a call to no tool
        made["free"] = [(call.name, call.arguments) for call in turn.calls] + malformed
    grades = {
        way: grade([(n, json.loads(a)) for n, a in calls], schemas, answer["ground_truth"])
        for way, calls in made.items()
    }
    if args.verbose and not all(own["right"] for own in grades.values()):
        print(
            question["id"],
            [own["right"] for own in grades.values()],
            repr(message["content"]),
            made["constrained"],
            answer["ground_truth"],
            flush=True,
        )
    return grades


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default=URL)
    parser.add_argument("--format", default="smollm2")
    parser.add_argument("--split", choices=("tune", "report"), default="report")
    parser.add_argument("--count", type=int, default=30, help="questions from each category")
    parser.add_argument("--verbose", action="store_true", help="show the wrong answers")
    args = parser.parse_args()
    with ThreadPoolExecutor(24) as pool:
        jobs = {
            c: [pool.submit(ask, args, *q) for q in questions(c, args.split, args.count)]
            for c in CATEGORIES
        }
    results = {category: [job.result() for job in own] for category, own in jobs.items()}
    results["all"] = [grades for own in results.values() for grades in own]
    for category, own in results.items():
        for way in own[0]:
            right, calls, valid = (
                sum(g[way][key] for g in own) for key in ("right", "calls", "valid")
            )
            print(f"{category:14} {way:12} {right}/{len(own)} right, {valid}/{calls} calls valid")
    if args.split == "report":
        spoiled = sum(g["free"]["right"] and not g["constrained"]["right"] for g in results["all"])
        print(f"right when free but wrong when constrained: {spoiled}")


if __name__ == "__main__":
    main()
