"""Other agents' loop rules, from their published descriptions. Each takes a history."""

from itertools import pairwise


def _steps(messages):
    results = {message.call_id: message.content for message in messages if message.role == "tool"}
    return [
        ((call.name, call.arguments), results[call.id])
        for message in messages
        for call in message.calls
    ]


def _ends_alike(items, count):
    return len(items) >= count and len(set(items[-count:])) == 1


def gemini_cli(messages):
    return _ends_alike([call for call, _ in _steps(messages)], 5)


def opencode(messages):
    return _ends_alike([call for call, _ in _steps(messages)], 3)


def openhands(messages):
    steps = _steps(messages)
    return _ends_alike(steps, 4) or (len(steps) >= 6 and steps[-6:-2] == steps[-4:])


def metrale(messages):
    turns = [
        " ".join(f"{c.name} {c.arguments}" for c in m.calls).split() for m in messages if m.calls
    ]
    shingles = [set(zip(w, w[1:], w[2:], w[3:], strict=False)) for w in turns if len(w) >= 8][-4:]
    alike = [len(a & b) / len(a | b) for a, b in pairwise(shingles)]
    return any(
        len(alike) >= n - 1 and min(alike[1 - n :]) >= bar for n, bar in ((3, 0.65), (4, 0.5))
    )


RIVALS = {
    "gemini-cli": gemini_cli,
    "opencode": opencode,
    "OpenHands": openhands,
    "Metrale": metrale,
}
