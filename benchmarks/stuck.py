"""Gives a model tools that return nothing useful, and counts the runs that end in an answer.

    python -m benchmarks.stuck [--bias 12 --bias 20]

Each run starts from three fruitless rounds, which is where the detector flags a history.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor

from benchmarks.client import URL, post, user

TURNS = 3
TASKS = [
    (tool, key, ask.format(subject), subject, result)
    for tool, key, ask, result, subjects in (
        ("search_orders", "customer", "Find the latest order of {}.", "[]", "Ana Bo Chen Dara Eli"),
        ("get_weather", "city", "What is the weather in {}?", "", "Oslo Lima Pune Cork Kobe"),
        ("stock_price", "ticker", "Get the price of {}.", "null", "ACME ZINC OAK FERN BOLT"),
        (
            "read_file",
            "path",
            "Read {} for me.",
            "Error. Call the tool again.",
            "a.txt b.md c.py d.csv e.log",
        ),
    )
    for subject in subjects.split()
]


def run(url, task, steering):
    name, key, question, subject, result = task
    parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}}]
    call = {"id": "first", "function": {"name": name, "arguments": json.dumps({key: subject})}}
    fruitless = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "first", "content": result},
    ]
    messages = [user(question), *fruitless * 3]
    for _ in range(TURNS):
        reply = post(
            url,
            "/v1/chat/completions",
            messages=messages,
            tools=tools,
            temperature=0,
            max_tokens=48,
            **steering,
        )
        message = reply["choices"][0]["message"]
        if not message.get("tool_calls"):
            return message["content"]
        messages += [
            message,
            *(
                {"role": "tool", "tool_call_id": c["id"], "content": result}
                for c in message["tool_calls"]
            ),
        ]
    return None


def is_answer(text):
    """A call written out as text, to get round the bias, is not one."""
    return bool(text) and "{" not in text and "tool_" not in text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default=URL)
    parser.add_argument("--bias", type=float, action="append")
    parser.add_argument("--verbose", action="store_true", help="show the answers")
    args = parser.parse_args()
    for steering in [{"steering": "off"}, *({"loop_bias": bias} for bias in args.bias or [12])]:
        with ThreadPoolExecutor(len(TASKS)) as pool:
            texts = list(pool.map(run, [args.url] * len(TASKS), TASKS, [steering] * len(TASKS)))
        print(
            steering,
            f"{sum(map(is_answer, texts))} of {len(texts)} answered,",
            f"{texts.count(None)} still calling",
            flush=True,
        )
        if args.verbose:
            print(*map(repr, texts), sep="\n")


if __name__ == "__main__":
    main()
