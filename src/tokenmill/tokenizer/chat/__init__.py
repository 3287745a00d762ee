"""A conversation, the text that stands for it until it is encoded, and what steps see of that."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Span = tuple[int, int]


class RenderedText(NamedTuple):
    """Its spans count characters."""

    text: str
    trained: Sequence[Span] | None = None  # With None, all of it is trained on.
    # With None, each spelling of a control token is one. Otherwise only these are.
    controls: Sequence[Span] | None = None
    notices: Sequence[str] = ()


def pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that finds the longest of these, as `tokenizers` does, or nothing."""
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def unused_letters(text: str) -> Iterator[str]:
    """Yields letters that a text lacks. They have no case, and JSON and `repr` leave them alone."""
    used = set(text)
    return (letter for letter in map(chr, range(0x20000, 0x2A6E0)) if letter not in used)


# A conversation, and the text that stands for it until it is encoded. That text depends on no
# template. Its hash decides a chat's split and stands in takedown lists, so its form must never
# change. Each part has a heading:
#
#     ␞user     What is the capital of Peru?     ␞assistant     Lima.

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = "reasoning_content"
NULL_CONTENT = "content_is_null"  # Some templates tell that from an empty content.
HEADING_MARK = "␞"
TYPED_MARK = HEADING_MARK + ":"  # A mark inside a message is spelled so, and is then no heading.
HEADING = re.compile(f"\n{HEADING_MARK}([a-z]+)\n")


class BadChat(Exception):
    """A record cannot be used as a chat. The message is the cause, with a remedy."""


def has_details(message: Mapping[str, Any]) -> bool:
    """Says whether a message has more than its role and content, such as tool calls."""
    return bool(message.keys() - {"role", "content"})


class Conversation(NamedTuple):
    """Messages in OpenAI's layout. Each has a role and a string as its content."""

    messages: list[Message]
    tools: list[Any] | None = None

    def as_text(self) -> str:
        parts = [("tools", _as_json(self.tools))] if self.tools else []
        for message in self.messages:
            parts.append((message["role"], message["content"]))
            if has_details(message):
                details = {k: v for k, v in message.items() if k not in ("role", "content")}
                if REASONING in details:
                    parts.append(("reasoning", details.pop(REASONING)))
                if details:
                    parts.append(("details", _as_json(details)))
        return "\n".join(
            f"{HEADING_MARK}{name}\n{body.replace(HEADING_MARK, TYPED_MARK)}"
            for name, body in parts
        )

    @classmethod
    def from_text(cls, text: str) -> "Conversation":
        _, *parts = HEADING.split("\n" + text)
        messages: list[Message] = []
        tools = None
        for name, escaped in zip(parts[::2], parts[1::2], strict=True):
            body = escaped.replace(TYPED_MARK, HEADING_MARK)
            if name == "tools":
                tools = json.loads(body)
            elif name == "reasoning":
                messages[-1][REASONING] = body
            elif name == "details":
                messages[-1].update(json.loads(body))
            else:
                messages.append({"role": name, "content": body})
        return cls(messages, tools)

    def replies(self) -> list[int]:
        """Returns the numbers of the assistant's messages that say something and have a weight."""
        return [
            number
            for number, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight") != 0
            if message["content"].strip() or "tool_calls" in message or REASONING in message
        ]

    def function_tools(self) -> list[Any] | None:
        """Returns the tools as templates expect them, each as `{type: function, function: ...}`."""
        return self.tools and list(map(_as_function_tool, self.tools))

    def strings(self) -> list[str]:
        """Returns every text in it, with the names and the keys."""
        found: list[str] = []

        def collect(text: str) -> str:
            found.append(text)
            return text

        map_strings(list(self), collect)
        return found


def _as_function_tool(tool: Any) -> Any:
    """LLaMA-Factory, Anthropic and OpenAI's Responses API list a function's bare schema."""
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    if not is_bare or tool.get("type") not in (None, "function"):
        return tool
    schema = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
    schema.pop("type", None)
    return {"type": "function", "function": schema}


def without_heading_marks(texts: list[bytes]) -> list[bytes]:
    """Returns chats as a tokenizer should learn from them, since no template writes the mark."""
    return [text.replace(HEADING_MARK.encode(), b"") for text in texts]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a JSON value with each string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    return value


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


# What steps see of a chat: its text, free of JSON's escapes. A stored chat has JSON
# in its tools, in its tool calls, and in any message that is JSON, as most results are. There a
# newline is spelled `\n`, and a step would take the n for a letter. So each string that has an
# escape is taken out of its JSON, and put back if a step has changed it.

Edit = Callable[[str], str]

_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_BETWEEN_VALUES = re.compile(r"(?:\s|</?tool_\w+>)*+")
_DECODER = json.JSONDecoder(parse_int=str)  # A number may be too long for `int`.
_SURROGATE = re.compile("[\ud800-\udfff]")
_IDENTIFIER = re.compile(r"[A-Za-z_$][\w.$-]*")
_MAX_LEVELS = 4  # A string in JSON may be JSON too.
_STRING_HEADING, _JSON_HEADING = "string", "json"


