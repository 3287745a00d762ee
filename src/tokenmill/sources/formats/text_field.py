"""Chooses the field that holds the text, for a source that names none.

A usual name decides. Failing that, the only string is taken. Where another field holds clearly
more text, or anything else is unclear, the error names the setting which settles it.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from tokenmill.display import listed, quoted
from tokenmill.sources.formats.json import leaf_fields, sample_of
from tokenmill.sources.formats.reader import FieldSample, ReadSpec
from tokenmill.sources.formats.stream import UnreadableFile
from tokenmill.tokenizer.chat import BadChat
from tokenmill.tokenizer.chat.records import has_chat_fields, read_conversation

USUAL_FIELDS = ("text", "content", "raw_content", "story", "body")
_NEVER_TEXT = re.compile(r"(.*[._])?(id|uuid|url|uri|path|date|timestamp|source|lang(uage)?)", re.I)
_SPEAKER_FIELDS = {"role", "from", "speaker"}
_CLEARLY_MORE = 2  # One field clearly holds more text than another from this many times as much.
_SAMPLED_ITEMS = 100
_MAX_LABEL_CHARACTERS = 200  # A wrapper's title or licence is no longer than this.


def choose_text_field(spec: ReadSpec, sample: FieldSample) -> ReadSpec:
    try:
        return _choose(spec, sample)
    except UnreadableFile as error:
        if spec.format == "csv" or not _holds_chats(sample):
            raise
        raise UnreadableFile(
            f"it holds chats (its fields are {listed(sample.names)}). Set `chat: true` on source "
            f"{quoted(spec.settings.label)}, or text_field or `template` to read plain text.",
            suggestion={"chat": True},
        ) from error


def _holds_chats(sample: FieldSample) -> bool:
    if not has_chat_fields(sample.names):
        return False
    for record in sample.read_records():
        with suppress(BadChat):
            return bool(read_conversation(record, None, set()).messages)
    return False


def _choose(spec: ReadSpec, sample: FieldSample) -> ReadSpec:
    usual = _with_usual_name(sample.names)
    if len(usual) == 1:
        if usual[0].lower() != "text" or sample.is_one_object:
            _check_usual_field(spec, sample, usual[0])
        return replace(spec, text_field=usual[0], text_field_was_chosen=True)
    fields = _FieldContents(sample.read_records())
    strings = [name for name in sample.with_text if name.rpartition(".")[2].lower() in USUAL_FIELDS]
    strings = strings or [name for name in sample.with_text if not _NEVER_TEXT.fullmatch(name)]
    largest_list = fields.largest_list()
    most_in_a_string = max((fields.sizes[name] for name in usual or strings), default=0)
    if largest_list and fields.sizes[largest_list] > most_in_a_string:
        return _from_list(spec, sample, fields, largest_list)
    if len(strings) == 1 and not usual:
        _refuse_if_text_is_elsewhere(spec, fields, strings[0])
        return replace(spec, text_field=strings[0], text_field_was_chosen=True)
    raise no_text_field_error(spec, sample)


def no_text_field_error(spec: ReadSpec, sample: FieldSample, more: str = "") -> UnreadableFile:
    """Lists the fields, and suggests one if it holds sentences and clearly the most text."""
    fields, suggestion = _FieldContents(sample.read_records()), dict[str, object]()
    ranked = [item for item in fields.sizes.most_common() if not _NEVER_TEXT.fullmatch(item[0])]
    (name, size), (_, next_size), *_ = *ranked, ("", 0), ("", 0)
    if name and size > _CLEARLY_MORE * next_size and fields.holds_sentences(name):
        suggestion["text_field"] = name
    cause = spec.missing_field(spec.text_field, sample.names).why + more
    return UnreadableFile(cause, None, {} if spec.settings.text_field else suggestion)


def _with_usual_name(names: list[str]) -> list[str]:
    return (
        [name for name in names if name == "text"]
        or [name for name in names if name.lower() == "text"]
        or [name for name in names if name.lower() in USUAL_FIELDS]
    )


def _check_usual_field(spec: ReadSpec, sample: FieldSample, name: str) -> None:
    """Doubts a usual name where it is a table's column, or where the text seems to be elsewhere."""
    fields = _FieldContents(sample.read_records())
    if sample.is_one_object and spec.settings.list_separator is None:
        lengths = [len(items) for items in fields.lists.values()]
        if len(fields.lists.get(name, ())) > 1 and lengths.count(len(fields.lists[name])) > 1:
            raise _one_or_many_error(name)
    _refuse_if_text_is_elsewhere(spec, fields, name)


def _refuse_if_text_is_elsewhere(spec: ReadSpec, fields: "_FieldContents", name: str) -> None:
    for other, size in fields.sizes.most_common():
        if size <= _CLEARLY_MORE * fields.sizes[name]:
            return
        if fields.holds_sentences(other) and not _NEVER_TEXT.fullmatch(other):
            is_list = other in fields.lists
            raise UnreadableFile(
                f"{quoted(name)} is named like the text, but {quoted(other)} holds far more. Set "
                f"text_field{' or `records`' * is_list} on source {quoted(spec.settings.label)}.",
                suggestion={} if is_list else {"text_field": other},
            )


