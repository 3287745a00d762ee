"""Makes each document's text out of several fields."""

import string
from typing import Annotated, Any, Self

from pydantic import AfterValidator

from tokenmill.display import quoted
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import as_text
from tokenmill.documents.ledger import BAD
from tokenmill.documents.texts import texts_of
from tokenmill.readers.spec import ReadSettings
from tokenmill.settings import Text
from tokenmill.steps.step import Step


def _parts(template: str) -> list[tuple[str, str | None]]:
    """Returns each piece of plain text with the name of the field after it, if there is one."""
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError:
        raise ValueError("its braces do not pair up. Write {{ and }} for plain ones") from None
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise ValueError("put only a field's name between braces, as in {title}")
    if all(name is None for _, name, _, _ in parsed):
        raise ValueError("name at least one field, as in {title}")
    return [(plain, name) for plain, name, _, _ in parsed]


def _checked(template: str) -> str:
    _parts(template)
    return template


def _spelled(value: Any, separator: str) -> str | None:
    """Spells out a value, or a list of them without its nulls. Returns None for anything else."""
    if not isinstance(value, list):
        return as_text(value)
    items = [as_text(item) for item in value if item is not None]
    return None if None in items else separator.join(item or "" for item in items)


class TemplateStep(Step):
    makes_text = True

    template: Annotated[Text, AfterValidator(_checked)] | None = None
    """The text, with the names of fields in braces. It takes the place of text_field."""

    _separator: str = "\n"

    @classmethod
    def for_source(cls, source: ReadSettings) -> Self | None:
        if (step := super().for_source(source)) and source.list_separator is not None:
            step._separator = source.list_separator
        return step

    def wanted_fields(self) -> list[str]:
        return [name for _, name in _parts(self.template or "") if name]

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        parts, names = _parts(self.template or ""), self.wanted_fields()
        separator = self._separator
        texts, reasons, causes, notices = [], {}, {}, list(batch.notices)
        for row in range(len(batch)):
            values = {name: _spelled(batch.fields[name][row], separator) for name in names}
            lacking = [name for name in names if values[name] is None]
            if nested := [name for name in lacking if batch.fields[name][row] is not None]:
                reasons[row] = BAD
                causes[row] = (
                    f"{quoted(nested[0])} is an object or a list of them. In `template`, name a "
                    "field inside it, as in {choices.text}."
                )
            elif not any(value and not value.isspace() for value in values.values()):
                reasons[row] = "empty"
            elif lacking:
                notices.append((int(batch.positions[row]), "null_in_template"))
            text = "".join(plain + ((values[name] or "") if name else "") for plain, name in parts)
            texts.append(text.encode(errors="surrogatepass"))
        return batch.replace(texts=texts_of(texts), notices=notices).drop(reasons, causes)
