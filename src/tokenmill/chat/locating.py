"""Finds where a template has put each message, whatever it does to the turns around it.

The chat is rendered again with marks at both ends of each part. If the output without the marks
is the real output, their places are certain.
"""

import re
from typing import Literal, NamedTuple

from tokenmill.chat.conversation import REASONING, BadChat, Conversation, Message
from tokenmill.chat.template import ChatTemplate
from tokenmill.documents.rendered import unused_letters

PartKind = Literal["content", "reasoning", "call"]

START_OF_THINKING, END_OF_THINKING = THINKING_TAGS = ("<think>", "</think>")
# Templates trim a text and look for tags at its ends, so the marks go inside of those.
_LEADING_TAGS = re.compile(r"\s*(?:</?\w{1,40}>\s*)*")
_TRAILING_TAGS_REVERSED = re.compile(r"\s*(?:>\w{1,40}/?<\s*)*")


class MessagePart(NamedTuple):
    """A message's content, its reasoning, or the name in one of its tool calls."""

    message: int
    kind: PartKind
    lead: str  # The part has this before `start`, unless the template has removed it.
    trail: str
    start: int = -1
    stop: int = -1


class UncertainMask(BadChat):
    def __init__(self, why: str) -> None:
        super().__init__(
            f"its mask cannot be found for certain, since {why}. Set chat.template to another, or "
            "chat.train_on to all."
        )


def locate(
    template: ChatTemplate, conversation: Conversation, text: str, size: int
) -> tuple[list[MessagePart], list[MessagePart]]:
    """Returns the parts that lie in the rendered `text`, in its order, and those left out."""
    marker = _Marker(next(unused_letters(text + conversation.as_text())), text)
    marked = [marker.message(*numbered) for numbered in enumerate(conversation.messages)]
    output = template.render(conversation._replace(messages=marked), size + 64 * len(marker.parts))
    first, *rest = re.split(rf"{marker.letter}(\d+){marker.letter}", output)
    if "".join([first, *rest[1::2]]) != text:
        raise UncertainMask("the template rewrites the text of a message")
    places, at = dict[int, int](), len(first)
    for number, following in zip(rest[::2], rest[1::2], strict=True):
        places.setdefault(int(number), at)  # A call's name may come again, above its result.
        at += len(following)
    found, missing = [], []
    for number, part in enumerate(marker.parts):
        start, stop = places.get(2 * number), places.get(2 * number + 1)
        if start is not None and stop is not None:
            found.append(part._replace(start=start, stop=stop))
        elif start is None and stop is None:
            missing.append(part)
        else:
            raise UncertainMask("the template cuts the text of a message")
    return sorted(found, key=lambda part: part.start), missing


class _Marker:
    def __init__(self, letter: str, text: str) -> None:
        self.letter, self.parts, self._text = letter, list[MessagePart](), text

    def _has_reasoning(self, reply: str) -> bool:
        """Some templates take all that stands before the closing tag for reasoning."""
        return END_OF_THINKING in reply and (
            reply.lstrip().startswith(START_OF_THINKING) or reply.strip() not in self._text
        )

    def message(self, number: int, message: Message) -> Message:
        content, marked, earlier = message["content"], dict(message), len(self.parts)
        if message["role"] == "assistant" and self._has_reasoning(content):
            # A template may move or drop the reasoning that is written inside the content.
            first = content.index(END_OF_THINKING)
            last = len(content) - len(content.rpartition(END_OF_THINKING)[2].lstrip())
            thought = self._part(number, "reasoning", content[:first])
            answer = self._part(number, "content", content[last:])
            marked["content"] = thought + content[first:last] + answer
        if len(self.parts) == earlier:  # A reply may be nothing but that tag.
            marked["content"] = self._part(number, "content", content)
        if REASONING in message:
            marked[REASONING] = self._part(number, "reasoning", message[REASONING])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(number, call) for call in message["tool_calls"]]
        return marked

    def _call(self, number: int, call: Message) -> Message:
        name = self._part(number, "call", call["function"]["name"])
        return call | {"function": call["function"] | {"name": name}}

    def _part(self, message: int, kind: PartKind, text: str) -> str:
        start = _length_of(_LEADING_TAGS, text)
        stop = len(text) - _length_of(_TRAILING_TAGS_REVERSED, text[::-1])
        if start >= stop and kind != "reasoning":  # It is nothing but tags.
            start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        if start >= stop:
            return text
        marks = [f"{self.letter}{2 * len(self.parts) + end}{self.letter}" for end in (0, 1)]
        self.parts.append(MessagePart(message, kind, text[:start], text[stop:]))
        return text[:start] + text[start:stop].join(marks) + text[stop:]


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
