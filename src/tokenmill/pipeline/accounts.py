"""Brings the ledgers of all stages together, so that every record is published or dropped."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

from msgspec import Struct, structs

from tokenmill.corpus.ledger import BAD, EXAMPLES_PER_REASON, UNREAD, DropRecord, Ledger
from tokenmill.corpus.store import Store
from tokenmill.corpus.texts import texts_of
from tokenmill.dataset.details import DropExample, DropNote, Examples, Origins
from tokenmill.dataset.manifest import BucketRecord, InputFile, SourceRecord
from tokenmill.display import record_location
from tokenmill.errors import InputError
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodedShard
from tokenmill.sources.corpus import ExtractedSource
from tokenmill.sources.raw import RawFile
from tokenmill.sources.reading import describe_bad_record
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.dedup.near import NEAR_DUPLICATE
from tokenmill.steps.listed import SourceSteps
from tokenmill.steps.patterns import ReplaceBase
from tokenmill.steps.redact import redacted, redactions_in


class Tolerance(Struct, frozen=True):
    """Which bad records stop a build."""

    allowed: int | str  # The recipe's max_bad_records.
    is_evaluation: bool
    may_be_filtered: bool = False  # `where` is still to come, and may rule such a record out.

    def error_for(
        self, source: str, file: RawFile, drop: DropRecord, count: int, limit: float
    ) -> InputError | None:
        """Returns the error if this record, with which there are `count`, is one too many."""
        if drop.reason == UNREAD:
            remedy = ""
        elif self.is_evaluation:
            remedy = (
                "This is evaluation data, of which no record may be skipped, since its duplicates "
                "in train would go unnoticed."
            )
        elif count <= limit:
            return None
        elif self.allowed == 0:
            remedy = "To skip such records, set max_bad_records."
        else:
            remedy = (
                f"That is one of at least {count:,} bad records, and max_bad_records is "
                f"{self.allowed}."
            )
        return InputError(describe_bad_record(source, file.name, file.url, drop, remedy))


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
        yield from ((source, drop) for drop in source.dropped_records(store, BAD))
    for shard in shards:
        for drop in _drops_with_origins(store, shard):
            if drop.reason == BAD:
                yield sources[shard.job.plan.source], drop


def require_few_bad_records(
    build: Build, sources: list[ExtractedSource], shards: Sequence[EncodedShard] = ()
) -> None:
    count = sum(source.ledger.dropped.get(BAD, 0) for source in sources)
    count += sum(drop.reason == BAD for shard in shards for drop in shard.result.drops)
    if count > (limit := build.recipe.tolerated(sum(source.records_read for source in sources))):
        source, first = next(bad_records(build.store, sources, shards))
        tolerance, file = Tolerance(build.recipe.max_bad_records, False), source.files[first.file]
        if error := tolerance.error_for(source.name, file, first, count, limit):
            raise error


def source_records(
    selection: Selection,
    ledgers: list[Ledger],
    shards: list[EncodedShard],
    buckets: list[list[BucketRecord]],
) -> list[SourceRecord]:
    """Returns the accounts as the manifest holds them."""
    sources = selection.sources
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
            selection.funnels[number],
            buckets[number],
        )
        for number, (source, ledger, documents) in enumerate(
            zip(sources, ledgers, published, strict=True)
        )
    ]


# What is told of dropped records: redacted excerpts for the operator, and positions for all.
# Nothing that a dropped record held may enter the dataset's folder. That covers its text, its
# fields, its URL, and whatever a cause quotes of them.

# An address that was cut off is no longer found as one, so the word before a cut is left out.
_LAST_WORD = re.compile(r"[!-~]{1,320}\Z")
_WORD_BEFORE_AN_ELLIPSIS = re.compile(r"[!#-~]{1,320}(?=…)")


def shown_name(source: ExtractedSource, name: str) -> str:
    return redacted(name, source.listing.redactions())


def private_examples(selection: Selection, ledgers: list[Ledger]) -> Examples:
    """Returns the first few drops of each source, for each reason and evaluation file."""
    by_kind: dict[tuple[str, str, str], list[tuple[DropExample, DropNote]]] = {}
    for source, ledger in zip(selection.sources, ledgers, strict=True):
        for drop in ledger.examples:
            number, file = drop.evaluation_file, shown_name(source, source.files[drop.file].name)
            overlap = None if number is None else selection.overlaps[number].file
            member = drop.member and shown_name(source, drop.member)
            text = (
                _shown_sentence(source, drop.why)
                if drop.reason == BAD
                else _shown_excerpt(source, drop)
            )
            example = DropExample(
                source.name, drop.reason, file, member, drop.record, text, overlap
            )
            by_kind.setdefault((source.name, drop.reason, overlap or ""), []).append(
                (example, _note_on(selection, source, drop))
            )
    kinds = sorted(by_kind, key=str)
    chosen = [pair for kind in kinds for pair in by_kind[kind][:EXAMPLES_PER_REASON]]
    return Examples([example for example, _ in chosen], [note for _, note in chosen])


def _is_cut(drop: DropRecord) -> bool:
    return (drop.length or 0) > len(drop.excerpt.encode())


def _shown_excerpt(source: ExtractedSource, drop: DropRecord) -> str:
    """Passes a document that was dropped early through the steps that would have edited it."""
    steps = source.listing.steps
    if drop not in source.ledger.examples:  # It was dropped after extract.
        steps = steps._replace(in_extract=())
    return _edited(drop.excerpt, _is_cut(drop), steps)


def _edited(excerpt: str, is_cut: bool, steps: SourceSteps) -> str:
    own = [ready.step for ready in steps.in_order()]
    text = _LAST_WORD.sub("", excerpt) if redactions_in(own) and is_cut else excerpt
    for step in own:
        if isinstance(step, ReplaceBase) and text:
            text = step.replaced(texts_of([text.encode()]))[0].as_py().decode(errors="replace")
    return redacted(text, redactions_in(own))


def _shown_sentence(source: ExtractedSource, sentence: str) -> str:
    if not source.listing.redactions():
        return sentence
    return shown_name(source, _WORD_BEFORE_AN_ELLIPSIS.sub("", sentence))


def _note_on(selection: Selection, source: ExtractedSource, drop: DropRecord) -> DropNote:
    copy_of = copy_excerpt = ""
    if kept := drop.copy_of:
        its = selection.sources[kept.source]
        location = record_location(its.files[kept.file].name, kept.member, kept.record)
        copy_of = f"{its.name}, {shown_name(its, location)}"
        if drop.reason == NEAR_DUPLICATE:
            copy_excerpt = _edited(kept.excerpt, True, its.listing.steps._replace(in_extract=()))
    return DropNote(
        drop.length,
        "" if drop.reason == BAD else _shown_sentence(source, drop.why),
        copy_of,
        copy_excerpt,
        _is_cut(drop),
    )


def _published_member(member: str | None) -> str | None:
    """A name in an archive says where a record lies. A page's URL is a part of the record."""
    return None if member and "://" in member else member


def positions_of(examples: Examples) -> list[DropExample]:
    """Returns the examples as a dataset's folder holds them."""
    return [
        structs.replace(example, member=_published_member(example.member), text="")
        for example in examples.drops
    ]


def rejects_file(bad_records: Iterable[tuple[ExtractedSource, DropRecord]]) -> bytes:
    """Lists bad records, each with the name of its problem."""
    lines = []
    for source, drop in bad_records:
        member = _published_member(drop.member)
        row = {
            "source": source.name,
            "file": shown_name(source, source.files[drop.file].name),
            "member": member and shown_name(source, member),
            "line": drop.record,
            "cause": drop.problem,
        }
        lines.append(json.dumps(row) + "\n")
    return "".join(lines).encode()
