"""What parsing, grammars and steering cost.

python -m benchmarks.overheads [MODEL]
"""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.client import downloaded
from benchmarks.race import NOUNS, PROSE, VERBS
from logits.guide import Grammars
from parsers.events import Call
from parsers.formats import FORMATS
from parsers.grammar.frames import Demands
from parsers.grammar.reply import reply_grammar
from parsers.parser import Parser
from parsers.schemas import Tool
from parsers.transitions import Phase
from parsers.vocabulary import Vocabulary
from parsers.writer import write_calls
from runtime.model import Model
from scheduler.engine import Engine
from scheduler.messages import Mode, ModelOptions, Reins, Request, Sampling


def timed(job):
    started = time.perf_counter()
    result = job()
    return time.perf_counter() - started, result


def parse_cost(format, body):
    """Microseconds a token of four characters."""
    text = write_calls(format, [Call("write", json.dumps({"body": body}))])
    tokens = [text[at : at + 4] for at in range(0, len(text), 4)]
    tools = {"write": {"properties": {"body": {"type": "string"}}}}

    def parse():
        return sum(map(len, map(Parser(format, tools).feed, tokens)))

    return min(timed(parse)[0] for _ in range(1 + 5000 // len(body))) / len(tokens) * 1e6


def parsing(size):
    body = (PROSE * 4)[:size].replace(". ", '."\n')
    costs = {name: parse_cost(format, body) for name, format in FORMATS.items()}
    worst, median = max(costs, key=costs.get), statistics.median(costs.values())
    print(f"parsing {size:,} characters: {median:.1f} µs a token, {costs[worst]:.1f} in {worst}")


def hundred_tools():
    names = [f"{verb}_{noun}" for verb in VERBS for noun in NOUNS][:100]
    for number, name in enumerate(names):
        properties = {
            f"{name}_id": {"type": "string", "description": PROSE[number : number + 80]},
            "limit": {"type": "integer", "minimum": 1, "maximum": 10 + number % 5},
            "order": {"enum": ["newest", "oldest", name]},
            "tags": {"type": "array", "items": {"type": "string"}},
            "dry_run": {"type": "boolean"},
        }
        yield Tool(name, {"type": "object", "properties": properties, "required": [f"{name}_id"]})


def step_times(model, words, variants, streams, tokens=40):
    """Each variant's extra time outside the model, as a share of a plain step."""
    engine, forward, inside = Engine(model, words, drafting=False), model.forward, []

    def measured(spans):
        seconds, logits = timed(lambda: forward(spans))
        inside.append(seconds)
        return logits

    model.forward, times = measured, {name: [] for name in variants}
    for name, make in list(variants.items()) * 2:
        for number in range(streams):
            engine.add(
                *make(
                    Request(
                        number,
                        [5, 6 + number],
                        Sampling(tokens, 0.7, seed=number, ignore_eos=True),
                        Phase.CONTENT,
                    )
                )
            )
        while len(engine.jobs) == streams:
            seconds = timed(lambda: list(engine.step()))[0]
            times[name].append((seconds, seconds - inside[-1]))
        for number in range(streams):
            engine.abort(number)
    model.forward = forward
    step = statistics.median(seconds for seconds, _ in times["plain"])
    outside = {name: statistics.mean(own for _, own in pairs) for name, pairs in times.items()}
    extras = (
        f"{name} {(outside[name] - outside['plain']) / step:+.1%}" for name in list(variants)[1:]
    )
    print(
        f"{streams} streams: a step is {step * 1e3:.1f} ms,",
        f"{outside['plain'] / step:.1%} of it outside the model;",
        ", ".join(extras),
    )


def main():
    parsing(1000)
    parsing(1_000_000)
    command = [Path(sys.executable).with_name("reins"), "parse", "--format", "hermes"]
    runs = (
        timed(lambda: subprocess.run(command, input=b"", capture_output=True)) for _ in range(5)
    )
    print(f"reins parse: {min(seconds for seconds, _ in runs):.2f} s")

    folder = downloaded((sys.argv[1:] or ["HuggingFaceTB/SmolLM2-360M-Instruct"])[0])
    model, tokenizer = (
        Model(ModelOptions(folder)),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    words = Vocabulary(tokenizer.to_str(), model.vocab_size, [2], FORMATS["hermes"])
    grammars, tools = Grammars(words), list(hundred_tools())

    def source(required):
        return reply_grammar(
            replace(words.format, thinking=None),
            words.markers,
            (),
            Phase.CONTENT,
            Demands(tools, required),
        ).source

    seconds, _ = timed(lambda: grammars.guide(source(False)))
    print(f"a first grammar of 100 tools: {seconds * 1e3:.0f} ms")
    sources, schemas = (
        {flag: source(flag) for flag in (False, True)},
        {tool.name: tool.parameters for tool in tools},
    )
    reins = Reins(Mode.ENFORCE, thinking_budget=999, loop="A loop.")
    variants = {
        "plain": lambda request: [request],
        "100 tools, free text": lambda request: [
            replace(request, tools=schemas),
            grammars.guide(sources[False]),
        ],
        "100 tools, in a call": lambda request: [
            replace(request, tools=schemas, must_call=True),
            grammars.guide(sources[True]),
        ],
        "steering a thought": lambda request: [replace(request, phase=Phase.THINKING, reins=reins)],
        "steering a loop": lambda request: [replace(request, reins=reins)],
    }
    for streams in (1, 16):
        step_times(model, words, variants, streams, tokens=30)


if __name__ == "__main__":
    main()
