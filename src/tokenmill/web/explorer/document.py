"""What the explorer says of one document: its place, its fate, its copies and its tokens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.ledger import BAD
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.display import record_location
from tokenmill.manage.work_files import read_examples
from tokenmill.steps.conditions import Condition
from tokenmill.steps.dedup.exact import DUPLICATE
from tokenmill.web.drops import explain, meaning_of
from tokenmill.web.explorer.differences import Differences, differences
from tokenmill.web.explorer.table import NOT_EXCLUDED, Row, Sql, VersionTable, all_of
from tokenmill.web.explorer.thresholds import Limit, recipe_limits
from tokenmill.web.figures import DecodedToken, decode_tokens
from tokenmill.web.templating import shown_value

TOKENS_ON_A_PAGE, CHARACTERS_ON_A_PAGE = 8192, 40_000
_EXCERPT = 280
_MAX_LISTED_TURNS = 2000


class Listed(NamedTuple):
    """A document as a list shows it."""

    row: Row
    title: str
    location: str
    excerpt: str


def listed(table: VersionTable, row: Row, with_excerpt: bool = True) -> Listed:
    own, source = row.columns, table.manifest.source(row.file.source)
    member = None if row.is_excluded else own["origin:member"]
    location = record_location(source.files[own["origin:file"]].path, member, own["origin:record"])
    title = "" if row.is_excluded else own["id"] or member or row.attributes.get("url")
    text = table.text(row) if with_excerpt else ""
    excerpt = " ".join(text[: 4 * _EXCERPT].split())
    is_cut = len(excerpt) > _EXCERPT or len(text) > 4 * _EXCERPT
    return Listed(row, str(title or location), location, excerpt[:_EXCERPT] + "…" * is_cut)


def broken_limit(table: VersionTable, row: Row) -> Limit | None:
    """Returns the limit on a number for which a document was dropped, if there is one."""
    for limit in recipe_limits(table, row.file.source):
        own, value = limit.threshold, row.columns.get(limit.threshold.attribute)
        if own.reason == row.columns["dropped"] and isinstance(value, int | float):
            test = Condition.model_construct(field=own.attribute, op=own.op, value=own.limit)
            if own.limit is None or not test.accepts(value):
                return limit
    return None


def why_dropped(table: VersionTable, row: Row, limit: Limit | None) -> str:
    reason, manifest = row.columns["dropped"], table.manifest
    if limit and (own := limit.threshold).limit is not None:
        value, wanted = shown_value(row.columns[own.attribute]), shown_value(own.limit)
        if own.setting:
            return f"Its {own.measure} is {value}, and {own.setting} is {wanted}."
        return f"Its {own.attribute} is {value}, which fails {own.op} {wanted}."
    file = manifest.source(row.file.source).files[row.columns["origin:file"]].path
    place = row.file.source, file, row.columns["origin:member"], row.columns["origin:record"]
    examples, why = read_examples(table.folder, manifest), ""
    if reason == BAD:
        why = f"Its problem is {row.columns['origin:problem'] or 'unknown'}."
    for example, note in zip(examples.drops, examples.notes, strict=True):
        if (example.source, example.file, example.member, example.record) == place:
            why = (not note.copy_of and explain(manifest, example, note).why) or why
    return f"{meaning_of(reason)[0]} {why}".strip()


def identity_of(table: VersionTable, row: Row) -> str | None:
    """Returns the hash that takes a document down. In a copy, only exact tokens can give one."""
    if row.columns["sha256"] or table.is_whole:
        return row.columns["sha256"].hex() if row.columns["sha256"] else None
    is_exact = table.documents.decoder.is_exact(row.file.source)
    return sha256(table.raw_text(row)) if is_exact else None


def edits_of(table: VersionTable, row: Row) -> Differences | None:
    """Compares the text as it was read with what the steps have left. Both are redacted."""
    own = row.columns
    if row.is_excluded or not row.file.stored or own["origin:text"] == own["origin:identity"]:
        return None
    before = table.shown(row.file.source, table.documents.text_as_read(row.file.stored, own))
    after = table.text(row)
    return Differences([], False) if before == after else differences(before, after)


def kept_copies(table: VersionTable, rows: list[Row]) -> list[Row | None]:
    """Finds the copy for which each near-duplicate was dropped. `group` may have taken it in."""
    wanted = [row.columns["origin:copy_of"] for row in rows]
    bits = ", ".join(str(identity % (1 << 32)) for identity in wanted)
    where = Sql(f""""origin:identity" IN ({bits}) AND dropped IS DISTINCT FROM '{DUPLICATE}'""")
    found = table.first_rows(where, "dropped IS NOT NULL", 20 * len(rows)) if rows else []
    known = {int.from_bytes((r.columns["sha256"] or b"")[:8]): r for r in reversed(found)}
    return [known.get(identity) for identity in wanted]


def exact_copy(table: VersionTable, row: Row) -> Row | None:
    """Finds a document with a duplicate's text that dedup has kept. A later step may cut that."""
    own = row.columns
    narrow = Sql(
        '"origin:text" = ? OR "origin:identity" = ?', (own["origin:text"], own["origin:identity"])
    )
    other = Sql(f"dropped IS DISTINCT FROM '{DUPLICATE}'")
    found = table.first_rows(all_of([narrow, other, NOT_EXCLUDED]), "dropped IS NOT NULL", 20)
    return next((copy for copy in found if _has_same_text(copy, row)), None)


def _has_same_text(first: Row, second: Row) -> bool:
    ways = ["sha256"], ["origin:text", "bytes"]
    return any(all(first.columns[n] == second.columns[n] for n in names) for names in ways)


class Turn(NamedTuple):
    """Consecutive tokens that are all trained on, or all not."""

    start: int
    length: int
    is_trained: bool
    tokens: Sequence[DecodedToken] = ()


def _decoded_turns(stream: TokenStream, start: int, stop: int) -> Iterator[Turn]:
    ids = stream.tokens(start, stop).tolist()
    for turn in _runs(stream.mask(start, stop)):
        own = ids[turn.start : turn.start + turn.length]
        yield turn._replace(tokens=list(decode_tokens(stream.files.tokenizer, own)))


def _runs(mask: NDArray[np.bool_]) -> list[Turn]:
    edges = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)]
    return [Turn(a, b - a, bool(mask[a])) for a, b in itertools.pairwise(edges) if a < b]


class Tokens(NamedTuple):
    """One page of a published document."""

    total: int
    trained: int
    turns: list[Turn]
    replies: list[Turn]  # Every run that is trained on, if the document has others.


def tokens_on_page(table: VersionTable, row: Row, page: int) -> Tokens:
    stream = table.streams[row.file.split or ""]
    start, stop = stream.document_span(row.document)
    first = min(stop, start + (page - 1) * TOKENS_ON_A_PAGE)
    shard = table.shard_of(row.file)
    runs = _runs(stream.mask(start, stop)) if shard and shard.mask else []
    replies = [turn for turn in runs if turn.is_trained]
    return Tokens(
        total=stop - start,
        trained=sum(turn.length for turn in replies) if runs else stop - start,
        turns=list(_decoded_turns(stream, first, min(stop, first + TOKENS_ON_A_PAGE))),
        replies=replies[:_MAX_LISTED_TURNS] if len(runs) > 1 else [],
    )
