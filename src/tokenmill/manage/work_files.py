"""What the store's private side has on a version: its inputs, blocks and examples of drops."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.job import load_cached
from tokenmill.corpus.selection import ShardPlan
from tokenmill.corpus.store import Store, blobs_in
from tokenmill.dataset import details, layout
from tokenmill.dataset.details import DropExample, DropNote, Examples, Origins
from tokenmill.dataset.hashing import concealed, sha256
from tokenmill.dataset.manifest import Manifest, ShardRecord, detail_object
from tokenmill.dataset.versions import read_object, report_url
from tokenmill.errors import DatasetError, RestartBuild, StorageError, TokenmillError
from tokenmill.manage.leases import path_in_store, private_url, store_containing
from tokenmill.steps.corpus_step import Documents, SourceFiles
from tokenmill.storage import urls


class VersionRoots(Struct, frozen=True):
    """What one version was built from."""

    paths: list[str]  # These files lie outside the dataset's folder. Paths start at the store.
    places: dict[str, str]  # Each source has a hash of its location, which shows if it has moved.
    patterns: dict[str, str] = {}  # Each also has a hash of how its paths pick files.


def _url(store: str, dataset: str, version: str) -> str:
    return urls.join(store, layout.VERSION_ROOTS.path(dataset=dataset, version=version))


def read_roots(store: str, dataset: str, version: str) -> VersionRoots | None:
    """Returns a version's roots, or None if their file is missing or damaged."""
    data = storage.read_if_present(_url(store, dataset, version))
    if data is None:
        return None
    try:
        return msgspec.json.decode(data, type=VersionRoots)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def write_roots(store: str, dataset: str, version: str, roots: VersionRoots) -> None:
    if read_roots(store, dataset, version) != roots:
        storage.write(_url(store, dataset, version), msgspec.json.encode(roots), durable=False)


# The examples of a version's drops, which lie on the store's private side. A dataset's folder is
# made to be handed on, so it says only where each dropped record was. The excerpts, and the report
# that shows them, are for whoever runs the store.


def operator_report_url(folder: str, version: str) -> str:
    """Returns the report with excerpts or, if the store has none, the one in the dataset."""
    url = private_url(folder, layout.PRIVATE_REPORT, version=version)
    return url if url and storage.stat(url) else report_url(folder, version)


def published_examples(folder: str, manifest: Manifest) -> list[DropExample]:
    stored = read_object(folder, detail_object(manifest.examples_path))
    return details.decode(stored, list[DropExample], manifest.examples_path)


def read_examples(folder: str, manifest: Manifest) -> Examples:
    """Returns as much as can be had. A reader may have a copy, or keys to the dataset alone."""
    with suppress(DatasetError, StorageError):
        url = private_url(folder, layout.PRIVATE_EXAMPLES, version=manifest.version)
        if url and (data := storage.read_if_present(url)):
            return details.decode(data, Examples, url)
    drops = published_examples(folder, manifest)
    with suppress(DatasetError, StorageError):
        url = urls.join(folder, layout.REPORT_NOTES.path(version=manifest.version))
        notes = details.decode(storage.read_if_present(url) or b"[]", list[DropNote], url)
        if len(notes) == len(drops):
            return Examples(drops, notes)
    return Examples.without_notes(drops)


# Leads from a published version back to the blocks that it was built from. Those have what tokens
# cannot give back: a document's identity, the text of a chat, and an id before `redact`. gc keeps
# them for as long as it keeps their version, but `work/` may have been deleted.


class AsRead(NamedTuple):
    """A document before any step."""

    sha256: str
    member: str | None
    id: str | None


