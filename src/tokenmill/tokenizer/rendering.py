"""How a source's documents are laid out for the tokenizer: chat, FIM and control tokens."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.sources.settings import Source
from tokenmill.steps.fim import USUAL_FIM_TOKENS, CodeRenderer, Fim
from tokenmill.tokenizer.chat import BadChat, Conversation, RenderedText
from tokenmill.tokenizer.chat.masks import ChatRenderer, ChatVocabulary
from tokenmill.tokenizer.engines.controls import ControlEncoder
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of

_ADD_IT = "Correct its spelling, or add it under tokenizer.extra_special_tokens."
_LIKE_AN_END_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+>|</s>|<\w*(?:eo[st]|end_of)\w*>")


class Rendering(Struct, frozen=True):
    """What one source's shards are encoded with, beyond the tokenizer and the framing."""

    parsed: tuple[str, ...] = ()
    chat_templates: tuple[tuple[str, str], ...] = ()  # Each has its name and its text.
    train_on: str = "all"
    fim_tokens: tuple[str, ...] = ()
    fim_rates: tuple[float, ...] = ()
    header_tokens: tuple[str, ...] = ()
    revision: int = 0  # Raise `_REVISION` if the same settings would give another result.

    @property
    def has_mask(self) -> bool:
        return self.train_on != "all"


_REVISION = 3


class SourceRenderer:
    """Lays out one source's documents. Get one from `renderer_for`."""

    def __init__(self, tokenizer: Tokenizer, rendering: Rendering) -> None:
        spec, parsed = spec_of(tokenizer.file), rendering.parsed
        ordinary = [token["content"] for token in spec.plain_added]
        vocabulary = ChatVocabulary(
            tokenizer.special_tokens.spellings, spec.special, ordinary, parsed
        )
        self.chats = {
            name: ChatRenderer(source, vocabulary, rendering.train_on)
            for name, source in rendering.chat_templates
        }
        controls = {token for chat in self.chats.values() for token in chat.controls}
        self._code = None
        if rendering.fim_tokens or rendering.header_tokens:
            self._code = CodeRenderer(
                rendering.fim_rates, rendering.fim_tokens, rendering.header_tokens, parsed
            )
            controls = self._code.controls
        self.changes_text = bool(self.chats or self._code)
        self.control_ids = sorted(spec.vocabulary[token] for token in {*controls, *parsed})
        stops = (token for chat in self.chats.values() for token in chat.stop_tokens)
        self.stop_ids = [spec.vocabulary[token] for token in dict.fromkeys(stops)]
        self.encoder = ControlEncoder(tokenizer, controls, parsed)

    def render(self, document: str, parts: Sequence[int] | None = None) -> RenderedText:
        """Raises BadChat."""
        if not self.chats:
            return self._code.render(document, parts) if self._code else RenderedText(document)
        conversation = Conversation.from_text(document)
        name = "tool_use" if conversation.tools and "tool_use" in self.chats else "default"
        return self.chats[name].render(conversation, document)


class _RendererKey(NamedTuple):
    file: bytes
    roles: tuple[tuple[str, str], ...]
    rendering: Rendering


def renderer_for(tokenizer: Tokenizer, rendering: Rendering) -> SourceRenderer:
    roles = tuple(tokenizer.special_tokens.spellings.items())
    return _cached_renderer(_RendererKey(tokenizer.file, roles, rendering))


@functools.lru_cache(maxsize=4)
def _cached_renderer(key: _RendererKey) -> SourceRenderer:
    roles = spec_of(key.file).roles(dict(key.roles))  # type: ignore[arg-type]
    return SourceRenderer(Tokenizer(key.file, roles), key.rendering)


def plan_rendering(source: Source, tokenizer: Tokenizer) -> Rendering | None:
    """Returns None for plain documents, and refuses settings that do not suit the tokenizer."""
    chat, fim, parsed = source.chat, source.fim(), tuple(source.parse_special_tokens)
    if not (chat or fim or parsed or source.grouping()):
        return None
    place, added = f"Source {quoted(source.label)}", _added_tokens(tokenizer)
    literals = grouping.literals() if (grouping := source.grouping()) else []
    special = spec_of(tokenizer.file).special
    header_tokens = tuple(sorted(t for t in special if any(t in own for own in literals)))
    if fim and grouping and not (grouping.header or "").startswith(tuple(added)):
        raise InputError(
            f"{place} has fim, so a model must be shown where each file ends. Start group.header "
            'with a special token, as in "<|file_sep|>{path}\\n".'
        )
    named = (
        *parsed,
        *((fim and fim.tokens) or ()),
        *(grouping.spelled_tokens() if grouping else ()),
    )
    for token in named:
        if token not in added:
            raise InputError(f"{place} names {quoted(token)}, which is no special token. {_ADD_IT}")
    if not (chat or fim or parsed or header_tokens):
        return None
    rendering = Rendering(
        parsed,
        tuple(sorted(tokenizer.chat_templates.items())) if chat else (),
        chat.train_on if chat else "all",
        _fim_tokens(place, fim, added) if fim else (),
        (fim.rate, fim.spm_rate) if fim else (),
        header_tokens,
        _REVISION,
    )
    try:
        renderer_for(tokenizer, rendering)
    except BadChat as cause:
        raise InputError(f"{place} cannot use even a plain chat: {cause}") from None
    return rendering


def _added_tokens(tokenizer: Tokenizer) -> set[str]:
    return {token["content"] for token in spec_of(tokenizer.file).json["added_tokens"]}


def _fim_tokens(place: str, fim: Fim, added: set[str]) -> tuple[str, ...]:
    if tokens := fim.tokens or next(filter(added.issuperset, USUAL_FIM_TOKENS), None):
        return tuple(tokens)
    raise InputError(
        f"{place} has the step fim, and the tokenizer lacks {', '.join(USUAL_FIM_TOKENS[0])}. Add "
        "them under tokenizer.extra_special_tokens, or name its own in the step's `tokens`."
    )


def rendering_warnings(tokenizer: Tokenizer, rendering: Rendering) -> list[str]:
    """Warns of a template whose turns end in plain text. Refuses one that meant a token there."""
    endings = [
        ending
        for chat in renderer_for(tokenizer, rendering).chats.values()
        for ending in sorted(chat.endings)
        if not any(token in ending for token in (*chat.controls, *rendering.parsed))
    ]
    for meant in filter(None, map(_LIKE_AN_END_TOKEN.search, endings)):
        raise InputError(
            f"The chat template ends a reply with {quoted(meant[0])}, which is no special token of "
            "the tokenizer, so a model would not learn to stop. Use the tokenizer's own template, "
            "or add this one's tokens under tokenizer.extra_special_tokens."
        )
    return [
        f"The chat template ends a reply with {quoted(ending)}, which has no special token of the "
        "tokenizer, so a message can forge a turn. Add the template's tokens under "
        "tokenizer.extra_special_tokens."
        for ending in endings
    ]
