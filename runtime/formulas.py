"""The arithmetic of each layer in plain torch, with no cache and no batch."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from runtime.geometry import L2_EPSILON, Activation, Function, Heads, Recurrence, Routing


def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon)


def activate(x: Tensor, activation: Activation, times: Tensor | None = None) -> Tensor:
    x, (function, limit, alpha) = x.float(), activation
    match function:
        case Function.SILU:
            x = functional.silu(x)
        case Function.GELU:
            x = functional.gelu(x, approximate="tanh")
        case Function.SIGMOID:
            x = x.sigmoid()
        case Function.SQUARED_RELU:
            x = x.relu().square()
        case Function.SOFTCAP:
            x = (x / limit).tanh() * limit
        case Function.CLAMPED_SWIGLU:
            assert times is not None
            x = x.clamp(max=limit)
            x, times = x * (alpha * x).sigmoid(), times.float().clamp(-limit, limit) + 1
    return x if times is None else x * times


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [tokens, heads, size], and the others are [tokens, pairs]."""
    pairs, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    first, second, rest = heads.split([pairs, pairs, heads.shape[2] - 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    heads: Heads,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """One sequence, whose last tokens the queries are. Each is [tokens, heads, size]."""
    at = torch.arange(len(keys), device=keys.device)
    distance = at[-len(queries) :, None] - at
    visible = (distance >= 0) & (distance < (heads.window or len(keys)))
    q, k, v = (x.transpose(0, 1) for x in (queries, keys, values))
    if not heads.softcap and sinks is None and bias is None:
        mixed = functional.scaled_dot_product_attention(
            q[None], k[None], v[None], visible, scale=heads.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)
    k, v = (x.repeat_interleave(heads.group, dim=0) for x in (k, v))
    scores = (q @ k.mT).float() * heads.scale + (0 if bias is None else bias)
    if heads.softcap:
        scores = (scores / heads.softcap).tanh() * heads.softcap
    scores = scores.masked_fill(~visible, -math.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.to(total)[:, None, None])
    return ((scores - total).exp().to(v.dtype) @ v).transpose(0, 1)


def recurrence_step(
    row: Tensor, state: Tensor, recurrence: Recurrence, parameters: Tensor
) -> tuple[Tensor, Tensor]:
    """One token's result, [heads, value size], and the state after it. See `Recurrence`."""
    heads, (rates, biases, skips) = recurrence.heads, parameters[:, :, None]
    query, key, value, gates = row.split(recurrence.widths)
    query, key = (
        x.view(recurrence.key_heads, -1).repeat_interleave(heads // recurrence.key_heads, dim=0)
        for x in (query, key)
    )
    value, step = value.view(heads, -1), functional.softplus(gates[:heads, None] + biases)
    state = state * (rates * step).exp()[:, :, None]
    if recurrence.delta_rule:
        query, key = (x / (x.square().sum(1, True) + L2_EPSILON).sqrt() for x in (query, key))
        query = query * recurrence.key_size**-0.5
        update = gates[heads:, None].sigmoid() * (value - (key[:, None] @ state)[:, 0])
    else:
        update = step * value
    state = state + key[:, :, None] * update[:, None]
    return (query[:, None] @ state)[:, 0] + skips * value, state


def choose_experts(logits: Tensor, routing: Routing, parameters: Tensor) -> tuple[Tensor, Tensor]:
    biases, factors = parameters
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    ranks = (scores + biases).unflatten(1, (routing.groups, -1))
    if routing.groups > 1:
        totals = ranks.topk(2).values.sum(dim=2)
        worst = totals.topk(routing.groups - routing.chosen_groups, largest=False).indices
        ranks = ranks.scatter(1, worst[:, :, None].expand(-1, -1, ranks.shape[2]), -math.inf)
    choices = ranks.flatten(1).topk(routing.chosen).indices
    weights = scores.gather(1, choices)
    if routing.normalized:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return choices, weights * factors[choices] * routing.scale
