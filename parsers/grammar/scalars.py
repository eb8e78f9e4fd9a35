"""Grammars for strings and numbers, in each notation."""

import json
import math
import re
from collections.abc import Callable
from functools import lru_cache
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import Any

import regex
from llguidance import LLMatcher, regex_to_lark

from parsers.grammar.escapes import HEX, SURROGATE_PAIR, is_wide, with_escapes
from parsers.grammar.lark import ANYTHING, Lark, Text, either, quote, without
from parsers.markers import SEAL
from parsers.schemas.flatten import Plain
from parsers.schemas.normal import Relax
from parsers.shapes import JSON, Literals

CHECK_WORK = 20  # for asking llguidance about one scalar
LARGEST_BOUND = 2**63 - 1024  # the last double that fits an int64
CLASS_WORK = 100  # for finding the characters in one class of a pattern

_UNICODE = rf"\\u([0-9a-cA-CeEfF]{HEX}|[dD][0-7]){HEX}{{2}}|{SURROGATE_PAIR}"  # no lone surrogate
_JSON_CHARACTER = rf'([^"\\\x00-\x1f]|\\["\\\/bfnrt]|{_UNICODE})'
_PYTHON_ESCAPE = rf"(\\([^xuU]|x{HEX}{{2}}|U00(0{HEX}|10){HEX}{{4}})|{_UNICODE})"
_INTEGER = "-?(0|[1-9][0-9]*)"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9](-?[A-Za-z0-9]){0,31}"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,6}}"
_URI_CHARACTER = f"([A-Za-z0-9._~!$&'()*+,;=-]|%{HEX}{{2}})"
_URI_PATH = rf"({_URI_CHARACTER}|[:@\/?])*"
_AUTHORITY = rf"\/\/(({_URI_CHARACTER}|:)*@)?{_URI_CHARACTER}*(:[0-9]*)?"
# llguidance has formats only for JSON, and some of those allow too much, such as 2021-02-29.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": f"{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_HOST}",
    "uri": (
        rf"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}([\/?]{_URI_PATH})?"
        rf"|\/?({_URI_CHARACTER}|[:@]){_URI_PATH})(#{_URI_PATH})?"
    ),
}
_REGEX_PIECE = re.compile(
    rf"\\[pPux]\{{[^}}]*\}}|\\u{HEX}{{4}}|\\x{HEX}{{2}}|\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL
)


@lru_cache(maxsize=1024)
def fault(expression: str) -> str:
    """Why llguidance refuses an expression, or "" if it does not."""
    return LLMatcher.validate_grammar(f"start: {expression}")


def native(plain: Plain) -> str:
    """llguidance's own grammar for a scalar. No option comes from the request."""
    options = {"whitespace_flexible": False, "json_allow_general_unicode_escapes": True}
    if pattern := _FORMATS.get(plain.get("format", "")):
        plain = {k: v for k, v in plain.items() if k != "format"}
        plain["allOf"] = [{"pattern": f"^({pattern})$"}]
    return f"%json {json.dumps(plain | {'x-guidance': options})}"


def enforceable(plain: Plain, relax: Relax) -> Plain | None:
    """Without the keywords that llguidance refuses. None if no value can fit."""
    if not fault(native(plain)):
        return plain
    kept = {"type": plain["type"]}
    for keyword, value in plain.items():
        refusal = fault(native(kept | {keyword: value}))
        if "Unsatisfiable" in refusal:
            return None
        if refusal and (nearest := _nearest_bound(plain["type"], keyword, value)):
            kept[keyword] = nearest
        elif refusal:
            relax(keyword)
        else:
            kept[keyword] = value
    return kept


def _nearest_bound(kind: str, keyword: str, value: Any) -> int | None:
    """A type's whole range is often written out, and int64's is just past what llguidance reads."""
    if kind != "integer" or not keyword.lower().endswith(("minimum", "maximum")):
        return None
    bound = -LARGEST_BOUND if keyword.lower().endswith("minimum") else LARGEST_BOUND
    return bound if value * bound >= bound * bound else None


