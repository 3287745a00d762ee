"""Brings the ledgers of all stages together, so that every record is published or dropped."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

from msgspec import structs

from tokenmill.cleaning.running import step_records
from tokenmill.documents.ledger import BAD, DropRecord, Ledger
from tokenmill.format.details import Origins
from tokenmill.format.manifest import InputFile, SourceRecord
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.examples import shown_name
from tokenmill.selectors.selector import Selection
from tokenmill.sources.corpus import ExtractedSource
from tokenmill.stages.encode import EncodedShard
from tokenmill.stages.extract import too_many_bad_records
from tokenmill.store.store import Store


def final_ledgers(store: Store, selection: Selection, shards: list[EncodedShard]) -> list[Ledger]:
    """Adds what encoding dropped and noticed to each source's ledger."""
    ledgers = deepcopy(selection.ledgers)
    for shard in shards:
        in_shard = Ledger(counted=shard.result.counted)
        for drop in _drops_with_origins(store, shard):
            in_shard.add(drop)
        ledgers[shard.job.plan.source].merge(in_shard)
    return ledgers


def _drops_with_origins(store: Store, shard: EncodedShard) -> Iterator[DropRecord]:
    if not shard.result.drops:
        return
    origins = store.get_record(shard.job.plan.origins, Origins)
    for drop in shard.result.drops:
        file, member, record = origins.find(drop.record)
        file += shard.job.plan.first_file
        yield structs.replace(drop, file=file, member=member, record=record)


def bad_records(
    store: Store, sources: list[ExtractedSource], shards: Sequence[EncodedShard]
) -> Iterator[tuple[ExtractedSource, DropRecord]]:
    """Yields every bad record: first those that could not be read, then those not encoded."""
    for source in sources:
        for first_file, blob in source.rejects:
            for drop in store.get_record(blob, list[DropRecord]):
                yield source, structs.replace(drop, file=first_file + drop.file)
    for shard in shards:
        for drop in _drops_with_origins(store, shard):
            if drop.reason == BAD:
                yield sources[shard.job.plan.source], drop


def require_few_bad_records(
    build: Build, sources: list[ExtractedSource], shards: Sequence[EncodedShard] = ()
) -> None:
    count = sum(source.ledger.dropped.get(BAD, 0) for source in sources)
    count += sum(drop.reason == BAD for shard in shards for drop in shard.result.drops)
    if count > build.recipe.tolerated(sum(source.records_read for source in sources)):
        source, first = next(bad_records(build.store, sources, shards))
        file, allowed = source.files[first.file], build.recipe.max_bad_records
        raise too_many_bad_records(source.name, file, first, count, allowed)


def source_records(
    sources: list[ExtractedSource], ledgers: list[Ledger], shards: list[EncodedShard]
) -> list[SourceRecord]:
    """Returns the accounts as the manifest holds them."""
    published = [0] * len(sources)
    for shard in shards:
        if shard.result.files:
            published[shard.job.plan.source] += shard.result.files.document_count
    return [
        SourceRecord(
            source.name,
            source.listing.revision,
            source.records_read,
            source.text_bytes_read,
            documents,
            dict(sorted(ledger.dropped.items())),
            dict(sorted(ledger.counted.items())),
            [
                InputFile(shown_name(source, file.name), file.blob.size, file.blob.sha256)
                for file in source.files
            ],
            step_records(source.listing.steps, ledger, source.documents, source.text_bytes_read),
        )
        for source, ledger, documents in zip(sources, ledgers, published, strict=True)
    ]
