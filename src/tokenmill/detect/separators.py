"""Guesses where the documents in plain text end."""

import re
from collections import Counter

from tokenmill.documents.batch import DocumentBatch
from tokenmill.readers.spec import ReadSpec

# Each of these is taken for a separator once it occurs this many times.
_SEPARATORS = {b"<|endoftext|>": 1, b"</s>": 2, b"<eos>": 2, b"[EOS]": 2, b"</doc>": 2}
_LONGER_THAN_A_BOOK = 2 * 10**6
_MANY_FILES = 10


def _separator_in(text: bytes) -> bytes | None:
    return next((mark for mark, least in _SEPARATORS.items() if text.count(mark) >= least), None)


def notice_missing_separator(spec: ReadSpec, batch: DocumentBatch) -> DocumentBatch:
    """Notices a file that is read as one document, and probably holds many."""
    if spec.format not in ("text", "code") or spec.settings.documents or not batch:
        return batch
    text = batch.texts[0].as_py() or b""
    if spec.format == "code":
        # A suffix such as .pl or .cs may stand for a language that people speak.
        if spec.settings.format == "auto" and len(text) > _LONGER_THAN_A_BOOK:
            spec.warn(
                "its suffix has it read as one document of code. Set `documents` if it is not."
            )
        return batch
    if len(text) > _LONGER_THAN_A_BOOK or _separator_in(text):
        return batch.replace(notices=[*batch.notices, (batch.positions[0], "may_need_separator")])
    return batch


def guess_documents(texts: list[bytes], file_count: int) -> tuple[object, str]:
    """Guesses a source's `documents` from the texts of some of its files, and gives the reason."""
    reason = "a guess: file, line, paragraph or {separator: ...}"
    separator, count = Counter(map(_separator_in, texts)).most_common(1)[0]
    if separator and 2 * count > len(texts):
        return {"separator": separator.decode()}, "a guess: it is found in the text"
    if file_count >= _MANY_FILES:
        return "file", reason
    text = texts[0].strip()
    has_paragraphs = 20 * len(re.findall(rb"\n\s*\n", text)) > text.count(b"\n")
    return "paragraph" if has_paragraphs else "line", reason
