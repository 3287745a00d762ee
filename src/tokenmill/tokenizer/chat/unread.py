"""Tells which of the fields that were not read may belong to the conversation.

No list of names can be complete, so a name decides only where it is a usual one. Under any other
name, prose belongs to the conversation, and so does a switch on a reply. Text that the chat already
has is not missed.
"""

import enum
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.display import quoted
from tokenmill.tokenizer.chat import BadChat, Conversation

_PROSE_WORDS = 3
_PASSAGE_WORDS = 40  # This many are too many for a title or a source.
_TEMPLATE_WORDS = 50  # A template adds at most these to a chat, and a few for each message.


class _Kind(enum.Enum):
    """What a field's name suggests. Each value has the words that do so."""

    METADATA = """
        meta metadata annotation annotations moderation license licence header headers usage
        logprobs cache provenance citation stats"""
    LABEL = """
        id ids uid uuid guid idx index key hash sha md5 identifier source sources src origin dataset
        subset split version url uri link path file filename score scores rating ratings reward
        quality difficulty rank category categories type kind tag tags topic topics subject domain
        task title name model models generator author annotator lang language country state date
        time timestamp at created updated count length len tokens role from status toxic redacted
        flagged signature fingerprint subcategory choice"""
    MEDIA = """
        image images img imgs picture pictures photo photos video videos audio audios attachment
        attachments"""
    ON_SWITCH = """
        train training trainable trained learn loss weight weights label labels kto correct
        desirable preferred accepted good"""
    OFF_SWITCH = "mask masked masks skip ignore exclude excluded bad undesirable"
    SPEECH = """
        system prompt prompts instruction instructions input inputs context contexts question query
        answer answers response responses reply completion completions output outputs target
        solution chosen rejected preference winner message messages conversation conversations
        history turns text content document documents passage passages choices options hint persona
        reasoning thinking thought thoughts rationale tool tools function functions call calls
        arguments args parameters params schema table channel recipient prefix suffix"""
    OTHER = ""


_KIND_OF_WORD = {word: kind for kind in _Kind for word in kind.value.split()}
_LOCATION_WORDS = {"url", "urls", "uri", "path", "paths", "file", "files", "filename", "name"}
_NO = ("false", "no", "0", "off", "bad")
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+5?|[A-Z]+(?![a-z])")
# Two characters of a script without spaces count as a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_MEDIA_VALUE = re.compile(
    r"data:(image|audio|video)/.*|\S+\.(jpe?g|png|gif|webp|bmp|mp[34]|wav|flac|avi)", re.I | re.S
)


def _words_in(name: str) -> list[str]:
    return [word.lower() for word in _NAME_WORD.findall(name)]


@functools.lru_cache(maxsize=4096)
def _kind_of(name: str) -> _Kind:
    """The last known word decides, as in prompt_id and source_text."""
    words = _words_in(name)
    kinds = [_KIND_OF_WORD[word] for word in words if word in _KIND_OF_WORD]
    if _Kind.MEDIA in kinds and words[-1] in _LOCATION_WORDS:
        return _Kind.MEDIA
    if "loss" in words or "kto" in words:  # As in loss_mask, where 0 turns a reply off.
        return _Kind.ON_SWITCH
    return kinds[-1] if kinds else _Kind.OTHER


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | bytes | list | dict) and not value)


def _is_short_label(name: str, value: Any) -> bool:
    """Most fields are such, and need no closer look."""
    is_short = not isinstance(value, str | bytes | list | dict) or (
        isinstance(value, str) and len(value) < 2 * _PASSAGE_WORDS and "file" not in name
    )
    return is_short and _kind_of(name) is _Kind.LABEL


