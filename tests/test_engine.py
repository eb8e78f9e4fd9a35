"""The engine in this process, on random checkpoints, against transformers."""

import random
from itertools import chain
from pathlib import Path

import pytest
import torch

from logits import choice, processors
from logits.guide import Grammars
from parsers.events import fold
from parsers.formats import FORMATS
from parsers.grammar.frames import Demands
from parsers.grammar.reply import reply_grammar
from parsers.schemas import Answer
from parsers.transitions import Phase
from parsers.vocabulary import Vocabulary
from runtime.model import Model
from runtime.options import ModelOptions
from scheduler.engine import Engine
from scheduler.messages import Failure, Finish, Request, Sampling
from scheduler.suffixes import as_text, longest_match
from scheduler.tiers.store import HostStore
from tests import families
from tests.checkpoints import byte_tokenizer

VOCABULARY = Vocabulary(byte_tokenizer().to_str(), families.VOCAB, [256], FORMATS["smollm2"])


def make(folder, name="llama", pages=200, device="cpu", **engine):
    reference = families.save_random(families.make_config(name), folder)
    model = Model(ModelOptions(folder, device, kv_cache_memory=64 << 20))
    model.pages = pages * (1 + model.sliding.pages)
    return reference, model, Engine(model, VOCABULARY, **engine)


def request(number, prompt, tokens=30, sampling=None, **fields):
    settings = {"temperature": 0, "ignore_eos": True} | (sampling or {})
    return Request(number, prompt, Sampling(tokens, **settings), logprobs=1, **fields)


class Result:
    def __init__(self, generation):
        self.tokens, self.events, self.logprobs, self.end = generation.tokens, [], [], None


def run(engine, *requests):
    for each in requests:
        engine.add(each, each.grammar and Grammars(VOCABULARY).guide(each.grammar))
    results = {each.id: Result(engine.jobs[each.id].reply.generation) for each in requests}
    while engine.jobs:
        for update in chain.from_iterable(engine.step()):
            result = results[update.id]
            result.events += update.events
            result.logprobs += [entry.logprob for entry in update.logprobs]
            result.end = update.end
    assert engine.cache.pages.available == engine.cache.pages.size
    assert engine.cache.slots.available == engine.cache.slots.size
    return list(results.values())


def assert_matches(reference, prompt, result):
    logits = families.expected_logits(reference, prompt + result.tokens)[len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), result.tokens]
    torch.testing.assert_close(torch.tensor(result.logprobs), expected, atol=1e-3, rtol=0)


def engine_with(model, *stores):
    engine = Engine(model, VOCABULARY, stores=list(stores))
    # These models are so small that computing could beat loading.
    engine._costs.observe, engine._costs.per_row = lambda *_: None, 1e-3
    return engine


def assert_sessions_come_back_from_host_memory(reference, model):
    model.pages = model.sliding.pages_to_run(450)
    engine = engine_with(model, HostStore(1 << 30))
    histories = [families.random_tokens(200, seed) for seed in range(5)]
    for turn in range(3):
        asked = [request(n, own, 6, history_length=len(own) - 1) for n, own in enumerate(histories)]
        for own, result in zip(histories, run(engine, *asked), strict=True):
            assert_matches(reference, own, result)
            assert not turn or result.end.cached_tokens > len(own) - 70 - 32
        histories = [own + families.random_tokens(70, turn) for own in histories]
    assert engine.stats.loaded_tokens > 1000


@pytest.mark.parametrize("name", families.FAMILIES)
def test_second_turns_and_preempted_sequences_match_transformers(name, tmp_path):
    reference, _, engine = make(tmp_path, name, pages=6)
    prompt = families.random_tokens(45, 0)
    (first,) = run(engine, request(0, prompt, 10, history_length=40))
    # The client sends the reply back; then another sends it back without its last prompt tokens.
    repeated, edited = prompt + first.tokens + [9, 8, 7], [*prompt[:42], 9, 8, 7]
    (second,), (third,) = run(engine, request(1, repeated, 5)), run(engine, request(2, edited, 5))
    assert second.end.cached_tokens == 54
    assert third.end.cached_tokens == (40 if name in families.STOCK_RECURRENT else 42)
    crowd = [families.random_tokens(60, seed) for seed in (1, 2, 3)]
    squeezed = run(engine, *(request(3 + i, own, 12) for i, own in enumerate(crowd)))
    assert engine.stats.preemptions
    for own, result in zip(
        [prompt, repeated, edited, *crowd], [first, second, third, *squeezed], strict=True
    ):
        assert_matches(reference, own, result)


