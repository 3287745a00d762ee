"""Catches CSV whose quotes mean something else than the source's settings say.

A file that never quotes its values still parses as CSV, until a text starts with a quote. That
text then loses its quotes, or swallows every row up to the next quote.
"""

import re

from tokenmill.documents.batch import TOO_LARGE
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.spec import CsvLayout, ReadSpec

NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")  # Dates and times count too.
_SETTLE_QUOTING = "Set `quoting: false` if quotes are text, or `quoting: true` if they are not."
_SET_ESCAPE = "Set `escape: backslash` on the source."


class QuoteChecker:
    def __init__(self, layout: CsvLayout, spec: ReadSpec) -> None:
        self._delimiter, self._width, self._spec = layout.delimiter, len(layout.names), spec
        self._saw_enclosed = self._saw_bare = False

    def check_row(self, row: list[str], lines: list[str], line: int) -> None:
        """Looks at a parsed row beside the lines that it was made from."""
        settings = self._spec.settings
        if '"' not in lines[0] or settings.quoting is not None:
            return
        if lines[0].startswith("\ufeff"):  # A header, in files that were joined by `cat`.
            return
        written = "".join(lines)
        if not settings.escape and '\\"' in written and '\\""' not in written:
            if len(row) != self._width:
                raise self._escape_error(line)
            if any('\\"' in cell for cell in row):
                raise self._escape_error(line, " If the backslashes are text, set `quoting`.")
        if len(lines) > 1 and self._are_rows_of_their_own(row, lines):
            raise UnreadableFile(
                f"a quote joins {len(lines):,} lines into one row, though each of them looks like "
                f"a row of its own. {_SETTLE_QUOTING}",
                line,
                {"quoting": False},
            )
        self._saw_enclosed |= written.startswith('"') or f'{self._delimiter}"' in written
        if not (settings.escape or '""' in written):
            self._saw_bare |= any('"' in cell for cell in row)
        if self._saw_enclosed and self._saw_bare:
            raise UnreadableFile(
                "some values are enclosed in quotes while others hold bare ones, so quotes may be "
                f"lost and rows joined. {_SETTLE_QUOTING}",
                line,
                {"quoting": self._delimiter != "\t"},
            )

    def _are_rows_of_their_own(self, row: list[str], lines: list[str]) -> bool:
        """Says whether every line has all columns, and the same kinds of value beside the text."""
        rows = [line.rstrip("\r\n").split(self._delimiter) for line in lines if line.strip()]
        if self._width == 1 or any(len(cells) != self._width for cells in rows):
            return False
        joined = next((n for n, cell in enumerate(row) if "\n" in cell or "\r" in cell), None)
        shapes = {
            tuple(
                cell.startswith(" ") if n == joined else _kind(cell) for n, cell in enumerate(cells)
            )
            for cells in rows
        }
        return len(shapes) == 1

    def explain(self, problem: str, lines: list[str], line: int) -> UnreadableFile:
        """Turns an error of the `csv` module into one that names the likely setting."""
        if "field limit" in problem:
            return UnreadableFile(f"{TOO_LARGE} Or a quote is never closed.", line)
        if not self._spec.settings.escape and lines and '\\"' in lines[0] + lines[-1]:
            return self._escape_error(line)
        suggestion: dict[str, object] = {}
        if "end of data" in problem:
            problem = "a quote is never closed, so the file may be cut off"
        elif "new-line" in problem:
            problem = "a carriage return stands outside quotes"
        elif "expected after" in problem:
            problem = "text follows a closing quote"
            if self._delimiter == "\t":
                suggestion = {"quoting": False}
        remedy = "Mend it, or set `quoting: false` if quotes are text."
        return UnreadableFile(f"not valid CSV: {problem}. {remedy}", line, suggestion)

    def _escape_error(self, line: int, more: str = "") -> UnreadableFile:
        cause = f"not valid CSV: its quotes seem to be escaped with backslashes. {_SET_ESCAPE}"
        return UnreadableFile(cause + more, line, {"escape": "backslash"})


def _kind(cell: str) -> str:
    if NUMBER.fullmatch(cell.strip()):
        return "number"
    if not cell.strip():
        return "empty"
    return "words" if " " in cell or '"' in cell else "word"