class Leftovers:
    """Collects the fields of a record and of its messages that reading passes over."""

    def __init__(self, ignored: frozenset[str]) -> None:
        self.ignored = ignored
        self._fields: list[tuple[str, Any, bool]] = []
        self._missed: list[str] = []

    def insist_on(self, name: str) -> None:
        """Notes a field that cannot be passed over, whatever it holds."""
        if name not in self.ignored:
            self._missed.append(name)

    def add(self, fields: Mapping[str, Any], in_reply: bool = False) -> None:
        self._fields += [
            (name, value, in_reply)
            for name, value in fields.items()
            if not (_is_short_label(name, value) or is_empty(value) or name in self.ignored)
        ]

    def missed_in(self, conversation: Conversation) -> list[str]:
        """Names the fields without which the chat may mean something else.

        It raises BadChat for an image or the like, since no setting could read that.
        """
        return self._missed + [one[0] for one in self._fields if _is_missed(*one, conversation)]


def _is_missed(name: str, value: Any, in_reply: bool, chat: Conversation) -> bool:
    if name in ("label", "kto_tag", "chosen", "preference", "winner") and value is not True:
        return True  # It may be a class, or say which reply is the good one.
    said = None
    for kind, leaf in _leaves(name, value):
        if isinstance(leaf, str | bytes):
            is_file = isinstance(leaf, bytes) or _MEDIA_VALUE.fullmatch(leaf[:4096])
            if kind is _Kind.MEDIA or (is_file and (kind is not _Kind.LABEL or "file" in name)):
                raise BadChat(
                    f"{quoted(name)} holds an image, a sound or another file, which is no text. To "
                    "train without it, list that field under chat.ignore."
                )
            if isinstance(leaf, bytes):
                continue
            if kind is _Kind.OFF_SWITCH or (kind is _Kind.ON_SWITCH and leaf.lower() in _NO):
                return True
            if _is_speech(kind, leaf) and not any(leaf in m["content"] for m in chat.messages[:2]):
                if "text" in _words_in(name) and _is_rendering_of(chat, leaf):
                    continue
                said = said or " ".join(" ".join(chat.strings()).split())
                if " ".join(leaf.split()) not in said:
                    return True
        elif isinstance(leaf, int | float) and _turns_off(kind, leaf, in_reply):
            return True
    return False


def _is_speech(kind: _Kind, text: str) -> bool:
    if kind is _Kind.SPEECH:
        return text.strip() not in ("", "[]", "{}", "null")
    least = _PASSAGE_WORDS if kind is _Kind.LABEL else _PROSE_WORDS
    return len(text) >= least and len(_WORD.findall(text, 0, 40 * least)) >= least


def _turns_off(kind: _Kind, value: float, in_reply: bool) -> bool:
    if kind is _Kind.ON_SWITCH:
        return value <= 0
    if kind is _Kind.OFF_SWITCH:
        return in_reply or bool(value)  # Trainers differ on whether a mask of 1 hides a reply.
    return in_reply and isinstance(value, bool) and kind is not _Kind.LABEL


def _leaves(name: str, value: Any) -> Iterator[tuple[_Kind, Any]]:
    """Yields the single values in a field, each with the kind of the nearest telling name."""
    waiting = [(_kind_of(name), value)]
    while waiting:  # A recursive function would fail on the nesting that JSON may have.
        kind, item = waiting.pop()
        if kind is _Kind.METADATA or is_empty(item):
            continue
        if isinstance(item, list):
            waiting += [(kind, inner) for inner in item]
        elif isinstance(item, dict):
            for key, inner in item.items():
                own = _kind_of(str(key))
                inherits = own is _Kind.OTHER or kind in (_Kind.LABEL, _Kind.MEDIA)
                waiting.append((kind if inherits else own, inner))
        else:
            yield kind, item


def contains(text: str, part: str) -> bool:
    """Says whether a text has these whole words in a row, whatever white space is between."""
    return f" {' '.join(part.split())} " in f" {' '.join(text.split())} "


def _is_rendering_of(chat: Conversation, text: str) -> bool:
    """Says whether a text is the whole chat in some template."""
    rest, at = [], 0
    for line in (line.strip() for m in chat.messages for line in m["content"].splitlines()):
        if (found := text.find(line, at)) < 0:
            return False
        rest.append(text[at:found])
        at = found + len(line)
    added = _WORD.findall(" ".join([*rest, text[at:]]))
    return len(added) <= _TEMPLATE_WORDS + 5 * len(chat.messages)