def varied_requests():
    schema = {
        "type": "object",
        "properties": {"long_key_name": {"enum": ["first choice", 5]}},
        "required": ["long_key_name"],
        "additionalProperties": False,
    }
    grammar = reply_grammar(
        VOCABULARY.format, VOCABULARY.markers, (), Phase.CONTENT, Demands(answer=Answer(schema))
    )
    samplings = [
        {},
        {"temperature": 0.2},
        {"temperature": 0.3, "top_k": 3, "repetition_penalty": 1.1},
        {"frequency_penalty": 0.01},
    ]
    requests = [
        request(i, families.random_tokens(20, i), 120, own | {"seed": i})
        for i, own in enumerate(samplings)
    ]
    constrained = {"phase": Phase.CONTENT, "grammar": grammar.source, "structured": True}
    requests.append(request(4, [5, 6], 200, {"temperature": 1.0, "seed": 1}, **constrained))
    return [*requests, request(5, families.random_tokens(20, 0), 120, stops=("e", "a", "1"))]


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text", "nemotron_h"])
@pytest.mark.parametrize("overlapped", [False, True])
def test_drafting_and_overlapping_change_no_token(name, overlapped, tmp_path):
    _, model, plain = make(tmp_path, name, drafting=False)
    expected = run(plain, *varied_requests())
    model.asynchronous = overlapped
    engine = Engine(model, VOCABULARY)
    engine._costs.observe = lambda *_: None
    engine._costs.floor, engine._costs.per_row = 1.0, 1e-3
    for _ in range(2):  # the second time, its earlier replies are there to draft from
        for ours, theirs in zip(run(engine, *varied_requests()), expected, strict=True):
            assert (ours.tokens, ours.logprobs) == (theirs.tokens, theirs.logprobs)
            assert fold(ours.events) == fold(theirs.events)
    assert 0 < engine.stats.drafts_accepted < engine.stats.drafted


def test_drafts_come_from_a_prediction_and_never_from_another_tenant(tmp_path):
    *_, engine = make(tmp_path)
    engine._costs.observe = lambda *_: None
    engine._costs.floor, engine._costs.per_row = 1.0, 1e-3

    def accepted(number, **fields):
        before = engine.stats.drafts_accepted
        (result,) = run(engine, request(number, [7, 8, 9], 60, {"temperature": 2.0}, **fields))
        return engine.stats.drafts_accepted - before, result

    _, first = accepted(0, tenant="a")
    stranger, result = accepted(1, tenant="b")
    assert stranger < 5
    assert result.end.cached_tokens == 0
    assert accepted(2, tenant="a")[0] > 40
    assert accepted(3, tenant="c", prediction=first.tokens)[0] > 40


def test_drafts_stop_where_rows_are_dear_but_forced_tokens_do_not(tmp_path):
    *_, engine = make(tmp_path)
    engine._costs.observe = lambda *_: None
    engine._costs.floor, engine._costs.per_row = 1e-3, 1.0
    run(engine, request(0, [7, 8, 9] * 10, 40))
    assert engine.stats.drafted == 0
    run(engine, varied_requests()[4])
    assert engine.stats.drafts_accepted >= len("long_key_name")


def test_the_longest_match_is_found():
    rng = random.Random(0)
    for _ in range(300):
        source, tail = (as_text(rng.choices(range(3), k=count)) for count in (60, 8))
        best = max((n for n in range(1, 9) if tail[-n:] in source[:-1]), default=0)
        match = longest_match(tail, [source])
        assert match.length == best
        assert source[: match.at].endswith(tail[-best:])


def test_a_crowd_larger_than_the_state_slots_takes_turns_at_them(tmp_path):
    reference = families.save_random(families.make_config("qwen3_5_text"), tmp_path)
    model = families.load(tmp_path, kv_cache_memory=2 << 20)
    ops = model._ops
    assert ops.cache.nbytes + ops.rings.nbytes + ops.states.nbytes <= 2 << 20
    assert model.slots < 20
    shared = families.random_tokens(40, 0)
    prompts = [shared + families.random_tokens(1 + n % 30, n) for n in range(200)]
    results = run(Engine(model, VOCABULARY), *(request(n, own, 6) for n, own in enumerate(prompts)))
    for prompt, result in list(zip(prompts, results, strict=True))[::7]:
        assert_matches(reference, prompt, result)
    assert sum(result.end.cached_tokens >= 40 for result in results) >= 190


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_failed_pass_fails_its_requests_and_leaves_the_cache_sound(name, tmp_path, monkeypatch):
    reference, model, engine = make(tmp_path, name)
    prompt, forward = families.random_tokens(50, 0), model.forward

    def out_of_memory(spans):
        forward([span._replace(tokens=[3] * len(span.tokens)) for span in spans])
        raise torch.OutOfMemoryError

    run(engine, request(0, prompt[:40], 1))
    monkeypatch.setattr(model, "forward", out_of_memory)
    assert isinstance(run(engine, request(1, prompt))[0].end, Failure)
    monkeypatch.undo()
    (result,) = run(engine, request(2, prompt))
    assert result.end.cached_tokens == 40
    assert_matches(reference, prompt, result)


