"""A conversation, and the text that stands for it until it is encoded.

That text depends on no template. Its hash decides a chat's split and stands in takedown lists, so
its form must never change. Each part has a heading:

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
TYPED_MARK = HEADING_MARK + ":"  # A mark inside a message is spelled so, and is then no heading.
HEADING = re.compile(f"\n{HEADING_MARK}([a-z]+)\n")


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
