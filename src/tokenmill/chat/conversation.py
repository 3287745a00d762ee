"""A conversation, and the text that stands for it until it is encoded.

Steps and selectors see that text, which depends on no template. Each part has a heading:

    ␞user
    What is the capital of Peru?
    ␞assistant
    Lima.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING = "reasoning_content"
NULL_CONTENT = "content_is_null"  # Some templates tell that from an empty content.
HEADING_MARK = "␞"
_TYPED_MARK = HEADING_MARK + ":"  # A mark inside a message is spelled so, and is then no heading.
_HEADING = re.compile(f"\n{HEADING_MARK}([a-z]+)\n")


class BadChat(Exception):
    """A record cannot be used as a chat. The message is the cause, with a remedy."""


class Conversation(NamedTuple):
    """Messages in OpenAI's layout. Each has a role and a string as its content."""

    messages: list[Message]
    tools: list[Any] | None = None

    def as_text(self) -> str:
        parts = [("tools", _as_json(self.tools))] if self.tools else []
        for message in self.messages:
            parts.append((message["role"], message["content"]))
            if len(message) > 2:
                details = {k: v for k, v in message.items() if k not in ("role", "content")}
                if REASONING in details:
                    parts.append(("reasoning", details.pop(REASONING)))
                if details:
                    parts.append(("details", _as_json(details)))
        return "\n".join(
            f"{HEADING_MARK}{name}\n{body.replace(HEADING_MARK, _TYPED_MARK)}"
            for name, body in parts
        )

    @classmethod
    def from_text(cls, text: str) -> "Conversation":
        _, *parts = _HEADING.split("\n" + text)
        messages: list[Message] = []
        tools = None
        for name, escaped in zip(parts[::2], parts[1::2], strict=True):
            body = escaped.replace(_TYPED_MARK, HEADING_MARK)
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

    def with_edited_text(self, edit: Callable[[str], str]) -> "Conversation":
        """Edits what was said: contents, reasoning, and the strings that are passed to tools."""

        def edited_call(call: Message) -> Message:
            arguments = map_strings(call["function"]["arguments"], edit, with_keys=False)
            return call | {"function": call["function"] | {"arguments": arguments}}

        def edited(message: Message) -> Message:
            changes: Message = {k: edit(message[k]) for k in ("content", REASONING) if k in message}
            if "tool_calls" in message:
                changes["tool_calls"] = list(map(edited_call, message["tool_calls"]))
            return message | changes

        return self._replace(messages=list(map(edited, self.messages)))


def without_heading_marks(texts: list[bytes]) -> list[bytes]:
    """Returns chats as a tokenizer should learn from them, since no template writes the mark."""
    return [text.replace(HEADING_MARK.encode(), b"") for text in texts]


def has_same_parts(before: str, after: str) -> bool:
    """Says whether a changed text is still a conversation, with the same headings."""
    try:
        conversation = Conversation.from_text(after).with_edited_text(str)
    except (ValueError, LookupError, TypeError):
        return False
    is_same = _HEADING.findall("\n" + before) == _HEADING.findall("\n" + after)
    return is_same and after.startswith(HEADING_MARK) and bool(conversation.messages)


def map_strings(value: Any, change: Callable[[str], str], with_keys: bool = True) -> Any:
    """Returns a JSON value with each string in it changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change, with_keys) for item in value]
    if isinstance(value, dict):
        return {
            change(key) if with_keys else key: map_strings(item, change, with_keys)
            for key, item in value.items()
        }
    return value


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