def _is_json(text: str) -> bool:
    """Accepts several values in a row too, and tags such as <tool_response> around them."""
    at = 0
    while (at := _BETWEEN_VALUES.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if text[at] not in '{["':
            return False
        try:
            at = _DECODER.raw_decode(text, at)[1]
        except (ValueError, RecursionError):
            return False
    return True


def _pieces(text: str, level: int) -> Iterator[tuple[str, str | None]]:
    """Cuts a text at the escaped strings of its JSON, each of which comes with its value."""
    at = 0
    if "\\" in text and level < _MAX_LEVELS and _is_json(text):
        for found in _STRING.finditer(text):
            if "\\" in found[0]:
                yield text[at : found.start()], None
                yield found[0], _SURROGATE.sub("\ufffd", json.loads(found[0]))
                at = found.end()
    yield text[at:], None


def _edited(text: str, edit: Callable[[str, bool], str], level: int = 0) -> str:
    """Edits each piece of a text. `edit` is also told whether that is a string out of JSON."""
    pieces, edited = list(_pieces(text, level)), []
    for spelling, value in pieces:
        if value is None:
            edited.append(edit(spelling, level > 0 and len(pieces) == 1))
        elif (changed := _edited(value, edit, level + 1)) == value:
            edited.append(spelling)
        else:
            edited.append(json.dumps(changed, ensure_ascii=False))
    return "".join(edited)


def edit_what_was_said(chat: Conversation, edit: Edit) -> Conversation:
    """Edits each text in a chat by itself. Ids, and names and keys of one word, are no text."""

    def said(text: str) -> str:
        return _edited(text, lambda piece, _: piece and edit(piece)) if text else edit(text)

    def named(text: str) -> str:
        return text if _IDENTIFIER.fullmatch(text) else said(text)

    def argument(value: Any) -> Any:
        if isinstance(value, dict):
            return {named(key): argument(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(argument, value))
        return said(value) if isinstance(value, str) else value

    def call_of(call: Message) -> Message:
        function = call["function"]
        return call | {"function": function | {"arguments": argument(function["arguments"])}}

    def edited(message: Message) -> Message:
        changes: Message = {k: said(message[k]) for k in ("content", REASONING) if k in message}
        if "name" in message:
            changes["name"] = named(message["name"])
        if "tool_calls" in message:
            changes["tool_calls"] = list(map(call_of, message["tool_calls"]))
        return message | changes

    return Conversation(list(map(edited, chat.messages)), map_strings(chat.tools, named))


def _sections(text: str) -> list[tuple[str, str]]:
    _, *parts = HEADING.split("\n" + text)
    return list(zip(parts[::2], parts[1::2], strict=True))


def _joined(sections: list[tuple[str, str]]) -> str:
    return "\n".join(f"{HEADING_MARK}{name}\n{body}" for name, body in sections)


def with_real_strings(stored: str) -> str:
    """Returns a stored chat in which each string that had escapes has a heading of its own."""
    if "\\" not in stored:
        return stored
    shown = []
    for name, body in _sections(stored):
        pieces = _real_pieces(body)
        shown.append((name, pieces[0][0]))
        for piece, is_string in pieces[1:]:
            # An escape may have spelled the mark.
            piece = re.sub(f"{HEADING_MARK}(?!:)", TYPED_MARK, piece)
            shown.append((_STRING_HEADING if is_string else _JSON_HEADING, piece))
    return _joined(shown)


def _real_pieces(body: str) -> list[tuple[str, bool]]:
    pieces: list[tuple[str, bool]] = []

    def collect(piece: str, is_string: bool) -> str:
        pieces.append((piece, is_string))
        return piece

    _edited(body, collect)
    return pieces


def as_stored(stored: str, changed: str) -> str | None:
    """Undoes `with_real_strings` after a change. Returns None if that has broken the chat."""
    before, after = _sections(with_real_strings(stored)), _sections(changed)
    names = [name for name, _ in before]
    if not changed.startswith(f"{HEADING_MARK}{names[0]}\n") or names != [n for n, _ in after]:
        return None
    pairs = zip(before, after, strict=True)

    def replaced(piece: str, _: bool) -> str:
        (_name, old), (_name, new) = next(pairs)
        return piece if new == old else new

    text = _joined([(name, _edited(body, replaced)) for name, body in _sections(stored)])
    try:
        edit_what_was_said(Conversation.from_text(text), str)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return text


def _real_text(body: str) -> str:
    return " ".join(piece for piece, _ in _real_pieces(body)) if "\\" in body else body


def searchable_text(stored: bytes) -> bytes:
    """Returns a chat without its headings and escapes. Each section keeps its place and length."""
    sections = []
    for name, body in _sections(stored.decode()):
        heading = b" " * len(f"{HEADING_MARK}{name}\n".encode())
        sections.append(heading + _real_text(body).encode().ljust(len(body.encode())))
    return b"\n".join(sections)


def layers_of(stored: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns the words of a chat's replies, of its prompts, and of its system prompt and tools."""
    chat = Conversation.from_text(stored.decode())
    replies, prompts, preamble = list[str](), list[str](), [_plain(chat.tools or [])]
    for message in chat.messages:
        is_reply = message["role"] == "assistant" and message.get("weight") != 0
        is_preamble = message["role"] in ("system", "developer")
        layer = replies if is_reply else preamble if is_preamble else prompts
        layer += [message.get(REASONING, ""), _real_text(message["content"])]
        layer += [_plain(list(call["function"].values())) for call in message.get("tool_calls", ())]
    return _encoded(replies), _encoded(prompts), _encoded(preamble)


def _plain(value: list[Any]) -> str:
    return _real_text(json.dumps(value, ensure_ascii=False)) if value else ""


def _encoded(texts: list[str]) -> bytes:
    return "\n".join(texts).encode(errors="replace")
