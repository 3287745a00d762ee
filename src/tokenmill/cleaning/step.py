"""What every cleaning step offers."""

import io
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, ClassVar, NamedTuple

from msgspec import Struct

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import Texts
from tokenmill.format.hashing import sha256
from tokenmill.settings import Section
from tokenmill.store.store import Blob, Store


class StepFile(Struct, frozen=True):
    """A step's model or code. A small one travels with the job, and a large one is in the store."""

    sha256: str
    content: bytes = b""
    stored: tuple[Store, Blob] | None = None
    # Code has the files listed for it, each under its key and then its path in the folder.
    listed: "dict[str, dict[str, StepFile]]" = {}
    imports: dict[str, str] = {}  # Each module that code imports has its version or its hash.

    @classmethod
    def of(cls, content: bytes) -> "StepFile":
        return cls(sha256(content), content)

    def listed_hashes(self) -> dict[str, dict[str, str]]:
        return {
            key: {path: file.sha256 for path, file in files.items()}
            for key, files in self.listed.items()
        }

    def open(self) -> BinaryIO:
        return self.stored[0].open(self.stored[1]) if self.stored else io.BytesIO(self.content)


# It copies the file at a location into the store.
FetchFile = Callable[[str], StepFile]


class Judgement(NamedTuple):
    """What a step makes of a batch. Documents are given by their rows."""

    drops: Mapping[int, str] = {}  # Each has its rule, which is empty if the step has only one.
    texts: Texts | None = None  # If it changes any text, this has every row.
    notices: Mapping[int, list[str]] = {}  # These things are counted, and drop nothing.
    explain: Callable[[int], str] = lambda row: ""  # It says why a row was dropped.


class StepFailure(Exception):
    """A step cannot go on with the document in this row."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class CleaningStep(Section):
    """Its fields are its settings. Its verdict on a document depends on that document alone."""

    name: ClassVar[str]
    meaning: ClassVar[str]  # The report says this of a document that it has dropped.
    # What a slow step gives is stored, so that changing a later step does not run it again.
    is_slow: ClassVar[bool] = False
    # Such a step drops nothing, and so can edit each message of a chat by itself.
    edits_text: ClassVar[bool] = False
    # A recipe may give a value of this type in place of the settings, which a validator expands.
    short_form: ClassVar[Any] = None
    # Raise this whenever the same settings would give another result.
    revision: ClassVar[int] = 1

    @property
    def title(self) -> str:
        """Its drops are counted under this."""
        return self.name

    def wanted_fields(self) -> list[str]:
        """Names the fields that it needs beside the text."""
        return []

    def find_file(self, fetch: FetchFile) -> StepFile | None:
        """Returns its model or code, or raises UsageError. A build calls it before any work."""
        return None

    def settings(self) -> dict[str, Any]:
        """Returns its settings without any location."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        raise NotImplementedError
