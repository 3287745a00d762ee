"""Gives each document an id, which is published with its origin."""

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import ID, as_text
from tokenmill.documents.ledger import BAD
from tokenmill.readers.json_values import SURROGATE
from tokenmill.settings import Text
from tokenmill.steps.step import Step

_LONGEST_ID = 8192


class IdentifyStep(Step):
    id_field: Text | None = None
    """A field, such as a URL, to keep with each document's origin."""

    def wanted_fields(self) -> list[str]:
        return [self.id_field] if self.id_field else []

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        values = batch.fields[self.wanted_fields()[0]]
        ids = [text and SURROGATE.sub("\ufffd", text) for text in map(as_text, values)]
        unfit = [
            row
            for row, (value, text) in enumerate(zip(values, ids, strict=True))
            if value is not None and (text is None or len(text) > _LONGEST_ID)
        ]
        cause = f"its id is not one value of up to {_LONGEST_ID:,} characters. Correct `id_field`."
        with_ids = batch.replace(fields={**batch.fields, ID: ids})
        return with_ids.drop(dict.fromkeys(unfit, BAD), dict.fromkeys(unfit, cause))
