"""Turns a chat's document into its template's text, with the spans that are trained on.

The chat is rendered again with marks at both ends of each part. If the output without the marks
is the real output, their places are certain.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple

from tokenmill.tokenizer.chat import (
    REASONING,
    ROLES,
    BadChat,
    Conversation,
    Message,
    RenderedText,
    Span,
    map_strings,
    pattern_of,
    unused_letters,
)
from tokenmill.tokenizer.chat.template import PROBE_ARGUMENT, ChatTemplate, probe, probe_with_call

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


# Learns from made-up chats what a template writes around a reply, and finds a reply's span. A reply
# starts with its content, or with whatever opens its reasoning or its tool call. It ends with the
# token that ends the turn. The header, and an empty block for reasoning, are not part of it.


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


_CACHED_OUTLINES = 1024


class ChatVocabulary(NamedTuple):
    """What a template needs to know of the tokenizer."""

    roles: Mapping[str, str]
    special: Collection[str]
    ordinary: Collection[str]  # These added tokens are not special.
    parsed: Collection[str]  # These are control tokens even where a message spells them.


class _Outline(NamedTuple):
    """What a template makes of plain messages with certain roles, apart from their contents."""

    around: list[str]
    endings: list[int | None]  # For each reply, so many characters after it are trained on too.
    control_count: int


class ChatRenderer:
    """Renders chats with one template. It raises BadChat if that suits no chat at all.

    Attributes:
        controls: The spellings that only the template may turn into tokens.
        endings: The texts that end a reply, if replies are told from the rest.
        stop_tokens: The tokens that end a last reply.
    """

    def __init__(self, source: str, vocabulary: ChatVocabulary, train_on: str) -> None:
        self._template, self._train_on = ChatTemplate(source, vocabulary.roles), train_on
        self.controls = set(self._written_controls(source, vocabulary)) - set(vocabulary.parsed)
        self._control = pattern_of(self.controls)
        added = (token for token in vocabulary.ordinary if not token.isspace())
        tokens = pattern_of([*vocabulary.special, *added])
        self._structure: TurnStructure | None = None
        try:
            self._structure = TurnStructure(self._template, tokens)
        except BadChat:
            if train_on != "all":  # Only a mask cannot do without it.
                raise
        self._turns = None if train_on == "all" else self._structure
        self.endings = self._turns.endings if self._turns else set()
        last_endings = self._structure.last_endings if self._structure else []
        self.stop_tokens = [token for text in last_endings for token in tokens.findall(text)[-1:]]
        self._outline = functools.lru_cache(_CACHED_OUTLINES)(self._make_outline)

    def _written_controls(self, source: str, vocabulary: ChatVocabulary) -> Iterator[str]:
        """Yields the special tokens that the template can write, and others that divide turns."""
        plain = Conversation(probe("user", "assistant", "user", "assistant"))
        written = [source, self._template.render(plain, 0)]
        written += [token for role, token in vocabulary.roles.items() if f"{role}_token" in source]
        others = (Conversation(probe(role, "user", "assistant")) for role in ROLES)
        for conversation in (probe_with_call(), *others):
            with suppress(BadChat):
                written.append(self._template.render(conversation, 0))
        text = "\n".join(written)
        yield from (token for token in vocabulary.special if token in text)
        with suppress(BadChat):  # DeepSeek's headers are added tokens that are not special.
            between = "\n".join(text_around(self._template, plain)[1:3])
            for token in vocabulary.ordinary:
                if token in between and token.strip() and token not in THINKING_TAGS:
                    yield token

    def render(self, conversation: Conversation, document: str) -> RenderedText:
        """Raises BadChat. `document` is the conversation's own text."""
        rendered = self._as_the_template_does(conversation, document)
        ending = self._structure and self._structure.missing_ending(conversation.messages[-1])
        if not ending or rendered.text.rstrip().endswith(ending):
            return rendered
        text, trained, controls, notices = rendered
        if trained and len(conversation.messages) - 1 in conversation.replies():
            trained = [*trained[:-1], (trained[-1][0], len(text + ending))]
        if controls is not None:
            found = self._control.finditer(text + ending, len(text))
            controls = [*controls, *(token.span() for token in found)]
        return RenderedText(text + ending, trained, controls, notices)

    def _as_the_template_does(self, conversation: Conversation, document: str) -> RenderedText:
        text = self._template.render(conversation, len(document))
        is_plain = not conversation.tools and all(len(m) == 2 for m in conversation.messages)
        if is_plain and END_OF_THINKING not in document:
            outline = self._outline(tuple(message["role"] for message in conversation.messages))
            if outline and (rendered := self._by_outline(outline, conversation, text)):
                return rendered
        if conversation.tools and not self._template.writes_tools:
            raise _left_out("its tools")
        escaped, hidden = self._escape(conversation, text, len(document))
        trained, notices = self._find_replies(escaped, hidden, len(document))
        if hidden == text:
            return RenderedText(text, trained, None, notices)
        controls = [found.span() for found in self._control.finditer(hidden)]
        return RenderedText(text, trained, controls, [*notices, "typed_control_tokens"])

    def _make_outline(self, roles: tuple[str, ...]) -> _Outline | None:
        conversation = Conversation(probe(*roles))
        with suppress(BadChat):
            text = self._template.render(conversation, 64 * len(roles))
            parts, _ = locate(self._template, conversation, text, 64 * len(roles))
            if [part.message for part in parts] == list(range(len(roles))):
                stops = dict(self._spans(conversation, text, parts) or ())
                endings = [stops[p.start] - p.stop if p.start in stops else None for p in parts]
                starts, ends = [0, *(p.stop for p in parts)], [*(p.start for p in parts), None]
                around = [text[start:end] for start, end in zip(starts, ends, strict=True)]
                return _Outline(around, endings, len(self._control.findall(text)))
        return None

    def _by_outline(
        self, outline: _Outline, conversation: Conversation, text: str
    ) -> RenderedText | None:
        """Spares most chats a second rendering: their text is the outline with their contents."""
        if len(self._control.findall(text)) != outline.control_count:
            return None
        at, trained = len(outline.around[0]), []
        for message, ending, after in zip(
            conversation.messages, outline.endings, outline.around[1:], strict=True
        ):
            content = message["content"]
            if not (text.startswith(content, at) and text.startswith(after, at + len(content))):
                content = content.strip()
                if not text.startswith(content + after, at):
                    return None
            if not content or content.isspace():
                return None
            if ending is not None:
                trained.append((at, at + len(content) + ending))
            at += len(content) + len(after)
        if at != len(text) or not text.startswith(outline.around[0]):
            return None
        return RenderedText(text, trained if self._turns else None)

    def _escape(self, conversation: Conversation, text: str, size: int) -> tuple[Conversation, str]:
        """Returns the chat and its text, with another first letter in each typed control token."""
        letters, stand_ins = unused_letters(text + conversation.as_text()), dict[str, str]()

        def stand_in(found: re.Match[str]) -> str:
            return stand_ins.get(found[0]) or stand_ins.setdefault(found[0], next(letters))

        # If the template itself takes the reasoning out of a reply, it must see those tags.
        for controls in (self.controls, self.controls - set(THINKING_TAGS)):
            first_letters = re.compile(f"(?={pattern_of(controls).pattern}).", re.DOTALL)
            escape = functools.partial(first_letters.sub, stand_in)
            escaped = Conversation(*map_strings(list(conversation), escape))
            if escaped == conversation:
                return conversation, text
            hidden = self._template.render(escaped, size)
            if hidden.translate({ord(new): old for old, new in stand_ins.items()}) == text:
                return escaped, hidden
        raise BadChat(
            "the template acts on a control token that is typed in it. Remove that text, or list "
            "the token under parse_special_tokens."
        )

    def _find_replies(
        self, conversation: Conversation, text: str, size: int
    ) -> tuple[list[Span] | None, list[str]]:
        try:
            parts, missing = locate(self._template, conversation, text, size)
        except UncertainMask:
            if self._turns:
                raise
            return None, []
        for part in missing:
            message = conversation.messages[part.message]
            if part.kind == "call":
                raise _left_out("a tool call")
            if part.kind == "content" and "tool_calls" not in message:
                raise _left_out(f"a message with the role {message['role']}")
            if part.kind == "reasoning" and part.message == len(conversation.messages) - 1:
                raise BadChat(
                    "the chat template leaves out the reasoning of its last reply. Set "
                    f"chat.template to one that writes it, or list {REASONING} under chat.ignore."
                )
        for part in parts:
            found = self._control.search(text, part.start, part.stop)
            if found and found[0] not in THINKING_TAGS:
                raise UncertainMask("the template makes a control token out of a message's text")
        return self._spans(conversation, text, parts), ["left_out_by_template"] * bool(missing)

    def _spans(
        self, conversation: Conversation, text: str, parts: list[MessagePart]
    ) -> list[Span] | None:
        if self._turns is None:
            return None
        replies = conversation.replies()[-1 if self._train_on == "last" else 0 :]
        return list(self._turns.spans(text, parts, set(replies)))


def _left_out(what: str) -> BadChat:
    return BadChat(f"the chat template leaves out {what}. Set chat.template to one that writes it.")
