"""Accounts for every record, from the receipts: published, or dropped for a reason."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.display import record_location
from tokenmill.format.details import DropExample, Origins
from tokenmill.format.manifest import InputFile, SourceRecord
from tokenmill.stages import blobs
from tokenmill.stages.build import Build
from tokenmill.stages.encode import Shard
from tokenmill.stages.extract import SourceText
from tokenmill.stages.extract.job import EXAMPLES_OF_A_REASON, Note, too_many_bad
from tokenmill.stages.select import Selected


class Reject(NamedTuple):
    example: DropExample
    unit: str


def _placed(text: SourceText, first_file: int, note: Note) -> Reject:
    name = text.files[first_file + note.file].name
    source = text.listing.source.label
    return Reject(
        DropExample(source, note.reason, name, note.member, note.record, note.cause), note.unit
    )


def _dropped_by_encode(store: str, sources: list[SourceText], shard: Shard) -> Iterator[Reject]:
    if shard.encoded.drops:
        origins = blobs.get_record(store, shard.plan.origins, Origins)
        for drop in shard.encoded.drops:
            note = Note(drop.reason, *origins.find(drop.document), "record", drop.cause)
            yield _placed(sources[shard.plan.source], shard.plan.first_file, note)


def rejects(store: str, sources: list[SourceText], shards: Sequence[Shard]) -> Iterator[Reject]:
    """Every bad record."""
    for text in sources:
        for first_file, done in text.jobs:
            for blob in done.result.rejects:
                for note in blobs.get_record(store, blob, list[Note]):
                    yield _placed(text, first_file, note)
    for shard in shards:
        dropped = _dropped_by_encode(store, sources, shard)
        yield from (reject for reject in dropped if reject.example.reason == "bad")


def require_few_bad(build: Build, sources: list[SourceText], shards: Sequence[Shard] = ()) -> None:
    results = [done.result for text in sources for _, done in text.jobs]
    bad = sum(result.dropped.get("bad", 0) for result in results)
    bad += sum(drop.reason == "bad" for shard in shards for drop in shard.encoded.drops)
    if bad > build.recipe.tolerated(sum(result.records for result in results)):
        raise first_bad(build.store, sources, shards, bad, build.recipe.max_bad_records)


def first_bad(
    store: str, sources: list[SourceText], shards: Sequence[Shard], count: int, allowed: object
) -> Exception:
    first, unit = next(rejects(store, sources, shards))
    where = record_location(first.file, first.member, first.record, unit)
    return too_many_bad(where, first.text, count, allowed)


def source_records(selected: Selected, shards: list[Shard]) -> list[SourceRecord]:
    records = []
    for number, text in enumerate(selected.sources):
        results = [done.result for _, done in text.jobs]
        encoded = [shard.encoded for shard in shards if shard.plan.source == number]
        dropped = Counter(selected.selection.dropped[number])
        counted = Counter(selected.selection.counted[number])
        for result in results:
            dropped.update(result.dropped)
            counted.update(result.counted)
        for shard in encoded:
            dropped.update(drop.reason for drop in shard.drops)
            counted.update(shard.counted)
        records.append(
            SourceRecord(
                text.listing.source.label,
                text.listing.revision,
                sum(result.records for result in results),
                sum(result.size for result in results),
                sum(shard.files.document_count for shard in encoded if shard.files),
                dict(sorted(dropped.items())),
                dict(sorted(counted.items())),
                [InputFile(raw.name, raw.blob.size, raw.blob.sha256) for raw in text.files],
            )
        )
    return records


def examples(store: str, selected: Selected, shards: list[Shard]) -> list[DropExample]:
    """The first few records of each source that were dropped for each reason."""
    sources = selected.sources
    found = [
        _placed(text, first_file, note).example
        for text in sources
        for first_file, done in text.jobs
        for note in done.result.examples
    ]
    for sample in selected.selection.samples:
        text = sources[sample.source]
        source, name = text.listing.source.label, text.files[sample.file].name
        number = sample.evaluation_file
        overlap = None if number is None else selected.overlaps[number].file
        found.append(
            DropExample(
                source, sample.reason, name, sample.member, sample.record, sample.text, overlap
            )
        )
    found += [r.example for shard in shards for r in _dropped_by_encode(store, sources, shard)]
    kinds: dict[object, list[DropExample]] = {}
    for example in found:
        kind = example.source, example.reason, example.evaluation_file or ""
        kinds.setdefault(kind, []).append(example)
    return [e for kind in sorted(kinds, key=str) for e in kinds[kind][:EXAMPLES_OF_A_REASON]]