class WorkFiles:
    def __init__(self, folder: str, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._store = Store(store_containing(path_in_store(folder)))
        self._numbers: dict[tuple[str, str], Sequence[int | None]] = {}

    @cached_property
    def _plans(self) -> dict[str, list[ShardPlan]]:
        """The plans of each SOURCE/SPLIT, in order."""
        recorded = read_roots(self._store.url, self._manifest.name, self._manifest.version)
        numbered = defaultdict[str, dict[int, ShardPlan]](dict)
        for path in recorded.paths if recorded else ():
            if (layout.CACHE_ENTRY.parse(path) or {}).get("stage") == "shard":
                for plan in load_cached(self._store, path, list[ShardPlan]) or ():
                    part, _, number = plan.label.rpartition(", shard ")
                    numbered[part][int(number)] = plan
        return {
            part: [plans[number] for number in sorted(plans)]
            for part, plans in numbered.items()
            if len(plans) == max(plans)
        }

    def documents(self) -> Documents | None:
        """Returns the blocks that hold the version's documents, as far as they are in the store."""
        slices = (part for plans in self._plans.values() for plan in plans for part in plan.slices)
        blocks = {
            (
                s.selected.source,
                s.selected.first_file,
                s.selected.block.layers[0],
                s.selected.block.columns,
            ): s.selected
            for s in slices
        }
        present = self._store.present(set(blobs_in(list(blocks.values()))))
        intact = [block for block in blocks.values() if present.issuperset(blobs_in(block))]
        pairs = zip(self._manifest.sources, self._manifest.recipe["sources"], strict=True)
        sources = [
            SourceFiles(source.name, [file.sha256 for file in source.files], concealed(settings))
            for source, settings in pairs
        ]
        return Documents(intact, sources, is_new=False) if intact else None

    def as_read(self, source: str, split: str, document: int) -> AsRead | None:
        """Takes a document's number within its source and split. Returns None if it cannot tell."""
        plans = self._plans.get(f"{source}/{split}", [])
        with suppress(TokenmillError, RestartBuild):
            if (source, split) not in self._numbers:
                shards = [s for s in self._manifest.splits[split].shards if s.source == source]
                self._numbers[source, split] = self._planned_numbers(plans, shards)
            if (planned := self._numbers[source, split][document]) is not None:
                starts = [0, *itertools.accumulate(plan.document_count for plan in plans)]
                number = bisect.bisect_right(starts, planned) - 1
                return self._read(plans[number], planned - starts[number])
        return None

    def _planned_numbers(
        self, plans: list[ShardPlan], shards: list[ShardRecord]
    ) -> Sequence[int | None]:
        """Returns each published document's number among the planned ones.

        They differ where encoding has dropped some. Origins then tell, but several documents can
        share one, so the n-th with an origin is matched only if none with that origin was dropped.
        """
        count = sum(shard.document_count for shard in shards)
        if count == sum(plan.document_count for plan in plans):
            return range(count)
        planned = _by_origin(
            (plan.first_file, self._store.get_record(plan.origins, Origins)) for plan in plans
        )
        numbers: list[int | None] = [None] * count
        for origin, own in _by_origin(map(self._published_origins, shards)).items():
            if len(planned[origin]) == len(own):
                for document, number in zip(own, planned[origin], strict=True):
                    numbers[document] = number
        return numbers

    def _published_origins(self, shard: ShardRecord) -> tuple[int, Origins]:
        data = read_object(self._folder, detail_object(shard.origins_path))
        return shard.first_file, details.decode(data, Origins, shard.origins_path)

    def _read(self, plan: ShardPlan, number: int) -> AsRead | None:
        store = self._store
        for part in plan.slices:
            block, rows = part.selected.block, part.read_rows(store)
            if number < len(rows):
                row, ids = rows[number], block.read_ids(store)
                text = block.layers[0].read(store, rows[number : number + 1])[0].as_py()
                member = block.read_origins(store).members[row]
                return AsRead(sha256(text), member, ids[row] if ids else None)
            number -= len(rows)
        return None


def _by_origin(shards: Iterator[tuple[int, Origins]]) -> dict[tuple[object, ...], list[int]]:
    """Numbers the documents of consecutive shards, each of which is given with its first file."""
    documents: dict[tuple[object, ...], list[int]] = defaultdict(list)
    numbers = itertools.count()
    for first_file, origins in shards:
        runs = zip(origins.file, origins.member, origins.record, origins.count, strict=True)
        for file, member, first, count in runs:
            for record in range(first, first + count):
                documents[first_file + file, member, record].append(next(numbers))
    return documents
