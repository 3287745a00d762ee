"""Learns from made-up chats what a template writes around a reply, and finds a reply's span.

A reply starts with its content, or with whatever opens its reasoning or its tool call. It ends with
the token that ends the turn. The header, and an empty block for reasoning, are not part of it.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from tokenmill.chat.conversation import REASONING, BadChat, Conversation, Message
from tokenmill.chat.locating import MessagePart, PartKind, UncertainMask, locate
from tokenmill.chat.template import PROBE_ARGUMENT, ChatTemplate, probe, probe_with_call
from tokenmill.documents.rendered import Span, pattern_of


def text_around(template: ChatTemplate, conversation: Conversation) -> list[str]:
    """Returns what the template writes before, between and after the parts of a made-up chat."""
    text = template.render(conversation, 0)
    parts, missing = locate(template, conversation, text, 0)
    if missing:
        raise UncertainMask("the template leaves out a message")
    edges = [0, *(edge for part in parts for edge in (part.start, part.stop)), len(text)]
    return [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _shared_length(first: str, second: str) -> int:
    """Returns the length of the longest start that two texts have in common."""
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class TurnStructure:
    """What one template writes around replies. `tokens` finds the tokenizer's added tokens.

    Attributes:
        endings: The texts with which the template ends a reply's content.
        last_endings: Those that end the last reply, and one with a tool call.
    """

    def __init__(self, template: ChatTemplate, tokens: re.Pattern[str]) -> None:
        self._template, self._tokens = template, tokens
        plain = Conversation(probe("user", "assistant", "user", "assistant"))
        _, header, after, last_header, self._after_last = text_around(template, plain)
        question = Conversation(plain.messages[:1])
        prompt = template.render(question, 0, prompt=True)
        self._headers = header, last_header, prompt.rpartition(question.messages[0]["content"])[2]
        self._header_space = max(len(text) - len(text.rstrip()) for text in (header, last_header))
        # In GLM's templates, the token that starts the next turn is what ends a reply.
        self._ends_by_role = not self._after_last.strip()
        self.endings = self._content_endings(after, header)
        self._openings: dict[PartKind, list[str]] = {"content": [], "reasoning": [], "call": []}
        own_call_endings: set[str] = set()
        with suppress(BadChat):
            self._learn_reasoning()
        with suppress(BadChat):
            own_call_endings = self._learn_calls()
        call_endings = self.endings | own_call_endings
        last = [ending for ending in sorted(self.endings) if ending in self._after_last]
        self._last_ending = max(last or sorted(self.endings), key=len)
        self._last_call_ending = min(own_call_endings, default=self._last_ending)
        self.last_endings = [self._last_ending, *sorted(own_call_endings)]
        self._call_ending = pattern_of(call_endings)
        any_token = f"|{tokens.pattern}" if self._ends_by_role else ""
        self._content_ending = re.compile(rf"\s*(?:{self._call_ending.pattern}{any_token})")

    def _content_endings(self, after: str, header: str) -> set[str]:
        last = self._through_first_token(self._after_last) or self._after_last.rstrip()
        if not (last and after.startswith(last)):
            if not (other := self._through_first_token(after)):
                raise UncertainMask("the template ends a reply with no token of the tokenizer")
            return {ending.lstrip() for ending in (last, other) if ending}
        # More tokens may belong to the ending, as long as they do not start the next header.
        starts_header = self._tokens.findall(header)[1:]
        while (token := self._tokens.match(self._after_last, len(last))) and (
            after.startswith(last + token[0]) and token[0] not in starts_header
        ):
            last += token[0]
        return {last.lstrip()}

    def _through_first_token(self, text: str) -> str:
        return text[: token.end()] if (token := self._tokens.search(text)) else ""

    def _opening(self, before: str) -> str:
        """Takes the header off what stands between a question and a reply's first part."""
        if whole := [header for header in self._headers if header and before.startswith(header)]:
            return before[max(map(len, whole)) :]
        shared = max(_shared_length(before, header) for header in self._headers)
        cut = (t.start() for t in self._tokens.finditer(before) if t.start() < shared < t.end())
        return before[next(cut, shared) :]

    def _learn_reasoning(self) -> None:
        messages = probe("user", "assistant")
        messages[1][REASONING] = "ProbeReasoning"
        before = text_around(self._template, Conversation(messages))[1]
        self._openings["reasoning"].append(self._opening(before))

    def _learn_calls(self) -> set[str]:
        """Returns the tokens that end a turn with a tool call."""
        for whole in (probe_with_call(has_content=False), probe_with_call()):
            start = whole._replace(messages=whole.messages[:2])
            _, before, last = text_around(self._template, start)
            self._openings["call"].append(self._opening(before))
        last, endings = last.rpartition(PROBE_ARGUMENT)[2], set[str]()
        if not (self._ends_by_role or any(ending in last for ending in self.endings)):
            endings.update(self._tokens.findall(last)[-1:])
        with suppress(BadChat):
            after = text_around(self._template, whole)[2].rpartition(PROBE_ARGUMENT)[2]
            if not any(ending in after for ending in endings | self.endings):
                shared = _shared_length(last, after)
                later = (token[0] for token in self._tokens.finditer(after) if token.end() > shared)
                endings.update(itertools.islice(later, 1))
        return endings

    def missing_ending(self, last: Message) -> str:
        """Returns what should end a chat with this message, where the template writes nothing."""
        if not (self._ends_by_role and last["role"] == "assistant"):
            return ""
        return self._last_call_ending if "tool_calls" in last else self._last_ending

    def spans(
        self, text: str, parts: list[MessagePart], replies: Collection[int]
    ) -> Iterator[Span]:
        """Yields the spans of some messages. A tool's result may divide a message in two."""
        runs = [list(run) for _, run in itertools.groupby(parts, lambda part: part.message)]
        limits = [*(run[0].start for run in runs[1:]), len(text)]
        for run, limit in zip(runs, limits, strict=True):
            if run[0].message in replies:
                yield self._start(text, run[0]), self._stop(text, run[-1], limit)

    def _start(self, text: str, part: MessagePart) -> int:
        tags = part.lead.lstrip()
        if tags and text.endswith(self._headers[1] + tags, 0, part.start):
            return part.start - len(tags)
        for opening in self._openings[part.kind]:
            for form in (opening, opening.lstrip()):
                if text.endswith(form, 0, part.start):
                    return part.start - len(form)
        is_verbatim = text.endswith(tags, 0, part.start)
        if part.kind != "content" and not (tags and is_verbatim):
            raise UncertainMask(f"the template opens a {part.kind} in an unexpected way")
        if not is_verbatim:
            return part.start
        start, own_space = part.start - len(tags), len(part.lead) - len(tags)
        before = text[max(0, start - own_space - self._header_space) : start]
        return start - max(0, len(before) - len(before.rstrip()) - self._header_space)

    def _stop(self, text: str, part: MessagePart, limit: int) -> int:
        if part.kind == "content":
            tags = part.trail.rstrip()
            stop = part.stop + (len(tags) if text.startswith(tags, part.stop) else 0)
            if ending := self._content_ending.match(text, stop, limit):
                return ending.end()
            if not text[stop:limit].strip():  # The next message goes on in the same turn.
                return stop
        elif ending := self._call_ending.search(text, part.stop, limit):
            return ending.end()
        elif self._ends_by_role and limit == len(text):
            return len(text.rstrip())
        raise UncertainMask("the template ends a reply in an unexpected way")
