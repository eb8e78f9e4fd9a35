"""A chat template, rendered as transformers renders it."""

import json
from datetime import date
from itertools import cycle
from typing import Any

from jinja2 import UndefinedError
from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from parsers.cancellation import checkpoint
from server.conversation import SLICE

Turn = dict[str, Any]  # a message as templates take it

_LENIENT = "{% macro raise_exception(message) %}{% endmacro %}"
_LIST_METHODS = ("append", "extend", "pop")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class Template:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        """`variables` are the tokenizer's named tokens. Raises if no conversation renders."""
        self.source = source
        self._variables = variables
        self._no_tools: list[Turn] | None = None
        self._takes_functions = False
        hello = [{"role": "user", "content": "Hello."}]
        try:
            self.render(hello)
        except TypeError:  # Templates made only for tools loop over them even if there is none.
            self._no_tools = []
        except UndefinedError:  # Older ones take the tools as `functions`, and need the date.
            self._takes_functions = True
        self.render(hello)

    def render(
        self,
        turns: list[Turn],
        tools: list[Turn] | None = None,
        variables: dict[str, Any] | None = None,
        *,
        prompted: bool = True,
        continued: bool = False,
        lenient: bool = False,
    ) -> str:
        """With `lenient`, the template's own objections to a history are passed over."""
        source = _LENIENT + self.source if lenient else self.source
        _adapt_sandbox(source)
        variables = self._variables | (variables or {})
        if self._takes_functions:
            functions = json.dumps([tool["function"] for tool in tools or ()], ensure_ascii=False)
            variables = {"functions": functions, "datetime": date.today().isoformat()} | variables
        texts, _ = render_jinja_template(
            [turns],
            tools=tools or self._no_tools,
            chat_template=source,
            add_generation_prompt=prompted and not continued,
            continue_final_message=continued,
            **variables,
        )
        checkpoint()
        return texts[0]

    def attempt(self, *given: Any, **named: Any) -> str:
        """As `render`, but empty if the template fails."""
        try:
            return self.render(*given, **named)
        except Exception:  # A template may raise anything, and here that only means "no".
            return ""


def _adapt_sandbox(source: str) -> None:
    compiled = _compile_jinja_template(source)  # transformers caches it by source.
    environment, sandbox = compiled.environment, type(compiled.environment)
    if environment.intercepted_binops:  # It has been adapted already.
        return

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        """Kimi's templates keep a queue in a list, which transformers' sandbox forbids. Only these
        methods of plain lists are allowed, and the rest of the sandbox stands.
        """
        is_queue = type(owner) is list and name in _LIST_METHODS
        return is_queue or sandbox.is_safe_attribute(environment, owner, name, value)

    sometimes = cycle([True] + [False] * 99)

    # Some templates take quadratic time, and all their loops look something up. So these two are
    # where a render can be stopped.
    def get_item(owner: Any, key: Any) -> Any:
        if next(sometimes):
            checkpoint()
        return sandbox.getitem(environment, owner, key)

    def get_attribute(owner: Any, name: str) -> Any:
        """The sandbox's checks are half of a render's time, and cannot object to plain data."""
        if next(sometimes):
            checkpoint()
        if type(owner) is dict and name in owner and name not in _DICT_ATTRIBUTES:
            return owner[name]
        is_own = type(owner) in (Namespace, LoopContext) and not name.startswith("_")
        if is_own and type(value := getattr(owner, name, None)) in (str, int, bool, list):
            return value
        return sandbox.getattr(environment, owner, name)

    environment.is_safe_attribute = is_safe_attribute
    environment.getattr, environment.getitem = get_attribute, get_item
    # Jinja decides while it compiles which operators the sandbox sees.
    environment.call_binop, environment.intercepted_binops = _add, frozenset("+")
    compiled.root_render_func = environment.from_string(source).root_render_func


def _add(_context: Any, _operator: str, left: Any, right: Any) -> Any:
    """Python keeps the GIL through a whole chain of additions, and each copies a huge message."""
    total = left + right
    if type(total) is str and len(total) > SLICE:
        checkpoint()
    return total
