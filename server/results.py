"""Compares tool results. Times and request ids are noise; every other difference is progress."""

import json
import re
from typing import Any

_TRACING = r"(?:request|req|trace|span|correlation|chunk|invocation|ray|activity|call)"
REQUEST_KEY = re.compile(rf"(?i)(?:[a-z]+[-_])*{_TRACING}[-_ ]?id|traceparent|cf-ray|nonce")
_TIME_WORDS = {
    *("time", "timestamp", "ts", "date", "datetime", "now", "at", "epoch", "uptime", "pid"),
    *("duration", "elapsed", "took", "latency", "runtime", "ms", "millis", "rtt", "timing"),
}
_PROGRESS_WORDS = {"cursor", "offset", "next", "page", "token", "since", "watermark", "position"}
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_SEPARATOR = r"""["']?[:= #]{1,3}["']?"""
_CLOCK = "[0-9]{2}:[0-9:.]+"
_NOISES = (
    rf"""(?P<kept>(?i:cursor|offset|token|since|watermark)\w{{0,12}}{_SEPARATOR}[^\s,"']+)""",
    rf"(?i:{_TRACING}[-_ ]?id|traceparent|cf-ray|\bpid){_SEPARATOR}[\w.:=/+-]+",
    r"\b(?:req|trace)[-_][\w-]{4,}",
    r"(?<!\d)20\d\d[-/_]?[01]\d[-/_]?[0-3]\d[T _-][0-2]\d[-:_.]?[0-5]\d[-\d:._,]*",
    rf"\b(?:[A-Z][a-z]{{2}},? )?(?:[0-9]{{1,2}} {_MONTH} [0-9]{{4}}|{_MONTH} +[0-9]+) {_CLOCK}",
    r"\b[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:[.,][0-9]+)?",
    r"\b1[5-9][0-9]{8}(?:[0-9]{3}|\.[0-9]+)?\b",  # Unix time
    r"\b(?:[0-9]{1,4}m ?)?[0-9]{1,12}(?:\.[0-9]{1,12})? ?(?:[nuµm]?s|m?secs?|(?:milli)?seconds?)\b",
    rf"(?i:\b(?:elapsed|duration|took|latency)\w{{0,12}}){_SEPARATOR}[0-9.]+",
    r"\bat 0x[0-9a-f]{6,}",
)
_NOISE = re.compile("|".join(_NOISES))
_WAITING = re.compile(
    r"(?i)\b(pending|queued|running|in[ _-]?progress|processing|waiting|starting|provisioning|"
    r"building|deploying|initiali[sz]ing|creating|not (yet )?(ready|finished|done|complete)|"
    r"rate[ _-]?limit\w*|too many requests|throttl\w+|(temporarily|service) unavailable|overloaded|"
    r"429|503|try again (later|in)|retry[ _-]after)\b"
)
_NOT_A_STATUS = re.compile(
    r"(?i)\b(no|not|0|while|when|error) "
    r"(pending|queued|running|processing|creating|building|starting)\b"
)
_STATUS_WORDS = {"status", "state", "phase", "code", "error", "message", "detail", "reason", "type"}
SHORT = 400  # characters; in a longer text, a word like "pending" is probably just a word


def same_result(a: str, b: str) -> bool:
    try:
        return a == b or _same(_structured(a), _structured(b), "")
    except RecursionError:
        return False


def is_waiting(result: str) -> bool:
    value = _structured(result)
    if isinstance(value, str):
        return _says_wait(value if len(value) <= SHORT else value.partition("\n")[0][:SHORT])
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            for key, item in value.items():
                if item is False and key in ("done", "ready", "finished", "complete", "completed"):
                    return True
                if (
                    isinstance(item, str | int)
                    and _words(key) & _STATUS_WORDS
                    and _says_wait(str(item))
                ):
                    return True
            pending += value.values()
    return False


def _says_wait(text: str) -> bool:
    return bool(_WAITING.search(_NOT_A_STATUS.sub("", text[:SHORT])))


def _structured(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip()[:1] in ("{", "[") else text
    except (ValueError, RecursionError):
        return text


def _words(key: str) -> set[str]:
    return {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", key)}


def _same(a: Any, b: Any, key: str) -> bool:
    if a == b:
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(item, b[k], k) for k, item in a.items())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, key) for x, y in zip(a, b, strict=True))
    words = _words(key)
    if words & _PROGRESS_WORDS or a is None or b is None:
        return False
    if REQUEST_KEY.fullmatch(key) or words & _TIME_WORDS:
        return True
    if not isinstance(a, str) or not isinstance(b, str):
        return False
    lines, others = a.split("\n"), b.split("\n")
    pairs = zip(lines, others, strict=False)
    return len(lines) == len(others) and all(x == y or _quiet(x) == _quiet(y) for x, y in pairs)


def _quiet(line: str) -> str:
    return _NOISE.sub(lambda found: found["kept"] or "~", line)
