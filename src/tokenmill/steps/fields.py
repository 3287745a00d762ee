"""The keys of a source that keep fields of its records: `id_field` and `attributes`."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field, create_model

from tokenmill.corpus.attributes import ID, as_attribute, as_published, checked_name
from tokenmill.corpus.batch import DocumentBatch, column_of, flags
from tokenmill.corpus.fields import SURROGATE, Absent, as_text, field_values
from tokenmill.corpus.ledger import bad
from tokenmill.display import quoted
from tokenmill.settings import Section, Text
from tokenmill.steps.step import AttributeName, AttributeTypes, Decision, Step

_LONGEST_ID = 8192
DOMAIN = "domain"
_HOST = (
    r"^[a-z][a-z0-9+.-]*://(?:[^/?#]*@)?(?:www\.)?(?P<host>\[[^\]/]*\]|[^/?#:\s]+?)\.?(?:[:/?#]|$)"
)


class Identify(Step):
    name = "id_field"
    place = "source"

    id_field: Text | None = None
    """A field, such as a URL, to keep with each document's origin."""

    def reads(self) -> list[str]:
        return [column_of(self.id_field or "")]

    def gives(self) -> AttributeTypes:
        return {ID: str}

    def attributes_in(self, measures: DocumentBatch) -> Mapping[str, pa.Array]:
        column = measures.column(0)
        if column.type == pa.large_string():
            return {ID: as_attribute(column)}
        texts = (None if isinstance(v, Absent) else as_text(v) for v in field_values(column))
        return {ID: pa.array([t and SURROGATE.sub("\ufffd", t) for t in texts], pa.large_string())}

    def decide(self, measures: DocumentBatch) -> Decision:
        ids, column = self.attributes_in(measures)[ID], measures.column(0)
        rows = np.flatnonzero(flags(pc.greater(pc.utf8_length(ids), _LONGEST_ID))).tolist()
        without = np.flatnonzero(flags(ids.is_null()))
        values = field_values(column.take(without))
        rows += [row for row, v in zip(without.tolist(), values, strict=True) if v is not None]
        why = f"its id is not one value of up to {_LONGEST_ID:,} characters. Correct `id_field`."
        return Decision(bad_records=dict.fromkeys(rows, bad("invalid_id", why)))


# A class statement cannot have a field named `as`.
_RENAMING: dict[str, Any] = {
    "field": (Text, Field(description="The field; a.b for a nested one.")),
    "as": (AttributeName, Field(description="The attribute's name.")),
}
RenamedField: type[Section] = create_model(
    "RenamedField",
    __base__=Section,
    __doc__="A field that is kept under another name.",
    __module__=__name__,
    **_RENAMING,
)


def _names_of(entries: list[Any]) -> dict[str, str]:
    """Returns the field that each attribute comes from."""
    return dict((e, e) if isinstance(e, str) else (getattr(e, "as"), e.field) for e in entries)


def _checked(entries: list[Any]) -> list[Any]:
    for name in (entry for entry in entries if isinstance(entry, str)):
        try:
            checked_name(name)
        except ValueError as error:
            remedy = "set id_field" if name == ID else f"write {{field: {name}, as: its_{name}}}"
            raise ValueError(f"{error}: {remedy}") from None
    names = [name.lower() for entry in entries for name in _names_of([entry])]
    for name in (name for name in names if names.count(name) > 1):
        raise ValueError(f"two attributes are named {quoted(name)}. Keep one")
    return entries


class KeepFields(Step):
    name = "attributes"
    place = "source"
    allows_missing_fields = True

    attributes: Annotated[
        list[Text | RenamedField],  # type: ignore[valid-type]
        Field(max_length=1000),
        AfterValidator(_checked),
    ] = Field(default=[])
    """The fields to keep as attributes of each document. A URL also gives `domain`."""

    @property
    def fields(self) -> dict[str, str]:
        return _names_of(self.attributes)

    @property
    def _url(self) -> str | None:
        """Names the attribute that gives the domain, unless the record has one of its own."""
        urls = (name for name in self.fields if name.rpartition(".")[2].lower() in ("url", "uri"))
        return None if DOMAIN in map(str.lower, self.fields) else next(urls, None)

    def reads(self) -> list[str]:
        return list(dict.fromkeys(map(column_of, self.fields.values())))

    def gives(self) -> AttributeTypes:
        return dict.fromkeys(self.fields) | ({DOMAIN: str} if self._url else {})

    def attributes_in(self, measures: DocumentBatch) -> Mapping[str, pa.Array]:
        found = {name: as_attribute(measures[column_of(f)]) for name, f in self.fields.items()}
        if self._url:
            urls = pc.utf8_lower(as_published(found[self._url]).cast(pa.large_string()))
            found[DOMAIN] = pc.struct_field(pc.extract_regex(urls, _HOST), "host")
        return found
