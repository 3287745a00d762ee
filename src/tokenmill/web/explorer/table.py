"""A version's table of documents as the explorer asks for it: filtered, ordered and by the row."""

import bisect
import itertools
import math
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar, cast

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.corpus.attributes import ORIGIN_PREFIX
from tokenmill.corpus.texts import Texts
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest, ShardRecord
from tokenmill.display import quoted
from tokenmill.errors import DatasetError, MissingError, UsageError
from tokenmill.manage.decoding import parts_of, tokens_of
from tokenmill.manage.documents import GROUP_ROWS, SCHEMA, VersionDocuments
from tokenmill.manage.query import Database, Version, identifier, open_database
from tokenmill.manage.recorded import recorded_redactions, source_settings
from tokenmill.manage.work_files import DocumentTable
from tokenmill.steps.exclude.takedowns import comparable
from tokenmill.steps.redact import redacted
from tokenmill.tokenizer.chat import HEADING, HEADING_MARK, TYPED_MARK
from tokenmill.web.funnel import step_of

MEMORY_LIMIT = "300MB"  # Past this, a query uses the disk.
EXCLUDED = "excluded"  # Of such a document, only the place is shown.
PUBLISHED, ANY_REASON = "published", "dropped"  # These stand beside the reasons in a filter.
KEY = '(("origin:table"::BIGINT << 32) + "origin:place")'
SIMILARITY = '"origin:similarity"'

T = TypeVar("T")
Operator = Literal["==", "!=", "<", "<=", ">", ">="]


class Sql(NamedTuple):
    """A condition. Whatever a user has typed is among its values, and never in its text."""

    text: str = "true"
    values: tuple[Any, ...] = ()


def all_of(conditions: Iterable[Sql]) -> Sql:
    found = list(conditions)
    text = " AND ".join(f"({condition.text})" for condition in found) or "true"
    return Sql(text, tuple(value for condition in found for value in condition.values))


NOT_EXCLUDED = Sql(f"dropped IS DISTINCT FROM '{EXCLUDED}'")


def as_number(attribute: str) -> str:
    """A cell of CSV is stored as text. DuckDB would take NaN for the greatest number."""
    return f"nullif(TRY_CAST({identifier(attribute)} AS DOUBLE), 'nan'::DOUBLE)"


def comparison(attribute: str, op: str, value: Any) -> Sql:
    """Tests an attribute as `where` does, except that a null gives a null."""
    values = value if isinstance(value, list) else [value]
    if type(values[0]) in (int, float):
        column = as_number(attribute)
    else:
        column = f"{identifier(attribute)}::VARCHAR"
        values = [str(own).lower() if isinstance(own, bool) else own for own in values]
    return Sql(f"{column} {op} ({', '.join('?' * len(values))})", tuple(values))


@dataclass(frozen=True)
class Filter:
    """Which documents a page is about. Its fields are those of the page's address."""

    source: str = ""
    split: str = ""
    bucket: int | None = None  # Its number among the source's.
    reason: str = ""  # A reason, a step, PUBLISHED or ANY_REASON.
    edited: bool = False
    attribute: str = ""
    op: Operator = "=="
    value: str = ""
    name: str = ""  # A part of an id or a URL, or a SHA-256.


class TableFile(NamedTuple):
    source: str
    stored: DocumentTable | None
    split: str | None = None  # The last three are those of its shard, if it has one.
    shard: int = 0
    first_document: int = 0


class Row(NamedTuple):
    key: int  # The number of its file, and its place there.
    file: TableFile
    columns: dict[str, Any]

    @property
    def is_kept(self) -> bool:
        return self.columns["dropped"] is None

    @property
    def is_excluded(self) -> bool:
        return bool(self.columns["dropped"] == EXCLUDED)

    @property
    def document(self) -> int:
        return self.file.first_document + int(self.columns["origin:number"])

    @property
    def attributes(self) -> dict[str, Any]:
        own = () if self.is_excluded else self.columns.items()
        return {name: v for name, v in own if name not in SCHEMA.names and v is not None}


