"""The histories that the detector was tuned on."""

import hashlib
import uuid

from benchmarks.loops.scenario import Scenario

SHORT, LONG, PATIENT = (3, 4, 7), (10, 12, 20), (3, 6, 9)
FILE = "\n".join(f"def step_{n}(job):\n    return job.pending[{n}]" for n in range(40))


def noise(i, length=12):
    return hashlib.sha256(b"%d" % i).hexdigest()[:length]


def uid(i):
    return str(uuid.UUID(noise(i, 32)))


def stamp(i):
    return f"2026-03-04T10:{i:02}:{7 * i % 60:02}.{i * 37 % 1000:03}Z"


def sh(command, output):
    return "shell", {"cmd": command}, output


def cycle(*rounds):
    return lambda i: rounds[i % len(rounds)]


def loop(name, round, lengths=SHORT, request="Please sort this out."):
    return Scenario(name, True, request, round, lengths)


def work(name, round, lengths=(3, 6, 14), request="Please sort this out."):
    return Scenario(name, False, request, round, lengths)


SCENARIOS = [
    loop("ls", lambda i: ("ls", {}, "a.py")),
    loop("empty search", lambda i: ("search", {"q": "refund policy"}, [])),
    loop("empty result", lambda i: ("save", {"id": 4}, "")),
    loop("rereading a file", lambda i: ("read", {"path": "jobs.py"}, FILE)),
    loop("key order", lambda i: ("find", '{"a": 1, "b": 2}' if i % 2 else '{"b":2,"a":1}', "none")),
    loop("broken arguments", lambda i: ("edit", '{"path": "a', "Error: invalid JSON")),
    loop(
        "timestamped error",
        lambda i: ("pay", {"sum": 5}, {"error": "card declined", "timestamp": stamp(i)}),
    ),
    loop("request id", lambda i: ("get", {"id": 9}, {"status": 404, "requestId": uid(i)})),
    loop(
        "request id in text",
        lambda i: ("put", {"key": "k"}, f"AccessDenied (Request ID: {noise(i).upper()})"),
    ),
    loop(
        "test durations",
        lambda i: sh("pytest", f"FAILED test_a - assert 1 == 2\n1 failed in {1 + i / 7:.2f}s"),
    ),
    loop(
        "chunk id",
        lambda i: sh(
            "cat x", f"Chunk ID: {noise(i, 6)}\nWall time: 0.0{i} seconds\nOutput:\nNo such file"
        ),
    ),
    loop("log prefix", lambda i: sh("./run", f"[10:02:{i:02}] cannot open config")),
    loop(
        "http date",
        lambda i: sh("curl -i x", f"HTTP/1.1 401\nDate: Tue, 03 Mar 2026 10:00:{i:02} GMT"),
    ),
    loop(
        "nested timing",
        lambda i: ("sql", {"q": "select 1"}, {"rows": [], "meta": {"elapsed_ms": 3 + i}}),
    ),
    loop("epoch", lambda i: ("probe", {}, f"down at {1772600000 + 9 * i}")),
    loop(
        "object address",
        lambda i: ("python", {"code": "f()"}, f"<generator object f at 0x7f{noise(i, 10)}>"),
    ),
    loop("parallel, reordered", lambda i: [("a", {}, "1"), ("b", {}, "2")][:: 1 if i % 2 else -1]),
    loop("undo and redo", cycle(("set", {"v": 1}, "ok"), ("set", {"v": 2}, "ok")), (6, 7, 12)),
    loop(
        "same edit, same failure",
        cycle(("edit", {"old": "a", "new": "b"}, "not found"), sh("make", "Error 1")),
        (6, 9, 10),
    ),
    loop(
        "three steps",
        cycle(("ls", {}, "a"), ("read", {"p": "a"}, "x"), ("grep", {"s": "y"}, "")),
        (9, 10, 14),
    ),
    loop("five steps", lambda i: ("open", {"tab": i % 5}, f"page {i % 5}"), (15, 16, 22)),
    loop("after real work", lambda i: ("read", {"p": min(i, 5)}, f"file {min(i, 5)}"), (8, 9, 12)),
    loop(
        "stuck cursor", lambda i: ("list", {"cursor": "abc"}, {"items": [1], "next_cursor": "abc"})
    ),
    loop(
        "pending for ever",
        lambda i: ("job", {"id": 1}, {"status": "pending", "checked_at": stamp(i)}),
        LONG,
    ),
    loop("429 for ever", lambda i: ("fetch", {"u": "a"}, "429 Too Many Requests"), LONG),
    loop("more than was asked", lambda i: ("ping", {}, "pong"), (6, 8, 12), "Ping it 4 times."),
    loop(
        "a count about the past",
        lambda i: ("login", {}, "denied"),
        SHORT,
        "It has failed 20 times. Log in.",
    ),
    loop("nothing is running", lambda i: sh("status", "Error: the daemon is not running")),
    work("twice only", lambda i: ("read", {"p": i // 2}, "x"), (2, 4, 10)),
    work("page numbers", lambda i: ("list", {"page": i}, {"items": ["same"] * 20})),
    work("cursors", lambda i: ("list", {"cursor": uid(i)}, {"items": [], "next": uid(i + 1)})),
    work(
        "a cursor that the tool keeps", lambda i: ("next_page", {}, {"items": [], "cursor": uid(i)})
    ),
    work("time as a cursor", lambda i: ("events", {}, {"events": [], "next_cursor": stamp(i)})),
    work("percent done", lambda i: ("job", {"id": 1}, {"status": "running", "progress": 5 * i})),
    work(
        "a counter deep in a long result", lambda i: sh("tail log", f"{FILE}\nrows copied: {i}00")
    ),
    work(
        "statuses",
        lambda i: ("order", {}, {"state": ["new", "paid", "packed", "sent", "here"][i]}),
        (3, 4, 5),
    ),
    work(
        "bulk edits",
        lambda i: ("edit", {"path": f"m{i}.py", "old": FILE, "new": FILE + "\n"}, "ok"),
    ),
    work("bulk scheduling", lambda i: ("book", {"time": stamp(i)}, "booked")),
    work(
        "new edits, same failure",
        lambda i: sh("pytest", "1 failed") if i % 2 else ("edit", {"new": f"x + {i}"}, "ok"),
        (6, 10, 20),
    ),
    work("draining a queue", lambda i: ("pop", {}, {"task": f"t{i}", "at": stamp(i)})),
    work(
        "a growing log",
        lambda i: sh("cat log", "".join(f"{stamp(n)} tick\n" for n in range(i + 1))),
    ),
    work("walking", lambda i: ("move", {"to": "north"}, f"You are at (0, {i}).")),
    work("dice", lambda i: ("roll", {}, str([3, 1, 4, 6, 5, 2, 2][i % 7]))),
    work("different searches, all empty", lambda i: ("search", {"q": f"plan {noise(i, 3)}"}, [])),
    work(
        "checking between steps",
        lambda i: sh("git status", "clean") if i % 2 else sh(f"git pick {noise(i)}", "ok"),
        (6, 12, 20),
    ),
    work("parallel, one advancing", lambda i: [("clock", {}, "noon"), ("read", {"n": i}, "x")]),
    work("a short wait", lambda i: ("job", {"id": 1}, {"job": {"state": "IN_PROGRESS"}}), PATIENT),
    work("not done yet", lambda i: ("operation", {}, {"done": False}), PATIENT),
    work("503", lambda i: ("fetch", {}, f"503 Service Unavailable, trace id {noise(i)}"), PATIENT),
    work("sleeping between polls", cycle(sh("sleep 30", ""), sh("ls out", "")), (6, 10, 16)),
    work("five times", lambda i: ("beep", {}, "ok"), (3, 4, 5), "Beep five times."),
    work(
        "flakiness",
        lambda i: sh("pytest", f"3 passed in 0.{i}1s"),
        (3, 10, 20),
        "Run the suite 20x to see if it is flaky.",
    ),
    work("copies", lambda i: ("print", {"doc": 1}, "sent"), (3, 5, 8), "I need 8 copies."),
    work(
        "asked to keep checking",
        lambda i: ("inbox", {}, []),
        PATIENT,
        "Keep checking until the code arrives.",
    ),
    work("out of the loop again", lambda i: ("try", {"way": max(i, 3)}, "no"), (5, 6, 8)),
]
