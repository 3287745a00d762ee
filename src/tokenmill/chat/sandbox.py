"""Jinja's sandbox, with limits on time and size, since a template comes from a stranger's model."""

import re
import threading
import time
from collections.abc import Callable, Iterable, Sized
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import InputError

_LEAST_SECONDS, _SECONDS_PER_CHARACTER = 5.0, 1e-5
_LEAST_CHARACTERS, _MOST_GROWTH = 1 << 20, 16
# These can make a text of any size in one call, or give another result each time.
_REFUSED_METHODS = {"center", "expandtabs", "ljust", "rjust", "zfill", "translate", "to_bytes"}
_REFUSED_FILTERS = ("batch", "center", "random", "slice", "wordwrap")
_WIDE_FORMAT = re.compile(r"%[^a-z%]*(\*|\d{5})|\{[^}]*:[^}]*(\{|\d{5})")
_DICT_ATTRIBUTES = frozenset(dir(dict))

_limits = threading.local()


class TemplateLimitError(InputError):
    """It stops the build, and is no bad record, since a version must not depend on timing."""


def start_limits(input_size: int) -> None:
    """Gives this thread the time and the room that a chat of so many characters may take."""
    _limits.seconds = _LEAST_SECONDS + _SECONDS_PER_CHARACTER * input_size
    _limits.size = _LEAST_CHARACTERS + _MOST_GROWTH * input_size
    _limits.deadline, _limits.cpu_start = time.monotonic() + _limits.seconds, time.thread_time()


def _check_time() -> None:
    is_late = time.monotonic() > _limits.deadline  # This clock is far quicker to read.
    if is_late and time.thread_time() - _limits.cpu_start > _limits.seconds:
        raise TemplateLimitError(
            f"The chat template ran for over {_limits.seconds:.0f} seconds on one chat, the limit. "
            "Set chat.template to another."
        )


def check_size(size: int) -> None:
    if size > _limits.size:
        raise TemplateLimitError(
            f"The chat template makes over {_limits.size:,} characters of one chat, the limit. "
            "Set chat.template to another."
        )


def _checked(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        check_size(len(value))
    return value


@jinja2.pass_context  # This keeps Jinja from running it once and for all while it compiles.
def _tick(context: Context, value: None) -> None:
    _check_time()


def _concat(parts: Iterable[str]) -> str:
    held = list(parts)
    check_size(sum(map(len, held)))
    return "".join(held)


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a call that repeats one of its arguments, before it makes too large a text."""
    text, largest = str(subject), max((len(str(value)) for value in arguments), default=0)
    if name == "replace":
        check_size(text.count(str(arguments[0])) * largest if arguments else 0)
    elif name == "join":  # The subject is the items, and the argument stands between them.
        check_size(len(subject) * largest if isinstance(subject, Sized) else 0)
    elif name == "indent":
        check_size((text.count("\n") + 1) * max([largest, *filter(_is_int, arguments)]))
    elif _WIDE_FORMAT.search(text):
        check_size(_limits.size + 1)


def _is_int(value: object) -> bool:
    return isinstance(value, int)


def _guarded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    passed = int(hasattr(function, "jinja_pass_arg"))

    def guarded(*arguments: Any, **options: Any) -> Any:
        subject = list(arguments[passed]) if name == "join" else arguments[passed]
        _check_growth(name, subject, [*arguments[passed + 1 :], *options.values()])
        return function(*arguments[:passed], subject, *arguments[passed + 1 :], **options)

    guarded.__dict__.update(function.__dict__)
    return guarded


class LimitedSandbox(ImmutableSandboxedEnvironment):
    """Call `start_limits` before compiling or rendering."""

    intercepted_binops = frozenset(["*", "**", "%"])
    concat = staticmethod(_concat)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]
        for name in _REFUSED_FILTERS:
            del self.filters[name]
        for name in ("format", "indent", "join", "replace"):
            self.filters[name] = _guarded_filter(name, self.filters[name])
        self.filters.update(tokenmill_checked=_checked, tokenmill_tick=_tick)

    def limited_template(self, source: str) -> jinja2.Template:
        """Compiles a template with a check in each loop and at each assignment."""
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            tick = nodes.Filter(nodes.Const(None), "tokenmill_tick", [], [], None, None)
            loop.body.insert(0, nodes.ExprStmt(tick).set_lineno(loop.lineno))
        for assignment in list(tree.find_all(nodes.Assign)):
            checked = nodes.Filter(assignment.node, "tokenmill_checked", [], [], None, None)
            assignment.node = checked.set_lineno(assignment.lineno)
        return self.from_string(tree.set_environment(self))  # type: ignore[arg-type]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds a message's key only after a failed search for an attribute, which is slow.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _REFUSED_METHODS and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if wrapped := super().wrap_str_format(value):
            _check_growth("format", value.__self__, [])
        return wrapped

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        _check_time()
        if isinstance(owner := getattr(function, "__self__", None), str | bytes) and arguments:
            if function.__name__ == "replace":
                _check_growth("replace", owner, list(arguments))
            elif function.__name__ == "join":
                arguments = (list(arguments[0]),)
                _check_growth("join", arguments[0], [owner])
        for value in (*arguments, *options.values()):
            _checked(value)
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if _is_int(left) and _is_int(right):
            if operator != "%":  # Large numbers are slow, so a bit counts as many characters.
                exponent = right if operator == "**" else 1
                check_size(64 * (left.bit_length() * exponent + right.bit_length()))
        elif operator == "%":
            _check_growth("format", left, [])
        elif operator == "*" and (_is_int(left) or _is_int(right)):
            count, repeated = (left, right) if _is_int(left) else (right, left)
            check_size(count * len(str(repeated)) if isinstance(repeated, Sized) else 0)
        return super().call_binop(context, operator, left, right)
