"""Lets a cleaning step judge chats, and keeps it from breaking one."""

from collections import defaultdict

import numpy as np

from tokenmill.chat.conversation import Conversation, has_same_parts
from tokenmill.cleaning.step import CleaningStep, Judgement, StepFailure, StepFile
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import differing_rows, is_utf8, texts_of


def judge_chats(step: CleaningStep, batch: DocumentBatch, file: StepFile | None) -> Judgement:
    if step.edits_text:
        return _edit_each_message(step, batch, file)
    judgement = step.judge(batch, file)
    if judgement.texts is not None:
        for row in differing_rows(batch.texts, judgement.texts):
            before, after = (
                texts[row].as_py().decode(errors="replace")
                for texts in (batch.texts, judgement.texts)
            )
            if row not in judgement.drops and not has_same_parts(before, after):
                cause = "it changes a chat's headings, or breaks its JSON. Leave those as they are."
                raise StepFailure(row, cause)
    return judgement


def _edit_each_message(
    step: CleaningStep, batch: DocumentBatch, file: StepFile | None
) -> Judgement:
    chats = [Conversation.from_text(text.decode()) for text in batch.texts.to_pylist()]
    strings, rows = list[bytes](), list[int]()

    def collect(text: str) -> str:
        strings.append(text.encode())
        return text

    for row, chat in enumerate(chats):
        chat.with_edited_text(collect)
        rows += [row] * (len(strings) - len(rows))
    numbers = np.arange(len(strings))
    judgement = step.judge(DocumentBatch(batch.origins, texts_of(strings), numbers, numbers), file)
    if judgement.texts is None:
        return Judgement()
    if not is_utf8(judgement.texts):
        broken = next(n for n in range(len(rows)) if not is_utf8(judgement.texts[n : n + 1]))
        raise StepFailure(rows[broken], "it leaves text that is not valid UTF-8. Correct it.")
    notices = defaultdict[int, list[str]](list)
    for number, found in judgement.notices.items():
        notices[rows[number]] += found
    edited = iter(judgement.texts.to_pylist())
    chats = [chat.with_edited_text(lambda _: next(edited).decode()) for chat in chats]
    return Judgement(texts=texts_of([chat.as_text().encode() for chat in chats]), notices=notices)
