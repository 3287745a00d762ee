"""Takes down the documents that a list names, and keeps them down.

A line names a document by a hash, an id or a URL, any of which a changed recipe can change. So what
a line has matched is remembered, and later builds look for that too: by its identity, by its
position if it is read otherwise, and by its signature, so that no near-duplicate takes its place.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenmill.corpus.blocks import MEMBERS
from tokenmill.corpus.selection import block_groups
from tokenmill.dataset.hashing import key
from tokenmill.display import counted, listed, quoted
from tokenmill.settings import Location
from tokenmill.sources.records import DocumentSettings
from tokenmill.steps.corpus_step import Documents, Selection, SourceFiles
from tokenmill.steps.dedup.near import compute_signatures
from tokenmill.steps.exclude import jobs
from tokenmill.steps.exclude.jobs import HASH_BYTES, Match, Matches, Position
from tokenmill.steps.exclude.takedowns import (
    Place,
    Takedown,
    TakenDown,
    comparable,
    is_hash,
    line_error,
    read_list,
)
from tokenmill.steps.step import CorpusStep

_TEXT_KEYS = DocumentSettings.model_fields.keys() - {"name"}
_BOUNDARY_KEYS = ("format", "documents", "records", "join")


class Exclude(CorpusStep):
    name = "exclude"

    exclude: Location | None = None
    """A text file that lists documents to take down, each by its SHA-256, its URL or its id."""

    def settings(self) -> dict[str, Any]:
        return {"exclude": True} if self.exclude else {}  # The manifest holds no location.

    def check_inputs(self) -> None:
        if self.exclude:
            read_list(self.exclude)

    def run(self, selection: Selection) -> None:
        if not (self.exclude and (lines := read_list(self.exclude))):
            return
        search, corpus = _Search(selection, lines), selection.documents()
        search.by_hash(corpus, [*_hashes_in(lines), *search.identities()])
        named = search.by_name(corpus, lines)
        # A line from `find` may no longer fit, if the same change edits the recipe or the source.
        new = [line for line in lines if line not in (selection.past.takedowns or ())]
        if (new := search.unmatched(new)) and (published := selection.past.published()):
            search.by_hash(published, _hashes_in(new))
            search.by_name(published, new)
        for line in search.unmatched(lines):
            if not (is_hash(line) or search.documents[line]):
                _require_comparable(self.exclude, lines[line], line, named)
        search.by_hash(corpus, search.identities())
        search.by_position(corpus)
        search.by_hash(corpus, [*search.identities(), *search.edited_texts])
        search.by_signature(corpus)
        search.drop()
        selection.unmatched = search.unmatched(lines)

    def finish(self, selection: Selection) -> None:
        """Takes down the grouped documents that a hash names, and remembers their files."""
        grouped = [own for own in selection.blocks if own.block.holder_of(MEMBERS)]
        if grouped and selection.unmatched:
            search = _Search(selection, selection.unmatched)
            search.by_hash(
                selection.documents()._replace(blocks=grouped), _hashes_in(selection.unmatched)
            )
            selection.unmatched, others = search.unmatched(selection.unmatched), selection.takedowns
            search.drop()
            selection.takedowns = others | selection.takedowns
        if unmatched := selection.unmatched:
            selection.warnings.append(
                f"No document matches {counted(len(unmatched), 'line')} of the list to exclude: "
                f"{listed(unmatched, 3)}. It is gone from its source, or was never in this dataset."
            )


def _require_comparable(location: str, number: int, line: str, named: list[Matches]) -> None:
    if re.fullmatch(r"(?!\d+$)[0-9a-f]{12}|[0-9a-f]{8,}(\.\.\.|…)", line):
        raise line_error(location, number, line, "is no document's id. Give the whole hash")
    is_url = comparable(line).startswith("//")
    if not any(found.has_urls if is_url else found.has_ids for found in named):
        cause = f"no document has {'a URL' if is_url else 'an id'}. Set id_field on the sources"
        raise line_error(location, number, line, f"{cause}, or correct the line")


class _Clue(NamedTuple):
    """A hash to look for, on behalf of a line."""

    hash: str
    line: str
    is_duplicate: bool = False


def _hashes_in(lines: Iterable[str]) -> list[_Clue]:
    """A hash that has lost its end still names its document, if enough of it is left."""
    starts = ((line, re.fullmatch(r"[0-9a-fA-F]{32,64}", line)) for line in lines)
    return [_Clue(line[: 2 * HASH_BYTES].lower(), line) for line, found in starts if found]


def _hash_of(source: SourceFiles, keys: Iterable[str]) -> str:
    return key({name: source.settings[name] for name in keys if name in source.settings})[:16]


class _Search:
    """Gathers each line's documents, by their identities."""

    def __init__(self, selection: Selection, lines: Iterable[str]) -> None:
        self._selection, self._runner = selection, selection.runner
        past = selection.past.takedowns or {}
        self._past = {line: past.get(line, Takedown()) for line in lines}
        self.documents = {
            line: {document.identity: document for document in known.documents}
            for line, known in self._past.items()
        }
        self.edited_texts: set[_Clue] = set()
        self._present: dict[str, set[str]] = defaultdict(set)  # Those that this build has read.
        self._named: set[str] = set()
        self._searched: set[_Clue] = set()

    def identities(self) -> Iterator[_Clue]:
        for line, documents in self.documents.items():
            yield from (_Clue(d.identity, line, d.is_duplicate) for d in documents.values())

    def unmatched(self, lines: Iterable[str]) -> list[str]:
        return [line for line in lines if not self._present.get(line)]

    def by_hash(self, corpus: Documents, clues: Iterable[_Clue]) -> None:
        wanted = set(clues) - self._searched if corpus.is_new else set(clues)
        self._searched |= wanted if corpus.is_new else set()
        by_hash = defaultdict(list)
        for clue in sorted(wanted):
            by_hash[clue.hash].append(clue)
        if groups := list(by_hash.values()):
            hashes = bytes.fromhex("".join(by_hash))
            found = self._run(corpus, lambda part: jobs.FindHashesJob(corpus.blocks[part], hashes))
            self._remember(
                corpus,
                [(c.line, m, c.is_duplicate) for m in _matches(found) for c in groups[m.wanted]],
            )

    def by_name(self, corpus: Documents, lines: Iterable[str]) -> list[Matches]:
        """An id may look like a hash, so a hash that has matched nothing counts as a name too."""
        has_ids = any("id_field" in source.settings for source in corpus.sources)
        by_name = defaultdict(list)
        for line in lines:
            if not is_hash(line) or (has_ids and not self._is_hash_of_a_text(line)):
                by_name[comparable(line)].append(line)
        if not (names := sorted(by_name)):
            return []
        found = self._run(corpus, lambda part: jobs.FindNamesJob(corpus.blocks[part], names))
        hits = [(line, m, False) for m in _matches(found) for line in by_name[names[m.wanted]]]
        self._named.update(line for line, _, _ in hits if corpus.is_new)
        self._remember(corpus, hits)
        return found

    def _is_hash_of_a_text(self, line: str) -> bool:
        return line[: 2 * HASH_BYTES] in self.documents[line]

    def by_position(self, corpus: Documents) -> None:
        """Follows the documents that were not found to the records that gave them."""
        missing = [
            (line, document.identity, document.place)
            for line, documents in self.documents.items()
            for document in documents.values()
            if document.place and document.identity not in self._present[line]
        ]
        holders = defaultdict(list)
        for number, source in enumerate(corpus.sources if missing else ()):
            for file, file_hash in enumerate(source.files):
                holders[file_hash].append((number, file))
        boundaries = [_hash_of(source, _BOUNDARY_KEYS) for source in corpus.sources]
        readings = {source.name: _hash_of(source, _TEXT_KEYS) for source in corpus.sources}
        positions = {
            place: [
                Position(number, file, place.member, place.record)
                for number, file in holders[place.file]
                if boundaries[number] == place.boundaries
            ]
            for _, _, place in missing
        }
        standing = self._documents_at(corpus, {p for own in positions.values() for p in own})
        for line, identity, place in missing:
            there = {m.identity: m for position in positions[place] for m in standing[position]}
            if len(there) == 1:
                self._remember(corpus, [(line, match, False) for match in there.values()])
            elif not there and positions[place]:
                continue  # A filter or a step drops that record, for now.
            elif (holders[place.file] and not positions[place]) or (
                readings.get(place.source, place.reading) != place.reading
            ):
                if line not in self._named:
                    self._selection.lost_track.append(
                        f"{quoted(line)} matched record {place.record:,} of a file in source "
                        f"{quoted(place.source)}"
                    )
            elif there:
                continue
            self.documents[line][identity] = replace(self.documents[line][identity], place=None)

    def _documents_at(
        self, corpus: Documents, positions: set[Position]
    ) -> dict[Position, list[Match]]:
        wanted, standing = sorted(positions), defaultdict(list)
        if wanted:
            found = self._run(corpus, lambda p: jobs.FindPositionsJob(corpus.blocks[p], wanted))
            for match in _matches(found):
                standing[wanted[match.wanted]].append(match)
        return standing

    def by_signature(self, corpus: Documents) -> None:
        by_signature = defaultdict(list)
        for line, documents in self.documents.items():
            for document in documents.values():
                if document.signature:
                    by_signature[document.signature].append(line)
        if not ((near := self._selection.near) and (signatures := sorted(by_signature))):
            return
        minima = compute_signatures(corpus, corpus.blocks, near, self._runner).minima
        joined = b"".join(signatures)
        found = self._run(
            corpus,
            lambda p: jobs.FindSimilarJob(corpus.blocks[p], minima[p], joined, near.min_equal),
        )
        self._remember(
            corpus,
            [
                (line, m, True)
                for m in _matches(found)
                for line in by_signature[signatures[m.wanted]]
            ],
        )

    def drop(self) -> None:
        selection = self._selection
        if present := sorted(set().union(*self._present.values())):
            identities = bytes.fromhex("".join(present))
            selection.change(lambda part: jobs.ExcludeJob(selection.blocks[part], identities))
        selection.takedowns = {
            line: replace(self._past[line], documents=[found[name] for name in sorted(found)])
            for line, found in sorted(self.documents.items())
        }

    def _run(self, corpus: Documents, job_for: Callable[[slice], jobs.FindJob]) -> list[Matches]:
        groups = block_groups(corpus.blocks)
        found = self._runner.map(list(map(job_for, groups)))
        return [
            replace(own, matches=[replace(m, block=m.block + group.start) for m in own.matches])
            for group, own in zip(groups, found, strict=True)
        ]

    def _remember(self, corpus: Documents, hits: list[tuple[str, Match, bool]]) -> None:
        """Each hit has a line, a document, and whether it is only a duplicate of a listed one."""
        signatures = self._signatures(corpus, [match for _, match, is_dup in hits if not is_dup])
        for line, match, is_duplicate in reversed(hits):  # The first place of each stands.
            known = self.documents[line].get(
                match.identity, TakenDown(match.identity, None, b"", True)
            )
            if not is_duplicate:
                source = corpus.sources[corpus.blocks[match.block].source]
                keys = _hash_of(source, _TEXT_KEYS), _hash_of(source, _BOUNDARY_KEYS)
                place = Place(
                    source.name, source.files[match.file], match.member, match.record, *keys
                )
                signature = signatures.get((match.block, match.row), known.signature)
                known = TakenDown(match.identity, place, signature)
            self.documents[line][match.identity] = known
            if match.text_hash != match.identity:
                self.edited_texts.add(_Clue(match.text_hash, line, True))
            if corpus.is_new:
                self._present[line].add(match.identity)

    def _signatures(self, corpus: Documents, matches: list[Match]) -> dict[tuple[int, int], bytes]:
        """Returns the matches' signatures by block and row, if the recipe has near-dedup."""
        if not (near := self._selection.near):
            return {}
        rows = defaultdict(list)
        for block, row in sorted({(match.block, match.row) for match in matches}):
            rows[block].append(row)
        blocks = [corpus.blocks[number] for number in rows]
        minima = compute_signatures(corpus, blocks, near, self._runner).minima
        found = self._runner.map(list(map(jobs.ReadSignaturesJob, minima, rows.values())))
        places = [(block, row) for block, own in rows.items() for row in own]
        return dict(zip(places, (one for own in found for one in own), strict=True))


def _matches(found: list[Matches]) -> Iterator[Match]:
    return (match for own in found for match in own.matches)
