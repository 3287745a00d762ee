"""Removes white space from both ends of each document."""

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import texts_of
from tokenmill.steps.step import Step


class StripStep(Step):
    strip: bool = False
    """Remove white space from both ends of each document."""

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        stripped = [text.decode().strip().encode() for text in batch.texts.to_pylist()]
        return batch.replace(texts=texts_of(stripped))
