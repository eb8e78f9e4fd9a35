"""Cuts a thinking model's thoughts short, and grades the answers beside the uncut ones.

    reins serve HuggingFaceTB/SmolLM3-3B
    python -m benchmarks.thoughts

The questions are model-written. Decoding is greedy.
"""

import argparse
import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from benchmarks.client import URL, post, user

QUESTIONS = [
    ("What is 17*3?", "51"),
    ("What is 144 divided by 6?", "24"),
    ("What is 15% of 240?", "36"),
    ("How many minutes are in three and a half hours?", "210"),
    ("A box holds 12 eggs. How many eggs are in 7 boxes?", "84"),
    ("I had 50 coins, spent 18 and found 5. How many do I have?", "37"),
    ("What is the next prime after 23?", "29"),
    ("Solve 3x + 4 = 25.", "7"),
    ("A train goes 180 km in 2 hours. What is its speed in km/h?", "90"),
    ("What is the area of a rectangle of 9 by 13?", "117"),
    ("What is 2 to the power of 9?", "512"),
    ("What is the sum of the whole numbers from 1 to 20?", "210"),
    ("What is the greatest common divisor of 48 and 84?", "12"),
    ("A shirt costs 80 after a 20% discount. What did it cost before?", "100"),
    ("What is binary 101101 in decimal?", "45"),
    ("What is 23*47?", "1081"),
    ("What is the capital of Australia?", "Canberra"),
    ("Which element has the symbol K?", "potassium"),
    ("Which day comes three days after Friday?", "Monday"),
    ("Ann is taller than Bo, and Bo is taller than Cy. Who is the shortest?", "Cy"),
    ("Which planet is the fourth from the Sun?", "Mars"),
    ("In Python, what is len('reins' * 3)?", "15"),
    ("Which HTTP status code means Not Found?", "404"),
    ("Who wrote Pride and Prejudice?", "Austen"),
]
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
ANSWER_TOKENS = 200
CUTS = {
    "thinking_budget": [
        {"thinking_budget": budget, "max_tokens": 2 * ANSWER_TOKENS + budget}
        for budget in (8, 16, 32, 48, 64, 96)
    ],
    "max_tokens": [{"max_tokens": limit} for limit in (128, 160, 192, 256)],
    "JSON answer": [
        {"thinking_budget": budget, "max_tokens": 256, "response_format": AS_JSON}
        for budget in (24, 48, 72)
    ],
}
UNCUT = [{"max_tokens": 1500, "steering": "off"}]
INVENTED_TURN = re.compile(r"(?m)(^|[.!?])(user|assistant|system)$|<\|im_start\|>|</?think>")


def ask(url, question, fields):
    messages = [{"role": "system", "content": "Be brief."}, user(question)]
    return post(url, "/v1/chat/completions", messages=messages, temperature=0, **fields)


def grade(reply, expected, fields):
    choice = reply["choices"][0]
    answer = choice["message"]["content"]
    if "response_format" in fields:
        try:
            answer = json.loads(answer)["answer"]
        except ValueError:
            answer = ""
    return {
        "cut": bool(reply["interventions"]),
        "invented a turn": bool(INVENTED_TURN.search(answer)),
        "ended": choice["finish_reason"] == "stop" and bool(answer.strip()),
        "right": bool(re.search(rf"(?i)(?<![\w.]){expected}\b", answer.replace(",", ""))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default=URL)
    parser.add_argument("--no-uncut", action="store_true", help="skip the slowest row")
    parser.add_argument("--verbose", action="store_true", help="show the answers")
    args = parser.parse_args()
    for name, settings in (CUTS if args.no_uncut else CUTS | {"uncut": UNCUT}).items():
        runs = list(zip(QUESTIONS, cycle(settings)))
        with ThreadPoolExecutor(len(runs)) as pool:
            replies = list(pool.map(lambda run: ask(args.url, run[0][0], run[1]), runs))
        grades = []
        for reply, ((_, expected), fields) in zip(replies, runs, strict=True):
            grades.append(grade(reply, expected, fields))
            if args.verbose:
                message = reply["choices"][0]["message"]
                print(
                    grades[-1], repr(message.get("reasoning", "")[-50:]), repr(message["content"])
                )
        totals = ", ".join(f"{sum(g[key] for g in grades)} {key}" for key in grades[0])
        print(f"{name}: of {len(grades)}, {totals}", flush=True)


if __name__ == "__main__":
    main()
