"""Drops documents that are empty or hold only white space."""

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import blank_rows
from tokenmill.steps.step import Step


class BlankStep(Step):
    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        return batch.drop(dict.fromkeys(blank_rows(batch.texts), "empty"))
