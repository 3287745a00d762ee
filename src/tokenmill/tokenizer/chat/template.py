"""Renders a conversation with a chat template, as `transformers` does."""

import functools
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sized
from contextlib import suppress
from datetime import datetime
from importlib.resources import files
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenmill.errors import InputError
from tokenmill.tokenizer.chat import (
    NULL_CONTENT,
    REASONING,
    BadChat,
    Conversation,
    Message,
    has_details,
)

CHATML = "chatml"
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
TODAY = datetime(2026, 1, 1)  # With the real date, a version would change from day to day.

_WORD = "Probe"
PROBE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "probe_tool",
            "description": f"{_WORD}Description",
            "parameters": {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "A key"}},
                "required": ["key"],
            },
        },
    }
]
PROBE_ARGUMENT = f"{_WORD}Argument"
PROBE_CALL = {
    "id": "probe0001",  # Mistral's templates want nine characters.
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"key": PROBE_ARGUMENT}},
}


def probe(*roles: str) -> list[Message]:
    """Makes up messages with these roles, from which to learn what a template does."""
    return [{"role": role, "content": f"{_WORD}{n}Text"} for n, role in enumerate(roles)]


def probe_with_call(has_content: bool = True) -> Conversation:
    """Makes up a question, a tool call, its result and an answer."""
    messages = probe("user", "assistant", "tool", "assistant")
    messages[1] |= {"content": "", "tool_calls": [PROBE_CALL]}
    if not has_content:
        messages[1][NULL_CONTENT] = True
    messages[2] |= {"name": "probe_tool", "tool_call_id": PROBE_CALL["id"]}
    return Conversation(messages, PROBE_TOOLS)


def chatml() -> str:
    return files(__package__).joinpath("chatml.jinja").read_text("utf-8")


class _GenerationTag(Extension):
    """Accepts `{% generation %}`. Masks are found in the same way with it and without it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render"), [], [], body).set_lineno(line)

    def _render(self, caller: Callable[[], str]) -> str:
        return caller()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    check_size(1000 * indent if isinstance(indent, int) else 0)
    options: dict[str, Any] = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    sandbox = LimitedSandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: TODAY.strftime(form))
    start_limits(len(source))
    try:
        return sandbox.limited_template(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
        cause = str(getattr(error, "message", error)).removesuffix(".")
        raise InputError(f"The chat template is not valid Jinja: {line}{cause}.") from None


class ChatTemplate:
    """A compiled template, which gets contents and arguments in the form that it can write.

    Attributes:
        writes_tools: Whether the list of tools appears in its output.
    """

    def __init__(self, source: str, spellings: Mapping[str, str]) -> None:
        self._template = compile_template(source)
        roles = {f"{role}_token": spelling for role, spelling in spellings.items()}
        self._variables = {**self._template.globals, **roles, "documents": None}
        self._wants_parts = self._wants_json_strings = False
        plain, with_call = Conversation(probe("user", "assistant")), probe_with_call()
        if not self._writes(plain, plain.messages[1]["content"]):  # It may be made for images.
            self._wants_parts = True
            self._wants_parts = self._writes(plain, plain.messages[1]["content"])
        if not self._writes(with_call, PROBE_ARGUMENT):
            self._wants_json_strings = True
            self._wants_json_strings = self._writes(with_call, PROBE_ARGUMENT)
        self._takes_no_content = True
        self._takes_no_content = self._writes(probe_with_call(has_content=False), PROBE_ARGUMENT)
        self.writes_tools = self._writes(plain._replace(tools=PROBE_TOOLS), f"{_WORD}Description")

    def _writes(self, conversation: Conversation, text: str) -> bool:
        with suppress(BadChat):
            return text in self.render(conversation, 0)
        return False

    def render(self, conversation: Conversation, size: int, prompt: bool = False) -> str:
        """Renders a chat of `size` characters. With `prompt`, the next reply's header follows."""
        messages = [
            self._adapted(message) if has_details(message) or self._wants_parts else message
            for message in conversation.messages
        ]
        tools = conversation.function_tools()
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt}
        start_limits(size)
        template = self._template
        try:
            # `Template.render` would copy the globals, and rewrite the traceback of an error.
            context = template.new_context(self._variables | given, shared=True)
            return str(template.environment.concat(template.root_render_func(context)))
        except (TemplateLimitError, MemoryError):
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:300].rstrip(".!")
            raise BadChat(
                f"the chat template refuses it: {cause}. Fix it, or set chat.template."
            ) from None

    def _adapted(self, message: Message) -> Message:
        message = dict(message)
        if REASONING in message:  # Templates know it by either name.
            message["thinking"] = message[REASONING]
        if self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if message.pop(NULL_CONTENT, False) and self._takes_no_content:
            del message["content"]
        if self._wants_json_strings and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_json_string, message["tool_calls"]))
        return message


def _with_json_string(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


_MIN_SECONDS, _SECONDS_PER_CHARACTER = 5.0, 1e-5
_MIN_CHARACTERS, _MAX_GROWTH = 1 << 20, 16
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
    _limits.seconds = _MIN_SECONDS + _SECONDS_PER_CHARACTER * input_size
    _limits.size = _MIN_CHARACTERS + _MAX_GROWTH * input_size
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
