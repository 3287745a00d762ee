"""Reads Dolma's attributes, which lie beside the documents.

For documents/PATH, each folder attributes/SET/ has a PATH whose lines are in the same order. An
attribute is a list of spans of the text, each with a score.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any, NamedTuple

import pyarrow as pa

from tokenmill import storage
from tokenmill.corpus.batch import TEXT, DocumentBatch, column_of, drop_record
from tokenmill.corpus.fields import Absent, as_text, field_column, field_values
from tokenmill.dataset.hashing import canonical
from tokenmill.display import quoted, redact
from tokenmill.errors import InputError
from tokenmill.sources.formats.stream import ByteStream
from tokenmill.sources.listing import AttributeSet, Listing, SourceFile, identity_of, login_of
from tokenmill.sources.reading import DocumentReader, describe_bad_record
from tokenmill.sources.records import DocumentSettings
from tokenmill.steps.fields import KeepFields
from tokenmill.steps.listed import SourceSteps
from tokenmill.steps.running import fields_read_by
from tokenmill.storage import FileInfo, access, urls

ID_FIELD = "id"
_SAMPLED_LINES = 1000


class SideFile(NamedTuple):
    name: str
    url: str
    size: int
    stream: ByteStream


def with_steps(listing: Listing, steps: SourceSteps) -> Listing:
    """Gives a listing its steps, and the files beside its own from which they take attributes."""
    wanted = list(KeepFields.taken_from(listing.source).fields.values())
    sets = list(_attribute_sets(listing, wanted)) if wanted else []
    return listing._replace(steps=steps, attribute_sets=sets)


def own_fields(listing: Listing) -> list[str]:
    """Names the fields to read from a source's own files."""
    beside = {name for found in listing.attribute_sets for name in found.names}
    fields = {*fields_read_by(listing.steps.in_order()), *[ID_FIELD] * bool(beside)}
    return sorted(fields - beside)


def _without_suffixes(path: str) -> str:
    for suffix in (".gz", ".zst", ".zstd", ".jsonl", ".json", ".parquet"):
        path = path.removesuffix(suffix)
    return path


def _attribute_sets(listing: Listing, wanted: list[str]) -> Iterator[AttributeSet]:
    login = login_of(listing.source)
    places = {file.name: file.info.url.rpartition("/documents/") for file in listing.files}
    beside: dict[str, dict[tuple[str, str], FileInfo]] = {}
    for root in {root for root, found, _ in places.values() if found and not urls.is_web(root)}:
        for name, listed in storage.walk(f"{root}/attributes", login).items():
            folder, _, path = name.partition("/")
            beside.setdefault(folder, {})[root, _without_suffixes(path)] = listed
    for folder, infos in sorted(beside.items()):
        files = {}
        for name, (root, _, path) in places.items():
            if info := infos.get((root, _without_suffixes(path))):
                identity = identity_of(info, canonical(login).decode())
                files[name] = SourceFile(f"attributes/{folder}/{path}", info, identity, None, None)
        access.require("SOURCES", *(file.info.url for file in files.values()))
        seen = _names_in(listing, next(iter(files.values()))) if files and wanted else set()
        if names := [name for name in wanted if name in seen or name.startswith(f"{folder}__")]:
            for name in (name for name in places if name not in files):
                raise InputError(
                    f"Source {quoted(listing.source.label)} keeps {quoted(names[0])}, but "
                    f"attributes/{folder} has no file for {name}. Run its tagger on that file, or "
                    "narrow the source's path."
                )
            wanted = [name for name in wanted if name not in names]
            yield AttributeSet(names, files)


def side_file(listing: Listing, file: SourceFile) -> SideFile:
    """Opens a file that has not been fetched."""
    stream = ByteStream(storage.stream(file.info, login_of(listing.source)))
    return SideFile(file.name, redact(file.info.url), file.info.size or 1, stream)


def _names_in(listing: Listing, file: SourceFile) -> set[str]:
    lines = _lines(listing.source.label, side_file(listing, file))
    return {name for _, _, found in itertools.islice(lines, _SAMPLED_LINES) for name in found}


def _lines(source: str, file: SideFile) -> Iterator[tuple[int, str, dict[str, Any]]]:
    """Yields each line's number, id and attributes."""
    settings = DocumentSettings(name=source, format="json", template=f"{{{ID_FIELD}}}")
    reader = DocumentReader(settings, True, ["attributes"])
    with closing(reader.read(file.stream, file.name, file.url, file.size, 0)) as parts:
        for batch in reader.batches(parts):
            values = field_values(batch[column_of("attributes")])
            rows = zip(batch["record"].to_pylist(), batch[TEXT].to_pylist(), values, strict=True)
            for row, (number, text, found) in enumerate(rows):
                if not batch["problem"][row].is_valid:
                    yield number, text.decode(), found if isinstance(found, dict) else {}
                else:
                    drop = drop_record(batch, row)
                    raise InputError(describe_bad_record(source, file.name, file.url, drop))


def _score(spans: Any) -> Any:
    """Returns the score of one span, or the mean of several by their lengths."""
    try:
        if len(spans) == 1:
            ((_, _, score),) = spans
            return score
        sizes = [max(1, stop - start) for start, stop, _ in spans]
        total = sum(size * span[2] for size, span in zip(sizes, spans, strict=True))
        return total / sum(sizes) if spans else None
    except (TypeError, ValueError):  # It is a plain value.
        return spans


def columns_beside(
    source: str,
    records: DocumentBatch,
    names: Sequence[str],
    open_file: Callable[[int], AbstractContextManager[SideFile]],
) -> dict[str, pa.Array]:
    """Returns some attributes as fields, given the origins and the ids of records in order."""
    ids = field_values(records[column_of(ID_FIELD)])
    rows = zip(records["file"].to_pylist(), records["record"].to_pylist(), ids, strict=True)
    columns: dict[str, list[Any]] = {name: [] for name in names}
    for number, own in itertools.groupby(rows, lambda row: row[0]):
        with open_file(number) as file:
            lines, line = _lines(source, file), None
            for _, record, id_ in own:
                wanted = None if isinstance(id_, Absent) else as_text(id_)
                # A blank line in either file shifts the numbers, so the ids count first.
                follows, line = line is not None, next(lines, None)
                while line and line[0] < record and not (follows and line[1] == wanted):
                    follows, line = False, next(lines, None)
                has_id = wanted is not None
                if line is None or (line[1] != wanted if has_id else line[0] != record):
                    found = f"the id {quoted(line[1])}" if line else "nothing"
                    raise InputError(
                        f"{file.name}, line {record:,}: it has {found}, where the documents have "
                        f"{quoted(str(id_)) if has_id else 'a record'}. Run its tagger again. The "
                        f"file is {file.url}, in source {quoted(source)}."
                    )
                for name, column in columns.items():
                    column.append(_score(line[2].get(name)))
    return {column_of(name): field_column(values) for name, values in columns.items()}
