"""Finds the text of one version in another, from nothing but what both have published.

A shard that both have is matched by its name, and nothing of it is read. In the other shards, two
documents are the same if they were read from one record of one file, whatever steps have made of
them since, or else if they have the same text.

The result decides a moved job's order, so these rules are part of the format.
"""

import functools
import itertools
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.dataset.hashing import key
from tokenmill.dataset.loader.files import ReadPass, VersionFiles
from tokenmill.dataset.loader.order import Keys, derive
from tokenmill.dataset.loader.ranges import Ints, Ranges, Translation
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.roles import token_ids
from tokenmill.errors import UsageError
from tokenmill.parallel import prefetch_map

# With other values for these, a record's number may stand for other text.
_READING = (
    *("format", "text_field", "records", "documents", "header", "template", "join"),
    "repository_depth",
)
_DOCUMENT = np.dtype([("start", "i8"), ("stop", "i8"), ("origin", "u8"), ("text", "u8")])
_MAX_GAP, _MAX_READ = 1 << 16, 1 << 22  # In tokens, for documents that share a request.
_LANDMARK_BYTES, _LANDMARK_SPACING = 32, 8

Documents = NDArray[np.void]


def require_appended_ids(old: VersionFiles, new: VersionFiles) -> None:
    """Refuses a new tokenizer, unless it is the old one with more ids and merges at its end."""
    if old.manifest.tokenizer_sha256 == new.manifest.tokenizer_sha256:
        return
    before, after = (msgspec.json.decode(files.tokenizer_file()) for files in (old, new))
    merges = [
        [own if isinstance(own, str) else " ".join(own) for own in file["model"].pop("merges", ())]
        for file in (before, after)
    ]
    keeps_ids = token_ids(before).items() <= token_ids(after).items()
    keeps_roles = old.manifest.special_token_ids.items() <= new.manifest.special_token_ids.items()
    rules = {name: before.get(name) for name in ("normalizer", "pre_tokenizer")}
    keeps_rules = _agrees(rules, after) and merges[0] == merges[1][: len(merges[0])]
    if not (keeps_ids and keeps_roles and keeps_rules):
        raise UsageError(
            f"Cannot move on. Version {new.manifest.version[:12]} has another tokenizer than "
            f"{old.manifest.version[:12]}, and not just more ids. Build it with the old one as its "
            "tokenizer.load, or resume without move_on."
        )


