"""Repairs text that was decoded with the wrong encoding, such as "cafÃ©"."""

import importlib.metadata
import re

from msgspec import structs

from tokenmill.corpus.batch import TEXT, DocumentBatch
from tokenmill.corpus.texts import matching_rows, with_replaced
from tokenmill.steps.step import FetchFile, Measures, Step, StepFile

_LINE = re.compile(r"[^\n]{1,100000}")  # ftfy's time grows faster than a line's length.


class FixMojibake(Step):
    """Repairs text that was decoded with the wrong encoding, with ftfy. It changes nothing else."""

    name = "fix_mojibake"
    holds_gil = True
    meaning = "Repairing its encoding left no text."
    only_edits = True

    def find_file(self, fetch: FetchFile) -> StepFile:
        version = importlib.metadata.version("ftfy")
        return structs.replace(StepFile.of(b""), imports={"ftfy": version})

    def writes(self) -> list[str]:
        return [TEXT]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        import ftfy

        def fixed(line: re.Match[str]) -> str:
            return line[0] if line[0].isascii() else ftfy.fix_encoding(line[0])

        texts, edits = batch[TEXT], {}
        for row in matching_rows(texts, r"[^\x00-\x7f]"):
            edits[row] = _LINE.sub(fixed, texts[row].as_py().decode()).encode(errors="replace")
        return {TEXT: with_replaced(texts, edits)}