def _refuse_if_text_is_beside(
    spec: ReadSpec, fields: "_FieldContents", name: str, path: str
) -> None:
    """Refuses a wrapper that holds text outside its list, as a post does beside its comments."""
    for other, size in fields.sizes.items():
        is_large = size > _MAX_LABEL_CHARACTERS or other in fields.lists
        if other != name and is_large and fields.holds_sentences(other):
            raise UnreadableFile(
                f"its list {quoted(name)} holds records, but {quoted(other)} holds text too. Set "
                f"`records: {quoted(path)}` to read only that list, or text_field, on source "
                f"{quoted(spec.settings.label)}.",
                suggestion={"records": path},
            )


def _from_list(
    spec: ReadSpec, sample: FieldSample, fields: "_FieldContents", name: str
) -> ReadSpec:
    """Reads a wrapper's one list of records. Any other list that holds the text is an error."""
    problem = f'no field "text" (it has {listed(sample.names)}), and most of its text is in'
    source = f"on source {quoted(spec.settings.label)}"
    inner = fields.sample_inside(name)
    if not inner.names:
        if sample.is_one_object:
            raise _one_or_many_error(name)
        raise UnreadableFile(
            f"{problem} the list {quoted(name)}. To join its strings into one document, set "
            f"text_field to it {source}.",
            suggestion={"text_field": name} if fields.holds_sentences(name) else {},
        )
    path = f"{spec.records}.{name}" if spec.records else name
    if spec.format == "json":
        remedy = f"To make a document of each of its items, set `records: {quoted(path)}` {source}."
    else:
        remedy = f"Write the text that you want into a column, or set text_field {source}."
    if _SPEAKER_FIELDS.intersection(inner.names):
        raise UnreadableFile(
            f"{problem} {quoted(name)}, which is a chat. To read it as one, set "
            f"`chat: {{field: {quoted(name)}}}`. {remedy}",
            suggestion={"chat": {"field": name}} if _is_chat(fields.lists[name]) else {},
        )
    # A second list like it may be another split, and reading only one would lose it in silence.
    rivals = [
        other
        for other in fields.lists
        if other != name and fields.sample_inside(other).with_text == inner.with_text
    ]
    if sample.is_one_object and not rivals:
        if len(_with_usual_name(inner.names)) != 1:
            cause = f"{problem} the list {quoted(name)}. {remedy}"
            raise UnreadableFile(cause, suggestion={"records": path})
        _refuse_if_text_is_beside(spec, fields, name, path)
        spec.warn(
            f"the records are taken from the list {quoted(name)}, and the rest of the file is "
            "passed over. Set `records` to confirm or change that."
        )
        return choose_text_field(replace(spec, records=path), inner)
    raise UnreadableFile(f"{problem} lists: {listed([name, *rivals])}. {remedy}")


def _is_chat(items: list[Any]) -> bool:
    with suppress(BadChat):
        return bool(read_conversation({"messages": items}, None, set()).replies())
    return False


def _one_or_many_error(name: str) -> UnreadableFile:
    return UnreadableFile(
        f"the file is one object, and its list {quoted(name)} may be many documents or the parts "
        f"of one. Set `records: {quoted(name)}` for many, or text_field and `list_separator` for "
        "one."
    )


class _FieldContents:
    """How much text each field holds in some records, however deeply, and its lists' items."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.sizes: Counter[str] = Counter()
        self.lists: dict[str, list[Any]] = {}
        self._with_sentences: set[str] = set()
        for record in records:
            for name, value in record.items():
                strings = _strings_in(value)
                self.sizes[name] += sum(map(len, strings))
                if any(" " in text.strip() or not text.isascii() for text in strings):
                    self._with_sentences.add(name)
                if isinstance(value, list | dict):
                    self.lists.setdefault(name, []).extend(value)

    def largest_list(self) -> str | None:
        return max(self.lists, key=self.sizes.__getitem__, default=None)

    def holds_sentences(self, name: str) -> bool:
        """Tells text from ids, hashes and labels, which have no spaces."""
        return name in self._with_sentences

    def sample_inside(self, name: str) -> FieldSample:
        """Returns the fields of the objects in a list."""
        items = [item for item in self.lists[name][:_SAMPLED_ITEMS] if isinstance(item, dict)]
        return sample_of([dict(leaf_fields(item)) for item in items])


def _strings_in(value: Any) -> list[str]:
    strings, waiting = [], [value]
    while waiting:  # A recursive function would fail on the nesting that JSON may have.
        item = waiting.pop()
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict | list | tuple):
            waiting += item.values() if isinstance(item, dict) else item
    return strings
