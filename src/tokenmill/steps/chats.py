"""Shows a step the real text of chats, and keeps it from breaking one."""

from typing import Any, cast

import numpy as np
import pyarrow as pa

from tokenmill.corpus.batch import TEXT, DocumentBatch, with_columns
from tokenmill.corpus.texts import Texts, differing_rows, matching_rows, texts_of, with_replaced
from tokenmill.steps.step import NOTICES, Measures, Step, StepFailure, StepFile, require_utf8
from tokenmill.tokenizer.chat import Conversation, as_stored, edit_what_was_said, with_real_strings

EMPTIED = "\0emptied"  # Marks the chats that a step has left without a reply.


def measure_chats(step: Step, batch: DocumentBatch, file: StepFile | None) -> Measures:
    if step.only_edits:
        return _edit_each_message(step, batch[TEXT], file)
    stored = batch[TEXT]
    escaped = {row: _text(stored, row) for row in matching_rows(stored, r"\\")}
    shown = with_replaced(
        stored, {row: with_real_strings(t).encode() for row, t in escaped.items()}
    )
    found = step.measure(with_columns(batch, {TEXT: shown}), file)
    if (edited := cast(Texts | None, found.get(TEXT))) is None:
        return found
    changes = {}
    for row in differing_rows(shown, edited):
        require_utf8(edited[row : row + 1], [row])
        if (changed := as_stored(_text(stored, row), _text(edited, row))) is None:
            cause = "it changes a chat's headings, or breaks its JSON. Leave those as they are."
            raise StepFailure(row, cause)
        changes[row] = changed
    return {**found, **_with_changes(stored, changes)}


def _edit_each_message(step: Step, stored: Texts, file: StepFile | None) -> Measures:
    chats = [Conversation.from_text(text.decode()) for text in stored.to_pylist()]
    strings, rows = list[bytes](), list[int]()

    def collect(text: str) -> str:
        strings.append(text.encode())
        return text

    for row, chat in enumerate(chats):
        edit_what_was_said(chat, collect)
        rows += [row] * (len(strings) - len(rows))
    found: Any = step.measure(pa.record_batch({TEXT: texts_of(strings)}), file)
    require_utf8(found[TEXT], rows)
    notices: list[list[str]] = [[] for _ in chats]
    for row, own in zip(rows, found.get(NOTICES, ()), strict=False):
        notices[row] += own or ()
    strings_after = iter(found[TEXT].to_pylist())
    edited = (edit_what_was_said(chat, lambda _: next(strings_after).decode()) for chat in chats)
    changes = {row: chat.as_text() for row, chat in enumerate(edited) if chat != chats[row]}
    return {NOTICES: notices, **_with_changes(stored, changes)}


def _with_changes(stored: Texts, changes: dict[int, str]) -> Measures:
    emptied = [
        row
        for row, text in changes.items()
        if not Conversation.from_text(text).replies()
        and Conversation.from_text(_text(stored, row)).replies()
    ]
    return {
        TEXT: with_replaced(stored, {row: text.encode() for row, text in changes.items()}),
        EMPTIED: np.isin(np.arange(len(stored)), emptied),
    }


def _text(texts: Texts, row: int) -> str:
    return str(texts[row].as_py().decode())
