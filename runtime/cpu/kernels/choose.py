"""Chooses a row's experts. `formulas.choose_experts` is its reference."""

from typing import NamedTuple

import numpy as np

from runtime.cpu.activations import activate
from runtime.cpu.instructions import Address, Context
from runtime.cpu.machine import (
    FLOAT,
    Pointer,
    kernel,
    pointer,
)
from runtime.cpu.target import LANES
from runtime.cpu.vectors import (
    LOG2_E,
    exp2,
    first_lanes,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from runtime.cpu.views import View, floats, task_for_each_row
from runtime.geometry import Activation, Function, Routing

LOWEST = np.float32(-1e30)  # A NaN ranks here, so that even a spoilt row chooses distinct experts.


class Arguments(NamedTuple):
    logits: View
    target: View  # the experts' numbers, as float32
    weights: View
    parameters: Address
    routing: Routing


count_tasks = task_for_each_row


def scratch_size(experts: int) -> int:
    return 3 * (experts + LANES)


@kernel
def _largest(values: Pointer, count: int) -> float:
    tops = splat(-np.inf)
    for at in range(0, count, LANES):
        tops = maximum(first_lanes(count - at, load(values + at), tops), tops)
    return lane_maximum(tops)


@kernel
def _take_largest(values: Pointer, count: int) -> int:
    """Returns its index, and puts it out of reach."""
    top, index = _largest(values, count), 0
    while index < count - 1 and values[index] != top:
        index += 1
    values[index] = -np.inf
    return index


@kernel
def _score(routing: Routing, logits: Pointer, scores: Pointer) -> None:
    count = routing.experts
    top, totals = splat(_largest(logits, count)), splat(0.0)
    for at in range(0, count, LANES):
        if routing.sigmoid:
            score = activate(Activation(Function.SIGMOID, 0.0, 0.0), load(logits + at), splat(1.0))
        else:
            score = exp2((load(logits + at) - top) * splat(LOG2_E))
        store(scores + at, score)
        totals = totals + first_lanes(count - at, score, splat(0.0))
    for at in range(0, 0 if routing.sigmoid else count, LANES):
        store(scores + at, load(scores + at) / splat(lane_sum(totals)))


@kernel
def _drop_worse_groups(routing: Routing, ranks: Pointer, totals: Pointer) -> None:
    size = routing.experts // routing.groups
    for group in range(routing.groups):
        own = ranks + group * size
        best = _largest(own, size)
        index = _take_largest(own, size)
        totals[group] = best + max(_largest(own, size), LOWEST)
        own[index] = best
    for _ in range(routing.chosen_groups):
        _take_largest(totals, routing.groups)
    for expert in range(routing.experts):
        if totals[expert // size] > -np.inf:
            ranks[expert] = -np.inf


@kernel
def run_task(op: Arguments, context: Context, row: int, scratch: Pointer) -> None:
    routing, count = op.routing, op.routing.experts
    biases = pointer(op.parameters, FLOAT)
    scores, ranks, factors = scratch, scratch + (count + LANES), biases + count
    _score(routing, floats(op.logits, row), scores)
    for at in range(0, count, LANES):
        store(ranks + at, maximum(load(scores + at) + load(biases + at), splat(LOWEST)))
    if routing.groups > 1:
        _drop_worse_groups(routing, ranks, ranks + (count + LANES))
    choices, weights, total = floats(op.target, row), floats(op.weights, row), 1e-20
    for rank in range(routing.chosen):
        expert = _take_largest(ranks, count)
        choices[rank], weights[rank] = expert, scores[expert] * factors[expert]
        total += scores[expert]
    for rank in range(routing.chosen):
        weights[rank] *= routing.scale / total if routing.normalized else routing.scale