def number(lark: Lark, plain: Plain) -> str:
    whole = plain["type"] == "integer"
    if len(plain) == 1:
        return lark.lexeme(
            f"/{_INTEGER}/" if whole else rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
        )
    bounded = lark.rule(native(plain))
    if whole or "multipleOf" in plain:
        return bounded
    # llguidance writes no exponents within bounds, which would turn 1e-5 into 1.
    low = max(plain.get("minimum", -math.inf), plain.get("exclusiveMinimum", -math.inf))
    high = min(plain.get("maximum", math.inf), plain.get("exclusiveMaximum", math.inf))
    forms = [bounded]
    for sign, prefix in ((1, ""), (-1, "-")):
        decades = ((k, sorted((sign * 10.0**k, sign * 10.0 ** (k + 1)))) for k in range(-40, 41))
        powers = [k for k, (a, b) in decades if low < a and b < high]
        if powers:
            exponents = "|".join(f"-0?{-k}" if k < 0 else rf"\+?0?{k}" for k in powers)
            forms.append(lark.lexeme(rf"/{prefix}[1-9](\.[0-9]+)?[eE]({exponents})/"))
    return lark.rule(*forms)


def string(lark: Lark, plain: Plain, notation: Literals, relax: Relax) -> str:
    if notation.fence:
        return _fenced(lark, raw_text(plain, relax), notation.fence)
    if "pattern" not in plain and "format" not in plain:
        return lark.lexeme(quoted_string(notation, _length(plain)))
    forms = [lark.rule(native(plain))]
    if "format" not in plain and (escaped := _escaped_pattern(lark, plain["pattern"])):
        forms.append(lark.lexeme(f"{escaped} & {quoted_string(JSON, _length(plain))}"))
    if notation.python and (text := raw_text(plain, relax=lambda _: None, exact=True)):
        forms.append(lark.lexeme('"\'"', rf"({text} & /[^'\\]*/)", '"\'"'))
    return lark.rule(*forms)


def _escaped_pattern(lark: Lark, pattern: str) -> str:
    """A JSON string that fits the pattern, with any escapes. Empty if that adds nothing."""
    wide = set(filter(is_wide, _REGEX_PIECE.findall(pattern)))
    if not wide and pattern.startswith("^") and pattern.endswith("$"):
        return ""
    lark.budget.spend(CLASS_WORK * len(wide))
    try:
        search = _search(pattern, with_escapes, f"{_JSON_CHARACTER}*")
    except regex.error:
        return ""
    expression = f'/"(?:{search})"/'
    return "" if fault(expression) else expression


def quoted_string(notation: Literals, length: str = "*") -> Text:
    if not notation.python:
        return Text(f'/"{_JSON_CHARACTER}{length}"/')
    return either(rf"/{q}([^{q}\\]|{_PYTHON_ESCAPE}){length}{q}/" for q in "\"'")


def quoted(text: str, notation: Literals) -> Text:
    """The usual ways to write one string."""
    forms = [encode_basestring(text), encode_basestring_ascii(text)]
    return either(map(quote, dict.fromkeys(forms + [repr(text)] * notation.python)))


def _fenced(lark: Lark, text: str, fence: str) -> str:
    parts = lark.literal(fence)
    if text == ANYTHING:
        return f"{lark.join(*parts)} {lark.join(ANYTHING, *parts, lazy=True)}"
    if not SEAL.search(fence):
        text = f"({text} & {without(fence)})"
    return f"{lark.join(*parts)} {lark.join(Text(text), *parts)}"


def raw_text(plain: Plain, relax: Relax, exact: bool = False) -> str:
    """A string's own characters. With `exact`, "" rather than leave a keyword out."""
    if "enum" in plain:
        return either(map(quote, plain["enum"]))
    limits = [] if _length(plain) == "*" else [f"/(?s:.){_length(plain)}/"]
    regexes = {
        "pattern": _search(plain.get("pattern", "")),
        "format": _FORMATS.get(plain.get("format", "")),
    }
    for keyword in regexes.keys() & plain.keys():
        if regexes[keyword] and not fault(f"/{regexes[keyword]}/"):
            limits.append(f"/{regexes[keyword]}/")
        elif exact:
            return ""
        else:
            relax(keyword)
    return f"({' & '.join(sorted(limits))})" if limits else ANYTHING


def _length(plain: Plain) -> str:
    least, most = int(plain.get("minLength", 0)), plain.get("maxLength")
    return "*" if not least and most is None else f"{{{least},{'' if most is None else int(most)}}}"


def _search(pattern: str, rewrite: Callable[[str], str] = str, anything: str = "(?s:.*)") -> str:
    """A schema's pattern may match anywhere, unless anchored; a lexeme matches the whole."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append(rewrite(piece))
    wholes = []
    for parts in options:
        parts = parts[1:] if parts[:1] == ["^"] else [anything, *parts]
        wholes.append("".join(parts[:-1] if parts[-1:] == ["$"] else [*parts, anything]))
    return regex_to_lark("|".join(wholes), "dw")
