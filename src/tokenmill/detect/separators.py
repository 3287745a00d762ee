"""Guesses where the documents in plain text end."""

import re
from collections import Counter

from tokenmill.display import byte_size, quoted
from tokenmill.documents.batch import DocumentBatch
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.spec import ReadSpec

# Each of these is taken for a separator once it occurs this many times.
_SEPARATORS = {b"<|endoftext|>": 1, b"<|end_of_text|>": 1, b"<eos>": 2, b"[EOS]": 2, b"</doc>": 2}
LONGER_THAN_A_BOOK = 2 * 10**6
_MANY_LINES = 1000
_MANY_FILES = 10


def _separator_in(text: bytes) -> bytes | None:
    # In Markdown and HTML, <s> and </s> strike out some words of a line.
    if text.count(b"</s>\n" if b"<s>" in text else b"</s>") >= 2:
        return b"</s>"
    return next((mark for mark, least in _SEPARATORS.items() if text.count(mark) >= least), None)


def require_one_document(spec: ReadSpec, batch: DocumentBatch) -> None:
    """Refuses a file that is read as one document by default, and probably holds many."""
    settings = spec.settings
    if spec.format not in ("text", "code") or settings.format == "code":
        return
    if settings.documents or spec.binary_kind or not batch:
        return
    text = batch.texts[0].as_py() or b""
    if separator := spec.format == "text" and _separator_in(text):
        mark = quoted(separator.decode())
        problem, remedy = f"it holds {mark}", f"`documents: {{separator: {mark}}}`"
    elif len(text) > LONGER_THAN_A_BOOK and text.count(b"\n") >= _MANY_LINES:
        problem = f"it has {byte_size(len(text))} of text"
        remedy = "`documents` to line, paragraph or {separator: ...}"
    else:
        return
    raise UnreadableFile(
        f"{problem}, so it may be many documents. Set {remedy}, or `documents: file` if it is one.",
        suggestion={"documents": "file"},
    )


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
