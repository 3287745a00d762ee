"""Renders a conversation with a chat template, as `transformers` does."""

import functools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from importlib.resources import files
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from tokenmill.chat.conversation import NULL_CONTENT, REASONING, BadChat, Conversation, Message
from tokenmill.chat.sandbox import LimitedSandbox, TemplateLimitError, check_size, start_limits
from tokenmill.errors import InputError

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
            self._adapted(message) if len(message) > 2 or self._wants_parts else message
            for message in conversation.messages
        ]
        given = {"messages": messages, "tools": conversation.tools, "add_generation_prompt": prompt}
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
                f"the chat template refuses it: {cause}. Mend it, or set chat.template."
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
