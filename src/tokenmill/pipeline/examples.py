"""What is told of dropped records: redacted excerpts for the operator, and positions for all.

Nothing that a dropped record held may enter the dataset's folder. That covers its text, its fields,
its URL, and whatever a cause quotes of them.
"""

import json
import re
from collections.abc import Iterable

import numpy as np
from msgspec import structs

from tokenmill.cleaning.patterns import Replace
from tokenmill.cleaning.redact import redacted, redactions_in
from tokenmill.display import record_location
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.ledger import EXAMPLES_PER_REASON, DropRecord, Ledger
from tokenmill.documents.texts import texts_of
from tokenmill.format.details import DropExample, DropNote, Examples
from tokenmill.selectors.near.rounds import NEAR_DUPLICATE
from tokenmill.selectors.selector import Selection
from tokenmill.sources.corpus import ExtractedSource

# An address that was cut off is no longer found as one, so the word before a cut is left out.
_LAST_WORD = re.compile(r"[!-~]{1,320}\Z")
_WORD_BEFORE_AN_ELLIPSIS = re.compile(r"[!#-~]{1,320}(?=…)")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"?|(?<!\w)\'[^\']*\'?')
_END_OF_CLAUSE = re.compile(r"[:;,]| \(|\.(?: |\Z)")


def shown_name(source: ExtractedSource, name: str) -> str:
    return redacted(name, redactions_in(source.listing.source.cleaning_steps()))


def private_examples(selection: Selection, ledgers: list[Ledger]) -> Examples:
    """Returns the first few drops of each source, for each reason and evaluation file."""
    by_kind: dict[tuple[str, str, str], list[tuple[DropExample, DropNote]]] = {}
    for source, ledger in zip(selection.sources, ledgers, strict=True):
        for drop in ledger.examples:
            number, file = drop.evaluation_file, shown_name(source, source.files[drop.file].name)
            overlap = None if number is None else selection.overlaps[number].file
            member = drop.member and shown_name(source, drop.member)
            text = _shown_sentence(source, drop.cause) or _shown_excerpt(source, drop)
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
    if drop not in source.ledger.examples:  # A selector dropped it, so it has been through all.
        return drop.excerpt
    steps, text = source.listing.source.cleaning_steps(), drop.excerpt
    if redactions_in(steps) and _is_cut(drop):
        text = _LAST_WORD.sub("", text)
    for step in steps:
        if isinstance(step, Replace) and text:
            row = np.zeros(1, np.int64)
            edited = step.judge(DocumentBatch((), texts_of([text.encode()]), row, row), None).texts
            text = text if edited is None else edited[0].as_py().decode(errors="replace")
    return shown_name(source, text)


def _shown_sentence(source: ExtractedSource, sentence: str) -> str:
    if not redactions_in(source.listing.source.cleaning_steps()):
        return sentence
    return shown_name(source, _WORD_BEFORE_AN_ELLIPSIS.sub("", sentence))


def _note_on(selection: Selection, source: ExtractedSource, drop: DropRecord) -> DropNote:
    copy_of = ""
    if kept := drop.copy_of:
        its = selection.sources[kept.source]
        location = record_location(its.files[kept.file].name, kept.member, kept.record)
        copy_of = f"{its.name}, {shown_name(its, location)}"
    return DropNote(
        drop.length,
        _shown_sentence(source, drop.failed_test),
        copy_of,
        kept.excerpt if kept and drop.reason == NEAR_DUPLICATE else "",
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
    """Lists bad records, each with its cause's first clause, in which nothing is quoted."""
    lines = []
    for source, drop in bad_records:
        member = _published_member(drop.member)
        row = {
            "source": source.name,
            "file": shown_name(source, source.files[drop.file].name),
            "member": member and shown_name(source, member),
            "line": drop.record,
            "cause": _END_OF_CLAUSE.split(_QUOTED.sub("…", drop.cause), 1)[0],
        }
        lines.append(json.dumps(row) + "\n")
    return "".join(lines).encode()
