"""What every step offers."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, Self

from tokenmill.documents.batch import DocumentBatch
from tokenmill.readers.spec import ReadSettings
from tokenmill.settings import Section


class Step(Section):
    """A step's fields are its keys in a source. A step with no keys always runs."""

    # A step that carries anything from one batch to the next needs a file to be read in one piece.
    spans_batches: ClassVar[bool] = False
    # With a step that makes the text out of fields, a reader looks for no text of its own.
    makes_text: ClassVar[bool] = False

    @classmethod
    def for_source(cls, source: ReadSettings) -> Self | None:
        """Returns the step with a source's settings, or None if none of its keys is set."""
        step = cls.taken_from(source)
        return step if step.model_dump(exclude_defaults=True) or not cls.model_fields else None

    def wanted_fields(self) -> list[str]:
        """Names the fields that the reader must put into each batch."""
        return []

    def optional_fields(self) -> list[str]:
        """Names more such fields, which are None where a record lacks them."""
        return []

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        raise NotImplementedError

    def run(self, batches: Iterable[DocumentBatch]) -> Iterator[DocumentBatch]:
        """Processes one file. Only a step that works across batches needs to replace this."""
        return map(self.apply, batches)
