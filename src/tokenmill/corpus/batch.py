"""A batch: consecutive records of a source as named Arrow columns.

Every record is a row, and stays one when it is dropped. So the accounts follow from the columns,
and a column that is read or measured later lines up with the others.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs
from numpy.typing import NDArray

from tokenmill.corpus.fields import absent_rows, concat_columns
from tokenmill.corpus.ledger import (
    BAD,
    EXAMPLES_PER_REASON,
    JOINED,
    Drop,
    DropRecord,
    Ledger,
    bad,
    excerpt_of,
    missing_field,
)
from tokenmill.corpus.texts import with_replaced
from tokenmill.display import record_location

DocumentBatch: TypeAlias = pa.RecordBatch

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = bad(
    "too_large",
    f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB, the limit. Split it; "
    "for plain text, set `documents` on the source.",
)

TEXT = "text"
UNITS = ("", "line", "row", "record")  # What `record` counts. With "", the file is one record.
ORIGIN = pa.schema(
    {
        "file": pa.int32(),  # Counted from the first file of the job that read it.
        "member": pa.large_string(),  # The name in an archive, or a page's URL.
        "record": pa.int64(),
        "unit": pa.uint8(),
    }
)
# All of these are null for a record of which there is nothing to say.
OUTCOME = pa.schema(
    {
        "dropped": pa.large_string(),  # This and the next two are the fields of a `Drop`.
        "why": pa.large_string(),
        "problem": pa.large_string(),
        "is_unparsed": pa.bool_(),  # Its reader dropped it, so it has no fields to test.
        "notices": pa.list_(pa.string()),  # Things that are counted, and drop nothing.
    }
)
_DROP_COLUMNS = OUTCOME.names[:3]
_FIELD = "field:"


def column_of(name: str) -> str:
    """Names the column of one of a record's own fields."""
    return _FIELD + name


def fields_among(columns: Iterable[str]) -> list[str]:
    return [name.removeprefix(_FIELD) for name in columns if name.startswith(_FIELD)]


def batch_of(columns: Mapping[str, pa.Array]) -> DocumentBatch:
    """Makes a batch, with nulls in the columns of `OUTCOME` that are not given."""
    rows = len(next(iter(columns.values())))
    return pa.record_batch({f.name: pa.nulls(rows, f.type) for f in OUTCOME} | dict(columns))


def with_columns(batch: DocumentBatch, columns: Mapping[str, pa.Array]) -> DocumentBatch:
    return pa.record_batch(dict(zip(batch.column_names, batch.columns, strict=True)) | {**columns})


def concat_batches(batches: Sequence[DocumentBatch]) -> DocumentBatch:
    names = batches[0].column_names
    return pa.record_batch({name: concat_columns([b[name] for b in batches]) for name in names})


def flags(column: pa.Array) -> NDArray[np.bool_]:
    """Returns a column of booleans, in which a null is false."""
    return np.asarray(column.fill_null(False), bool)


def is_kept(batch: DocumentBatch) -> NDArray[np.bool_]:
    return flags(batch["dropped"].is_null())


def with_drops(batch: DocumentBatch, drops: Mapping[int, Drop]) -> DocumentBatch:
    """Drops some rows. A row that was dropped before gets the new reason."""
    if not drops:
        return batch
    rows = sorted(drops)
    is_listed = np.zeros(len(batch), bool)
    is_listed[rows] = True
    columns = {
        name: pc.replace_with_mask(
            batch[name], is_listed, pa.array([v or None for v in values], pa.large_string())
        )
        for name, values in zip(_DROP_COLUMNS, zip(*map(drops.get, rows), strict=True), strict=True)
    }
    return with_columns(batch, columns)


def with_drops_of_reading(batch: DocumentBatch, drops: Mapping[int, Drop]) -> DocumentBatch:
    """Drops rows that give no document, and lets go of their text, which may be unfit to store."""
    if not drops:
        return batch
    texts = with_replaced(batch[TEXT], dict.fromkeys(drops, b""))
    return with_columns(with_drops(batch, drops), {TEXT: texts})


def missing_fields(batch: DocumentBatch) -> dict[int, Drop]:
    """Returns the rows that lack one of the batch's fields, which makes them bad records."""
    return {
        row: missing_field(name, present)
        for name in reversed(fields_among(batch.column_names))
        for row, present in absent_rows(batch[column_of(name)]).items()
    }


def rows_dropped_as(batch: DocumentBatch, *reasons: str) -> NDArray[np.intp]:
    return np.flatnonzero(flags(pc.is_in(batch["dropped"], pa.array(reasons, pa.large_string()))))


def drop_record(batch: DocumentBatch, row: int) -> DropRecord:
    (found,) = batch.select([*ORIGIN.names, *_DROP_COLUMNS]).slice(row, 1).to_pylist()
    return DropRecord(
        reason=found["dropped"],
        file=found["file"],
        member=found["member"],
        record=found["record"],
        unit=UNITS[found["unit"]] or "line",
        why=found["why"] or "",
        problem=found["problem"] or "",
    )


def count_values(column: pa.Array) -> dict[str, int]:
    counts = column.drop_null().value_counts().to_pylist()
    return {entry["values"]: entry["counts"] for entry in counts}


def ledger_of(batch: DocumentBatch, text_of: Callable[[int], pa.Buffer] | None = None) -> Ledger:
    """Counts a batch's drops and notices. `text_of` gives a row's text, if the batch has none."""
    dropped = count_values(batch["dropped"])
    ledger = Ledger(dropped, count_values(batch["notices"].flatten()))
    firsts = (rows_dropped_as(batch, why)[:EXAMPLES_PER_REASON] for why in dropped if why != JOINED)
    for row in sorted(row for rows in firsts for row in rows.tolist()):
        example = drop_record(batch, row)
        if example.reason != BAD:
            text = text_of(row) if text_of else batch[TEXT][row].as_buffer()
            example = structs.replace(example, excerpt=excerpt_of(text), length=len(text) or None)
        ledger.examples.append(example)
    return ledger


def location_of(batch: DocumentBatch, row: int, file_name: str) -> str:
    found = drop_record(batch, row)
    return record_location(file_name, found.member, found.record, found.unit)
