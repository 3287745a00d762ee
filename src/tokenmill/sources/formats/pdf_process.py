"""The process that turns PDF files into text. It imports nothing of tokenmill, so it starts fast.

Each file and each answer follows its length. An answer is + and the text, or - for a damaged file.
"""

import os
import re
import signal
import sys
from contextlib import closing, suppress

_MAX_TEXT = 64 << 20
# PDFium marks a hyphen at a line's end so. The others are what it could not map to a character.
_NOT_TEXT = re.compile("[\ufffe\x02](?:\r\n)?|[\x00\x01\x03-\x08\r\uffff]")


def _text_of(content: bytes) -> bytes:
    import pypdfium2

    pages, size = [], 0
    try:
        with closing(pypdfium2.PdfDocument(content)) as document:
            for page in document:
                with closing(page), closing(page.get_textpage()) as layer:
                    pages.append(_NOT_TEXT.sub("", layer.get_text_range()).strip())
                if (size := size + len(pages[-1])) > _MAX_TEXT:
                    os.abort()
    except pypdfium2.PdfiumError:
        return b"-"
    except MemoryError:
        os.abort()
    return b"+" + "\n\n".join(filter(None, pages)).encode(errors="replace")


def serve(seconds: float, memory: int) -> None:
    import resource

    import pypdfium2  # noqa: F401  # Its import is not on a file's clock.

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS refuses it.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    while length := sys.stdin.buffer.read(8):
        content = sys.stdin.buffer.read(int.from_bytes(length))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        answer = _text_of(content)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(len(answer).to_bytes(8) + answer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(float(sys.argv[1]), int(sys.argv[2]))