def _agrees(old: Any, new: Any) -> bool:
    """Compares what both state, since writing a tokenizer.json again spells out its defaults."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agrees(value, new.get(name, value)) for name, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agrees, old, new))
    return bool(old == new)


class VersionText:
    """All shards of a version, end to end. Every offset in this module counts their tokens."""

    def __init__(self, files: VersionFiles) -> None:
        self.files, self.shards = files, files.manifest.shards()
        self._edges = np.cumsum([0, *(shard.token_count for shard in self.shards)])
        self._numbers = {shard: number for number, shard in enumerate(self.shards)}
        self._concurrency = storage.io_concurrency(files.folder)
        self._documents, self._listed = np.empty(0, _DOCUMENT), Ranges.of()

    def places_of(self, stream: TokenStream) -> Translation:
        """Translates the offsets of one of its streams."""
        edges, numbers = np.array(stream.token_starts), [self._numbers[s] for s in stream.shards]
        return Translation.of(edges[:-1], edges[1:], self._edges[numbers])

    def spans_of(self, shards: Ints) -> tuple[Ints, Ints]:
        return self._edges[shards], self._edges[shards + 1]

    def shards_with(self, tokens: Ranges) -> Ints:
        every = Ranges(self._edges[:-1], self._edges[1:])
        return np.unique(every.overlaps(tokens.starts, tokens.stops)[1])

    def shard_keys(self, with_source: bool) -> Keys:
        return np.array([_hash(s.path, with_source and s.source) for s in self.shards], np.uint64)

    def documents_in(self, tokens: Ranges) -> Documents:
        """Lists some documents. They are remembered, since each later move may look for them."""
        missing = tokens - self._listed

        def read(shard: int) -> Documents:
            documents = self._documents_of(shard)
            return documents[missing.holds(documents["start"])]

        found = prefetch_map(read, self.shards_with(missing).tolist(), self._concurrency)
        known = self._documents[tokens.holds(self._documents["start"])]
        every = np.concatenate([known, *found])
        self._documents, self._listed = every[np.argsort(every["start"], kind="stable")], tokens
        return self._documents

    def forget_all_but(self, tokens: Ranges) -> None:
        self.documents_in(self._listed & tokens)

    def _documents_of(self, number: int) -> Documents:
        manifest, shard = self.files.manifest, self.shards[number]
        inputs, origins = manifest.source(shard.source).files, self.files.origins(shard)
        settings = next(own for own in manifest.recipe["sources"] if own["name"] == shard.source)
        reading = key([settings.get(name) for name in _READING])

        @functools.cache
        def place(file: int, member: str | None) -> int:
            return _hash(reading, inputs[shard.first_file + file].sha256, member)

        places = np.array(list(map(place, origins.file, origins.member)), np.uint64)
        documents = np.zeros(shard.document_count, _DOCUMENT)
        offsets = self._edges[number] + self.files.offsets(shard)
        documents["start"], documents["stop"] = offsets[:-1], offsets[1:]
        documents["origin"] = derive(np.repeat(places, origins.count), origins.columns()[2])
        return documents

    @functools.cached_property
    def _spellings(self) -> NDArray[np.object_]:
        return _spellings_in(self.files.tokenizer_file())

    def spelled(self, start: int, stop: int) -> list[bytes]:
        """Spells some tokens of one shard. More merges do not change what they spell together."""
        number = int(self._edges.searchsorted(start, "right")) - 1
        kind, first = self.files.manifest.token_type, int(self._edges[number])
        edges = ((offset - first) * kind.itemsize for offset in (start, stop))
        data = self.files.shard(self.shards[number]).read(next(edges), next(edges), 0, ReadPass())
        return list(self._spellings[np.frombuffer(data, kind)].tolist())

    def text_keys(self, documents: Documents, rows: Ints) -> Keys:
        """Hashes the text of some rows of `documents_in`, and notes it there."""
        unread = rows[documents["text"][rows] == 0]
        starts, stops = documents["start"][unread], documents["stop"][unread]
        is_apart = starts[1:] - stops[:-1] > _MAX_GAP
        is_apart |= np.diff(self._edges.searchsorted(starts, "right") + starts // _MAX_READ) > 0

        def read(run: Ints) -> list[int]:
            first = int(starts[run[0]])
            tokens = self.spelled(first, int(stops[run[-1]]))
            spans = zip((starts[run] - first).tolist(), (stops[run] - first).tolist(), strict=True)
            return [xxhash.xxh3_64_intdigest(b"".join(tokens[a:b])) for a, b in spans]

        runs = filter(len, np.split(np.arange(len(unread)), np.flatnonzero(is_apart) + 1))
        found = itertools.chain.from_iterable(prefetch_map(read, runs, self._concurrency))
        documents["text"][unread] = np.fromiter(found, np.uint64, len(unread))
        return np.asarray(documents["text"][rows])


@functools.lru_cache(maxsize=2)
def _spellings_in(tokenizer: bytes) -> NDArray[np.object_]:
    ids = token_ids(msgspec.json.decode(tokenizer))
    table = np.full(max(ids.values()) + 1, b"", object)
    table[list(ids.values())] = np.array([token.encode() for token in ids], object)
    return table


def _hash(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(parts).encode())


class _Pairing:
    """Pairs the items of two lists, by one kind of key after another."""

    def __init__(self, old_count: int, new_count: int) -> None:
        self.partners = np.full(old_count, -1)
        self._is_taken = np.zeros(new_count, bool)

    def unpaired(self) -> tuple[Ints, Ints]:
        return np.flatnonzero(self.partners < 0), np.flatnonzero(~self._is_taken)

    def paired(self) -> tuple[Ints, Ints]:
        return np.flatnonzero(self.partners >= 0), self.partners[self.partners >= 0]

    def add(self, old: Ints, old_keys: Keys, new: Ints, new_keys: Keys) -> None:
        """Items that share a key are paired in their order."""
        by_old, by_new = np.argsort(old_keys, kind="stable"), np.argsort(new_keys, kind="stable")
        old_keys, new_keys = old_keys[by_old], new_keys[by_new]
        earlier = np.arange(len(old)) - old_keys.searchsorted(old_keys)
        places = new_keys.searchsorted(old_keys) + earlier
        is_found = places < new_keys.searchsorted(old_keys, "right")
        self.partners[old[by_old[is_found]]] = partners = new[by_new[places[is_found]]]
        self._is_taken[partners] = True


class Match(NamedTuple):
    """Where the tokens of an old version lie in a new one."""

    old: VersionText
    new: VersionText
    moved: Translation  # The shards and the documents that have kept their length.
    resized: Ranges  # The other documents, which an edit or more merges have changed.
    new_starts: Ints
    new_stops: Ints
    seq_len: int

    def forward(self, tokens: Ranges) -> Ranges:
        """In a document that has changed its length, an edge moves by less than `seq_len`."""
        _, documents, starts, stops = self.resized.overlaps(tokens.starts, tokens.stops)
        edges = np.stack([starts, stops], axis=1) - self.resized.starts[documents, None]
        lengths = (self.resized.stops - self.resized.starts)[documents, None]
        new_lengths = (self.new_stops - self.new_starts)[documents, None]
        scaled = edges * new_lengths // lengths
        is_inside = ((edges > 0) & (edges < lengths)).any(axis=1)
        rows = np.flatnonzero(is_inside & (np.maximum(lengths, new_lengths)[:, 0] > self.seq_len))
        groups = list(filter(len, np.split(rows, np.flatnonzero(np.diff(documents[rows])) + 1)))

        def align(own: Ints) -> Ints:
            at = documents[own[0]]
            old = self.old.spelled(int(self.resized.starts[at]), int(self.resized.stops[at]))
            new = self.new.spelled(int(self.new_starts[at]), int(self.new_stops[at]))
            return _aligned(old, new, edges[own])

        aligned = prefetch_map(align, groups, storage.io_concurrency(self.old.files.folder))
        for own, found in zip(groups, aligned, strict=True):
            scaled[own] = found
        return self.moved(tokens) | Ranges.of(*(self.new_starts[documents, None] + scaled).T)

    def backward(self, documents: Ranges) -> Ranges:
        held = documents.holds(self.new_starts)
        resized = Ranges.of(self.resized.starts[held], self.resized.stops[held])
        return self.moved.inverse()(documents) | resized


def match(
    old: VersionText, held: Ranges, trained: Ranges, new: VersionText, free: Ranges, seq_len: int
) -> Match:
    """Looks for the documents `held` among the documents `free`. Only the `trained` ones matter."""
    shards = _Pairing(len(old.shards), len(new.shards))
    for with_source in (True, False):
        a, b = shards.unpaired()
        shards.add(a, old.shard_keys(with_source)[a], b, new.shard_keys(with_source)[b])
    a, b = shards.unpaired()
    held, free = held & Ranges.of(*old.spans_of(a)), free & Ranges.of(*new.spans_of(b))
    before = after = np.empty(0, _DOCUMENT)
    if free and trained & held:
        before, after = _paired_documents(old, held, trained, new, free)
    is_kept = _lengths(before) == _lengths(after)
    a, b = shards.paired()
    starts, stops = old.spans_of(a)
    moved = Translation.of(
        np.append(starts, before["start"][is_kept]),
        np.append(stops, before["stop"][is_kept]),
        np.append(new.spans_of(b)[0], after["start"][is_kept]),
    )
    resized = Ranges(before["start"][~is_kept], before["stop"][~is_kept])
    return Match(
        old, new, moved, resized, after["start"][~is_kept], after["stop"][~is_kept], seq_len
    )


def _lengths(documents: Documents) -> Ints:
    return np.asarray(documents["stop"] - documents["start"])


def _paired_documents(
    old: VersionText, held: Ranges, trained: Ranges, new: VersionText, free: Ranges
) -> tuple[Documents, Documents]:
    before, after = old.documents_in(held), new.documents_in(free)
    pairing = _Pairing(len(before), len(after))
    a, b = pairing.unpaired()
    pairing.add(a, before["origin"], b, after["origin"])

    # Reading text is the dear part. With one tokenizer, equal texts have equal lengths.
    a, b = pairing.unpaired()
    is_same = old.files.manifest.tokenizer_sha256 == new.files.manifest.tokenizer_sha256
    old_kinds, new_kinds = _lengths(before)[a] * is_same, _lengths(after)[b] * is_same
    is_trained = trained.count_below(before["stop"][a]) > trained.count_below(before["start"][a])
    kinds = np.intersect1d(old_kinds[is_trained], new_kinds)
    a, b = a[np.isin(old_kinds, kinds)], b[np.isin(new_kinds, kinds)]
    pairing.add(a, old.text_keys(before, a), b, new.text_keys(after, b))
    a, b = pairing.paired()
    return before[a], after[b]


def _aligned(old: list[bytes], new: list[bytes], offsets: Ints) -> Ints:
    """Translates offsets between the tokens of two forms of a text, by the passages they share."""
    old_edges, new_edges = (np.cumsum([0, *map(len, tokens)]) for tokens in (old, new))
    sources, targets = _anchors(b"".join(old), b"".join(new))
    places = old_edges[offsets]
    at = np.minimum(sources.searchsorted(places, "right"), len(sources) - 1) - 1
    inside = (places - sources[at]) * np.diff(targets)[at] // np.diff(sources)[at]
    return np.asarray(new_edges.searchsorted(targets[at] + inside))


def _anchors(old: bytes, new: bytes) -> tuple[Ints, Ints]:
    """Returns rising places in either text at which they agree, with their starts and ends."""
    sources = targets = np.empty(0, np.int64)
    if old != new and min(len(old), len(new)) > _LANDMARK_BYTES:
        (old_keys, old_places), (new_keys, new_places) = _landmarks(old), _landmarks(new)
        _, a, b = np.intersect1d(old_keys, new_keys, assume_unique=True, return_indices=True)
        order = np.argsort(old_places[a])
        sources, targets = old_places[a][order], np.maximum.accumulate(new_places[b][order])
    return np.r_[0, sources, len(old)], np.r_[0, targets, len(new)]


def _landmarks(text: bytes) -> tuple[Keys, Ints]:
    """Hashes some short passages that occur only once, chosen by their content."""
    words = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    count = len(text) - _LANDMARK_BYTES
    keys = functools.reduce(
        derive, (words[at + 1 :][:count] for at in range(0, _LANDMARK_BYTES, 8))
    )
    places = np.flatnonzero(keys % np.uint64(_LANDMARK_SPACING) == 0)
    keys, firsts, counts = np.unique(keys[places], return_index=True, return_counts=True)
    return keys[counts == 1], 1 + places[firsts[counts == 1]]
