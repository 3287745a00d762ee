"""Turns a chat's document into its template's text, with the spans that are trained on."""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from tokenmill.chat.conversation import REASONING, ROLES, BadChat, Conversation, map_strings
from tokenmill.chat.locating import (
    END_OF_THINKING,
    THINKING_TAGS,
    MessagePart,
    UncertainMask,
    locate,
)
from tokenmill.chat.template import ChatTemplate, probe, probe_with_call
from tokenmill.chat.turns import TurnStructure, text_around
from tokenmill.documents.rendered import RenderedText, Span, pattern_of, unused_letters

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