def key_of(file: int, place: int) -> int:
    return (file << 32) + place


def keys_between(first: int, last: int) -> Sql:
    """Spells the range so that DuckDB skips the files and the row groups outside it."""
    (low, start), (high, stop) = divmod(first, 1 << 32), divmod(last, 1 << 32)
    if low == high:
        return Sql(f'"origin:table" = {low} AND "origin:place" BETWEEN {start} AND {stop}')
    return Sql(f'"origin:table" BETWEEN {low} AND {high} AND {KEY} BETWEEN {first} AND {last}')


class VersionTable:
    def __init__(self, folder: str, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self.documents = VersionDocuments(folder, manifest)
        self.streams = {stream.split: stream for stream in self.documents.streams()}
        self._redactions = {s.name: recorded_redactions(manifest, s.name) for s in manifest.sources}
        self._remembered: dict[tuple[Any, ...], Any] = {}
        self._opening, self._opened = threading.Lock(), list[Database]()

    def remembered(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Calls `function(self, *arguments)` once, since a version never changes."""
        if (function, *arguments) not in self._remembered:
            self._remembered[function, *arguments] = function(self, *arguments)
        return cast(T, self._remembered[function, *arguments])

    @property
    def is_whole(self) -> bool:
        """Without the store's work files, it has only the published documents."""
        return self.documents.stored is not None

    @cached_property
    def files(self) -> list[TableFile]:
        if not (stored := self.documents.stored):
            return [
                TableFile(shard.source, None, split, number, stream.document_starts[number])
                for split, stream in self.streams.items()
                for number, shard in enumerate(stream.shards)
            ]
        found = []
        for table in stored.tables:
            first = table.first_document
            starts = self.streams[table.split].document_starts if table.split else []
            found.append(
                TableFile(
                    table.source, table, table.split, bisect.bisect_left(starts, first), first
                )
            )
        return found

    def shard_of(self, file: TableFile) -> ShardRecord | None:
        return self.streams[file.split].shards[file.shard] if file.split else None

    @cached_property
    def file_of_shard(self) -> dict[tuple[str | None, ShardRecord | None], int]:
        return {(file.split, self.shard_of(file)): n for n, file in enumerate(self.files)}

    @property
    def _database(self) -> Database:
        with self._opening:
            if not self._opened:
                stack, versions = ExitStack(), {"documents": Version(self.folder, self.manifest)}
                weakref.finalize(self, stack.close)  # A page may outlast its place in the cache.
                self._opened.append(
                    stack.enter_context(open_database(versions, False, MEMORY_LIMIT))
                )
        return self._opened[0]

    def select(self, what: str, where: Sql, rest: str = "", values: Sequence[Any] = ()) -> pa.Table:
        """`values` are those of `what`."""
        sql = f"SELECT {what} FROM documents_rows WHERE {where.text} {rest}"
        try:
            with self._database.connection.cursor() as cursor:
                return cursor.sql(sql, params=[*values, *where.values]).to_arrow_table()
        except duckdb.Error as error:
            raise DatasetError(
                f"The table of documents cannot be read: {error}. Build the dataset again."
            ) from None

    def _parquet(self, number: int) -> pq.ParquetFile:
        return pq.ParquetFile(self._database.paths["documents"][number])

    @cached_property
    def sizes(self) -> list[int]:
        return [self._parquet(number).metadata.num_rows for number in range(len(self.files))]

    @cached_property
    def _columns_by_source(self) -> dict[str, dict[str, pa.DataType]]:
        found: dict[str, dict[str, pa.DataType]] = {s.name: {} for s in self.manifest.sources}
        for number, file in enumerate(self.files):
            found[file.source] |= {f.name: f.type for f in self._parquet(number).schema_arrow}
        return found

    def attributes(self, source: str = "") -> list[str]:
        """Names those of one source, or of any."""
        own = (names for name, names in self._columns_by_source.items() if source in ("", name))
        names = {name for some in own for name in some if not name.startswith(ORIGIN_PREFIX)}
        return sorted(names - set(SCHEMA.names)) + ["bytes"] * self.is_whole

    def is_number(self, attribute: str, source: str = "") -> bool:
        found = self._columns_by_source.items()
        kinds = {own[attribute] for name, own in found if source in ("", name) and attribute in own}
        if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
            return True
        column = f"{identifier(attribute)}::VARCHAR"
        some = all_of([self.matching(Filter(source)), Sql(f"trim({column}) != ''")])
        numbers = self.select(f"TRY_CAST({column} AS DOUBLE)", some, "LIMIT 1000").column(0)
        return len(numbers) > 0 and not numbers.null_count

    def require_attribute(self, attribute: str, source: str = "") -> None:
        if attribute not in [*self.attributes(source), "tokens"]:
            raise UsageError(
                f"No document here has the attribute {quoted(attribute)}. Pick another."
            )

    def files_for(self, wanted: Filter) -> list[int]:
        def is_wanted(file: TableFile) -> bool:
            shard = self.shard_of(file)
            if wanted.bucket is not None and not (shard and shard.bucket == wanted.bucket):
                return False
            if wanted.reason == PUBLISHED and not shard:
                return False
            has_dropped = file.stored and file.stored.has_dropped
            if wanted.reason not in ("", PUBLISHED) and not has_dropped:
                return False
            return wanted.source in ("", file.source) and wanted.split in ("", file.split)

        return [number for number, file in enumerate(self.files) if is_wanted(file)]

    def matching(self, wanted: Filter) -> Sql:
        return all_of(self._conditions(wanted))

    def _conditions(self, wanted: Filter) -> Iterator[Sql]:
        if len(numbers := self.files_for(wanted)) < len(self.files):
            yield Sql(f'"origin:table" IN ({", ".join(map(str, numbers))})' if numbers else "false")
        if wanted.reason == PUBLISHED or wanted.split or wanted.bucket is not None:
            yield Sql("dropped IS NULL")
        if wanted.reason == ANY_REASON:
            yield Sql("dropped IS NOT NULL")
        elif wanted.reason not in ("", PUBLISHED):
            reasons = {reason for source in self.manifest.sources for reason in source.dropped}
            own = [reason for reason in reasons if step_of(reason) == wanted.reason]
            yield comparison("dropped", "in", [wanted.reason, *own])
        if wanted.edited:
            yield Sql('"origin:text" != "origin:identity"')
        if wanted.attribute and wanted.value:
            self.require_attribute(wanted.attribute)
            is_number = self.is_number(wanted.attribute, wanted.source)
            value = _number_in(wanted) if is_number else wanted.value
            yield all_of([comparison(wanted.attribute, wanted.op, value), NOT_EXCLUDED])
        if name := wanted.name.strip():
            yield all_of([self._named(name), NOT_EXCLUDED])

    def _named(self, name: str) -> Sql:
        if re.fullmatch("[0-9a-fA-F]{64}", name) and self.is_whole:
            by_id = self.select("1", Sql("id = ?", (name,)), "LIMIT 1")
            if not len(by_id):
                return Sql('"origin:identity" = ? AND sha256 = ?', hash_values(bytes.fromhex(name)))
        steps = [step for own in self._redactions.values() for step in own]
        parts = {
            name,
            *(comparable(own).removeprefix("//") for own in (name, redacted(name, steps))),
        }
        urls = (own for own in self.attributes() if re.fullmatch(r"(?i)(.*\.)?ur[il]", own))
        columns = map(identifier, ["id", "origin:member", *urls])
        pairs = list(itertools.product(columns, sorted(filter(None, parts))))
        text = " OR ".join(f"contains({column}::VARCHAR, ?)" for column, _ in pairs)
        return Sql(text, tuple(part for _, part in pairs))

    def first_rows(self, where: Sql, order: str, limit: int, offset: int = 0) -> list[Row]:
        rest = f"ORDER BY {order} NULLS LAST, key LIMIT {limit} OFFSET {offset}"
        return self.rows(self.select(f"{KEY} AS key", where, rest)["key"].to_pylist())

    def page(self, where: Sql, order: str, limit: int, offset: int) -> tuple[int, list[Row]]:
        """Counts the rows that match, and returns some. Without an order, any offset is quick."""
        what = f"{KEY} // {GROUP_ROWS} AS part, count(*) AS size"
        counts = self.select(what, where, "GROUP BY part ORDER BY part")
        starts = np.append(0, counts["size"].to_numpy().cumsum())
        if offset >= (total := int(starts[-1])):
            return total, []
        if not order:
            ends = starts.searchsorted([offset, min(total, offset + limit) - 1], "right") - 1
            first, last = counts["part"].take(ends).to_pylist()
            where = all_of([where, keys_between(first * GROUP_ROWS, (last + 1) * GROUP_ROWS - 1)])
            offset -= int(starts[ends[0]])
        return total, self.first_rows(where, order or "key", limit, offset)

    def rows(self, keys: Sequence[int]) -> list[Row]:
        found = {}
        for group, own in itertools.groupby(sorted(keys), lambda key: key // GROUP_ROWS):
            (number, start), some = divmod(group * GROUP_ROWS, 1 << 32), list(own)
            if not (0 <= number < len(self.files) and some[-1] % (1 << 32) < self.sizes[number]):
                raise MissingError("This version has no such document. Find it under Documents.")
            stored = self._parquet(number).read_row_group(start // GROUP_ROWS)
            for key in some:
                (columns,) = stored.slice(key % GROUP_ROWS, 1).to_pylist()
                found[key] = Row(key, self.files[number], columns)
        return [found[key] for key in keys]

    def texts(self, number: int, rows: pa.Table) -> Iterator[Texts]:
        """Yields the text of some rows of a file, as the steps left it and not yet redacted."""
        if (file := self.files[number]).stored:
            yield from self.documents.read_texts(file.stored, rows)
            return
        stream, wanted = self.streams[file.split or ""], rows["origin:number"].to_numpy()
        for part in parts_of(stream, file.shard):
            if len(own := wanted[slice(*wanted.searchsorted(part))]):
                yield self._decoded(stream, file, int(own[0]), int(own[-1]) + 1).take(own - own[0])

    def _decoded(self, stream: TokenStream, file: TableFile, start: int, stop: int) -> Texts:
        tokens = tokens_of(stream, file.shard, (start, stop))
        return self.documents.decoder.texts(file.source, *tokens)

    def raw_text(self, row: Row) -> bytes:
        names = "origin:block", "origin:row", "origin:number"
        place = pa.table({name: np.array([row.columns[name] or 0]) for name in names})
        return bytes(next(self.texts(row.key >> 32, place))[0].as_py())

    def shown(self, source: str, text: bytes) -> str:
        """All text that a page takes from the work files passes through here."""
        shown = redacted(text.decode(errors="replace"), self._redactions[source])
        if "chat" in source_settings(self.manifest, source):
            return HEADING.sub(r"\n[\1]\n", f"\n{shown}")[1:].replace(TYPED_MARK, HEADING_MARK)
        return shown

    def text(self, row: Row) -> str:
        return "" if row.is_excluded else self.shown(row.file.source, self.raw_text(row))


def hash_values(sha256: bytes) -> tuple[int, bytes]:
    """Returns the values of `origin:identity` and `sha256`."""
    return int.from_bytes(sha256[4:8]), sha256


def _number_in(wanted: Filter) -> float:
    try:
        if not math.isnan(number := float(wanted.value)):
            return number
    except ValueError:
        pass
    raise UsageError(
        f"{quoted(wanted.attribute)} holds numbers, and {quoted(wanted.value)} is none. Type one."
    )
