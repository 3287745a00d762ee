"""Shows a cleaning step the real text of chats, and keeps it from breaking one."""

from collections import defaultdict

import numpy as np

from tokenmill.chat.conversation import Conversation
from tokenmill.chat.real_text import as_stored, edit_what_was_said, with_real_strings
from tokenmill.cleaning.step import CleaningStep, Judgement, StepFailure, StepFile
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import (
    Texts,
    differing_rows,
    is_utf8,
    matching_rows,
    texts_of,
    with_replaced,
)

_NOT_UTF8 = "it leaves text that is not valid UTF-8. Correct it."


def judge_chats(step: CleaningStep, batch: DocumentBatch, file: StepFile | None) -> Judgement:
    if step.edits_text:
        return _edit_each_message(step, batch, file)
    escaped = {row: _text(batch.texts, row) for row in matching_rows(batch.texts, r"\\")}
    shown = with_replaced(
        batch.texts, {row: with_real_strings(text).encode() for row, text in escaped.items()}
    )
    judgement = step.judge(batch.replace(texts=shown), file)
    if judgement.texts is None:
        return judgement
    changes = {}
    for row in differing_rows(shown, judgement.texts):
        if row in judgement.drops:
            continue
        if not is_utf8(judgement.texts[row : row + 1]):
            raise StepFailure(row, _NOT_UTF8)
        changed = as_stored(_text(batch.texts, row), _text(judgement.texts, row))
        if changed is None:
            cause = "it changes a chat's headings, or breaks its JSON. Leave those as they are."
            raise StepFailure(row, cause)
        changes[row] = changed
    return _with_changes(judgement, batch.texts, changes)


def _edit_each_message(
    step: CleaningStep, batch: DocumentBatch, file: StepFile | None
) -> Judgement:
    chats = [Conversation.from_text(text.decode()) for text in batch.texts.to_pylist()]
    strings, rows = list[bytes](), list[int]()

    def collect(text: str) -> str:
        strings.append(text.encode())
        return text

    for row, chat in enumerate(chats):
        edit_what_was_said(chat, collect)
        rows += [row] * (len(strings) - len(rows))
    numbers = np.arange(len(strings))
    judgement = step.judge(DocumentBatch(batch.origins, texts_of(strings), numbers, numbers), file)
    if judgement.texts is None:
        return Judgement()
    if not is_utf8(judgement.texts):
        broken = next(n for n in range(len(rows)) if not is_utf8(judgement.texts[n : n + 1]))
        raise StepFailure(rows[broken], _NOT_UTF8)
    notices = defaultdict[int, list[str]](list)
    for number, found in judgement.notices.items():
        notices[rows[number]] += found
    strings_after = iter(judgement.texts.to_pylist())
    edited = (edit_what_was_said(chat, lambda _: next(strings_after).decode()) for chat in chats)
    changes = {row: chat.as_text() for row, chat in enumerate(edited) if chat != chats[row]}
    return _with_changes(Judgement(notices=notices), batch.texts, changes)


def _with_changes(judgement: Judgement, texts: Texts, changes: dict[int, str]) -> Judgement:
    """A chat whose replies a step has emptied is dropped, like any text of which none is left."""
    emptied = {
        row: ""
        for row, text in changes.items()
        if not Conversation.from_text(text).replies()
        and Conversation.from_text(_text(texts, row)).replies()
    }
    return judgement._replace(
        drops={**emptied, **judgement.drops},
        texts=with_replaced(texts, {row: text.encode() for row, text in changes.items()}),
        explain=lambda row: "It left no reply." if row in emptied else judgement.explain(row),
    )


def _text(texts: Texts, row: int) -> str:
    return str(texts[row].as_py().decode())
