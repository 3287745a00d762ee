"""Reads a PDF file's text layer as one document.

PDFium is not safe in threads, and a hostile file can make it run for ever or crash. So each thread
hands its files to a process of its own, in which limits on time and memory hold.
"""

import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenmill.corpus.ledger import Drop, bad
from tokenmill.errors import TransientError, UsageError, require_extra
from tokenmill.sources.formats.html import PAGE_TOO_LARGE, UNREADABLE_PAGE, installed_version
from tokenmill.sources.formats.reader import Reader, ReadSpec, Record
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile

MAX_PDF_BYTES = 64 << 20
MAX_SECONDS = 60  # Of CPU time, so that a busy machine gives the same result.
MAX_MEMORY = 4 << 30
PDF_TYPES = ("application/pdf", "application/x-pdf")
NO_TEXT_LAYER = "no_text_layer"
_thread = threading.local()


def is_pdf(head: bytes) -> bool:
    return head.startswith(b"%PDF-") and head[5:6].isdigit()


class PdfReader(Reader):
    is_text = False

    def has_signature(self, head: bytes) -> bool:
        return is_pdf(head)

    def unit(self, spec: ReadSpec) -> str:
        return ""

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.fields:
            raise UnreadableFile("a PDF file has no fields. Remove the keys that name any.")
        record = (
            Record(1) if spec.skipped >= 1 else pdf_record(1, stream.read(MAX_PDF_BYTES + 1), spec)
        )
        if record.drop and record.drop.reason != NO_TEXT_LAYER:  # Only a crawl may lose some.
            problem = "too_large" if record.drop.reason == PAGE_TOO_LARGE else "unreadable_pdf"
            record.drop = bad(problem, record.drop.why)
        yield record


def pdf_record(number: int, content: bytes, spec: ReadSpec) -> Record:
    try:
        require_extra("pdf", "pypdfium2")
    except UsageError as error:
        raise UsageError(f"{error}, or set `pdf: false` on the source.") from None
    spec.packages["pypdfium2"] = installed_version("pypdfium2") or ""
    if len(content) > MAX_PDF_BYTES:
        why = f"the PDF file is larger than {MAX_PDF_BYTES >> 20} MiB, the limit. Split it."
        return Record(number, drop=Drop(PAGE_TOO_LARGE, why))
    answer = _ask(content)
    if answer is None:
        why = (
            f"the PDF file takes over {MAX_SECONDS} s or {MAX_MEMORY >> 30} GiB to read. Split it."
        )
        return Record(number, drop=Drop(PAGE_TOO_LARGE, why))
    if not answer.startswith(b"+"):
        why = "the PDF file is damaged, or needs a password. Get it again, or leave it out."
        return Record(number, drop=Drop(UNREADABLE_PAGE, why))
    return Record(number, answer[1:]) if answer[1:] else Record(number, drop=Drop(NO_TEXT_LAYER))


class _Process:
    """It ends with the thread that has started it."""

    def __init__(self) -> None:
        script = str(Path(__file__).with_name("pdf_process.py"))
        command = [sys.executable, "-P", script, str(MAX_SECONDS), str(MAX_MEMORY)]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.end = weakref.finalize(self, _end, self.child)


def _end(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.communicate()


def _ask(content: bytes) -> bytes | None:
    """Returns None if the file has met a limit."""
    process = _thread.process = getattr(_thread, "process", None) or _Process()
    child = process.child
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(len(content).to_bytes(8) + content)
        child.stdin.flush()
    size = int.from_bytes(child.stdout.read(8))
    if size and len(answer := child.stdout.read(size)) == size:
        return bytes(answer)
    _thread.process, status = None, child.wait()
    process.end()
    if -status in (signal.SIGPROF, signal.SIGABRT, signal.SIGTRAP, signal.SIGILL):
        return None
    if -status in (signal.SIGSEGV, signal.SIGBUS):
        return b"-"
    # The file is not to blame, and no cached result may say that it is.
    raise TransientError(f"The process that reads PDF files ended with status {status}.")