def test_a_processor_that_raises_fails_one_request(tmp_path, monkeypatch):
    def fussy(_logits, generations):
        assert all(generation.prompt != [4] for generation in generations)

    monkeypatch.setattr(choice, "CHAIN", (fussy,))
    results = run(make(tmp_path)[2], request(0, [3]), request(1, [4]), request(2, [5]))
    assert [type(result.end) for result in results] == [Finish, Failure, Finish]


@pytest.mark.parametrize("overlapped", [False, True])
def test_the_documented_processor_acts_in_the_middle_of_a_draft(overlapped, tmp_path, monkeypatch):
    page, names = Path(__file__).parents[1] / "docs/steering.md", dict(vars(processors))
    exec(page.read_text().rpartition("```python")[2].partition("```")[0], names)
    monkeypatch.setattr(choice, "CHAIN", (*choice.CHAIN, names["shorter_thoughts"]))
    tokenizer = byte_tokenizer(["<think>", "</think>"])
    _, model, _ = make(tmp_path)
    model.asynchronous, forward = overlapped, model.forward
    # Token 40 leads by 0.101, and the processor gives the closer 0.002 more with each token.
    model.forward = lambda spans: forward(spans).zero_().index_fill_(1, torch.tensor(40), 0.101)
    engine = Engine(model, Vocabulary(tokenizer.to_str(), families.VOCAB, [256], FORMATS["hermes"]))
    engine._costs.observe = lambda *_: None
    engine._costs.floor, engine._costs.per_row = 1.0, 1e-3
    (result,) = run(engine, request(0, [40] * 9, 60, phase=Phase.THINKING))
    assert result.tokens == [40] * 51 + [tokenizer.token_to_id("</think>")] + [40] * 8
    assert engine.stats.drafts_accepted > 40


@pytest.mark.parametrize("name", ["llama", "lfm2", "lfm2_moe"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_slow_grammars_take_turns_and_write_what_they_would_have(
    name, temperature, tmp_path, monkeypatch
):
    def requests():
        sampling = {"temperature": temperature, "ignore_eos": False}
        shaped = {"grammar": "start: /[a-f]{12}/", "structured": True}
        guided = [request(n, [5, 6, n], 12, sampling | {"seed": n}, **shaped) for n in range(4)]
        return [*guided, request(4, [7, 8], 12)]

    expected = run(make(tmp_path, name, drafting=False)[2], *requests())
    engine, progress = make(tmp_path, name, drafting=False)[2], []
    step = engine.step
    engine.step = lambda: (
        progress.append({n: len(job.reply.generation.tokens) for n, job in engine.jobs.items()})
        or step()
    )
    monkeypatch.setattr("logits.rationing.SLOW_SECONDS", -1)
    monkeypatch.setattr("logits.rationing.STEP_SECONDS", 1e-12)
    assert [r.tokens for r in run(engine, *requests())] == [r.tokens for r in expected]
    assert progress[10][4] == 10
    assert 5 <= sum(progress[10][n] for n in range(4)) <= 10


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text", "gpt_oss", "mistral", "gemma2"])
def test_far_past_the_window_cached_and_preempted_sequences_match_transformers(name, tmp_path):
    reference, model, _ = make(tmp_path, name)
    model.pages = model.sliding.pages_to_run(900)
    assert model.pages < (1 + model.sliding.pages) * 900 // 32, "windows must have to be freed"
    engine, prompt = Engine(model, VOCABULARY), families.random_tokens(700, 0)
    (first,) = run(engine, request(0, prompt, 70, history_length=695))
    edited = [*prompt[:697], 9, 8, 7]
    repeated = [*prompt, *first.tokens, 9]
    second, third = (run(engine, request(n, own, 5))[0] for n, own in ((1, repeated), (2, edited)))
    assert (second.end.cached_tokens, third.end.cached_tokens) == (769, 697)
    crowd = [families.random_tokens(150, seed) for seed in range(1, 7)]
    squeezed = run(engine, *(request(3 + i, own, 250) for i, own in enumerate(crowd)))
    assert engine.stats.preemptions
    results = [first, second, third, *squeezed]
    for own, result in zip([prompt, repeated, edited, *crowd], results, strict=True):
        assert_matches(reference, own, result)
