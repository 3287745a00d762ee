"""Shows a dataset in a notebook."""

from collections.abc import Iterable
from contextlib import suppress
from html import escape
from typing import TYPE_CHECKING

from tokenmill.display import printable, record_location
from tokenmill.errors import TokenmillError
from tokenmill.format import summary
from tokenmill.format.manifest import Manifest

if TYPE_CHECKING:
    from tokenmill.loader.dataset import Dataset

_SHOWN_SOURCES = 5
_SHOWN_TOKENS = 120


def as_text(text: str) -> str:
    """Escapes text. Inside `code`, a notebook does not take dollar signs for mathematics either."""
    return f'<code style="white-space: pre-wrap">{escape(printable(text))}</code>'


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{as_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def summary_html(manifest: Manifest) -> str:
    tables = (
        f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>"
        for header, rows in summary.tables(manifest)
    )
    return "".join(tables) + f"<p>Tokenizer: {as_text(summary.tokenizer_line(manifest))}</p>"


def dataset_html(dataset: "Dataset", manifest: Manifest) -> str:
    parts = [f"<p><b>{as_text(dataset.name)}</b>, version {dataset.version[:12]}</p>"]
    parts.append(summary_html(manifest))
    with suppress(TokenmillError):  # A training image may be unable to decode.
        for name in dataset["train"].sources[:_SHOWN_SOURCES]:
            source = dataset["train"].source(name)
            origin, (_, stop) = source.origin(0), source.document_span(0)
            text = dataset.tokenizer.decode(source.tokens(0, min(stop, _SHOWN_TOKENS)))
            where = f"{name}: {record_location(origin.file, origin.member, origin.record)}"
            more = " …" if stop > _SHOWN_TOKENS else ""
            parts.append(f"<p><b>{as_text(where)}</b><br>{as_text(text)}{more}</p>")
    return f"<div>{''.join(parts)}</div>"
