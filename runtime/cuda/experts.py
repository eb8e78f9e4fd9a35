"""Chooses experts, groups rows by them, and adds up their results, all without the host."""

import triton
import triton.language as tl

# A NaN ranks here, so that even a spoilt row chooses distinct experts.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def choose(
    logits: tl.tensor,
    parameters: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One row. `formulas.choose_experts` is its reference."""
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    is_real = expert < EXPERTS
    x = tl.load(logits + row * EXPERTS + expert, is_real, float("-inf"))
    if SIGMOID:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranks = scores + tl.load(parameters + expert, is_real, 0)
    ranks = tl.where(is_real, tl.where(ranks > LOWEST, ranks, LOWEST), float("-inf"))
    if GROUPS > 1:
        owner = expert // (EXPERTS // GROUPS)
        totals = tl.full([BLOCK], float("-inf"), tl.float32)  # of each expert's group
        for index in range(GROUPS):
            own = tl.where(owner == index, ranks, float("-inf"))
            second = tl.max(tl.where(expert == tl.argmax(own, 0), LOWEST, own))
            totals = tl.where(owner == index, tl.max(own) + second, totals)
        for _ in range(CHOSEN_GROUPS):
            best_group = tl.argmax(totals, 0) // (EXPERTS // GROUPS)
            totals = tl.where(owner == best_group, float("-inf"), totals)
        ranks = tl.where(totals > float("-inf"), float("-inf"), ranks)
    places = tl.full([BLOCK], -1, tl.int32)  # of each chosen expert among the choices
    for place in range(CHOSEN):
        is_best = expert == tl.argmax(ranks, 0)
        places, ranks = tl.where(is_best, place, places), tl.where(is_best, float("-inf"), ranks)
    is_chosen = places >= 0
    if NORMALIZED:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    scores *= SCALE * tl.load(parameters + EXPERTS + expert, is_real, 0)
    tl.store(choices + row * CHOSEN + places, expert, is_chosen)
    tl.store(weights + row * CHOSEN + places, scores, is_chosen)


@triton.jit(do_not_specialize=["count"])
def group(
    choices: tl.tensor,  # [count]: for each row, its expert
    routes: tl.tensor,  # [programs, 2 + count]: an expert, how many rows it takes, and those rows
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program for each expert; or if rows are fewer, for each row that is its expert's first."""
    program, by_row = tl.program_id(0), count < EXPERTS
    expert = tl.load(choices + program, by_row, program).to(tl.int32)
    own, taken, first = routes + program * (count + 2), 0, count
    for start in range(0, count, BLOCK):
        row = start + tl.arange(0, BLOCK)
        chosen = tl.load(choices + row, row < count, -1) == expert
        tl.store(own + 1 + taken + tl.cumsum(chosen.to(tl.int32), 0), row, chosen)
        taken += tl.sum(chosen.to(tl.int32))
        first = tl.minimum(first, tl.min(tl.where(chosen, row, count)))
    tl.store(own, expert)
    tl.store(own + 1, tl.where(by_row & (first != program), 0, taken))


@triton.jit
def weighted_sum(
    source: tl.tensor,
    weights: tl.tensor,
    target: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, inside = tl.zeros([BLOCK], tl.float32), column < WIDTH
    for place in tl.static_range(CHOSEN):
        result = tl.load(source + (row * CHOSEN + place) * WIDTH + column, inside, 0)
        total += result.to(tl.float32) * tl.load(weights + row * CHOSEN + place)
    if ADD:
        total += tl.load(target + row * WIDTH + column, inside, 0)
    tl.store(target + row * WIDTH + column, total, inside)
