"""encode: turns each planned shard into a .bin file of token ids and its .idx file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.display import byte_size
from tokenmill.documents.ledger import BAD, DropRecord
from tokenmill.documents.texts import Texts, batches, buffers
from tokenmill.format.hashing import sha256
from tokenmill.format.index import encode_index
from tokenmill.format.manifest import token_type_for
from tokenmill.format.roles import Framing
from tokenmill.jobs.job import Job
from tokenmill.recipe import Recipe
from tokenmill.stages.shard import ShardPlan
from tokenmill.stages.train import TokenizerRef
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store, in_dataset
from tokenmill.threads import prefetch_map
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.model import Tokenizer, dedicated_unk_id, reserved_id_cause, reserved_ids
from tokenmill.tokenizer.preparing import lost_bytes
from tokenmill.tokenizer.spec import spec_of


class EncodingSettings(Struct, frozen=True):
    """What all shards of a build are encoded with."""

    dataset: str
    tokenizer: TokenizerRef
    framing: Framing
    engine_versions: dict[str, str]


class ShardFiles(Struct, frozen=True):
    tokens: Blob
    index: Blob
    sha256: str
    index_sha256: str
    token_count: int
    document_count: int
    text_bytes: int


class EncodeResult(Struct, frozen=True):
    files: ShardFiles | None  # There are none if every document was dropped.
    # The result is reused wherever the same documents lie, so it cannot hold their origins.
    # A drop's `record` is the document's number in the plan, from 0.
    drops: list[DropRecord]
    counted: dict[str, int]
    fallback_reason: str | None


class EncodeJob(Job[EncodeResult], frozen=True):
    stage = "encode"
    revision = 2
    unkeyed = ("use_all_cores",)

    plan: ShardPlan
    settings: EncodingSettings
    use_all_cores: bool

    def describe(self) -> str:
        return self.plan.label

    def input_bytes(self) -> int:
        return self.plan.text_bytes

    def input_paths(self) -> Iterable[str]:
        return self.plan.origins.path, self.settings.tokenizer.file.path

    def run(self, store: Store) -> EncodeResult:
        tokenizer = self.settings.tokenizer.open(store)
        encoder = ShardEncoder(tokenizer, self.settings.framing, self.use_all_cores)
        folder = store.url_of(in_dataset(self.settings.dataset, layout.SHARD_TOKENS.folder()))
        concurrency = min(3, store.io_concurrency)
        with storage.draft(folder) as draft:
            for texts in prefetch_map(lambda s: s.read_texts(store), self.plan.slices, concurrency):
                for tokens in encoder.encode(texts):
                    draft.write(tokens.data)
            files = self._commit(store, draft, encoder) if draft.size else None
        fallback_reason = engines.fallback_reason(tokenizer.file)
        return EncodeResult(files, encoder.drops, dict(+encoder.counted), fallback_reason)

    def _commit(self, store: Store, draft: storage.Draft, encoder: "ShardEncoder") -> ShardFiles:
        lengths = np.concatenate(encoder.lengths)
        index = encode_index(lengths, encoder.token_type.itemsize)
        name, dataset = sha256(f"{draft.sha256}{sha256(index)}".encode()), self.settings.dataset
        tokens_path = in_dataset(dataset, layout.SHARD_TOKENS.path(sha256=name))
        index_path = in_dataset(dataset, layout.SHARD_INDEX.path(sha256=name))
        draft.commit(store.url_of(tokens_path))
        storage.write(store.url_of(index_path), index)
        return ShardFiles(
            Blob(tokens_path, draft.size),
            Blob(index_path, len(index)),
            draft.sha256,
            sha256(index),
            int(lengths.sum()),
            len(lengths),
            encoder.text_bytes,
        )


class EncodedShard(NamedTuple):
    job: EncodeJob
    result: EncodeResult

    def fingerprint(self) -> str:
        return self.job.receipt

    def dropped_documents(self) -> list[int]:
        """Returns the numbers, in the plan, of the documents that the shard lacks."""
        return [drop.record for drop in self.result.drops]


def plan_encoding(
    recipe: Recipe, plans: list[ShardPlan], tokenizer: TokenizerRef, workers: int
) -> list[EncodeJob]:
    settings = EncodingSettings(recipe.name, tokenizer, recipe.framing, engines.engine_versions())
    use_all_cores = len(plans) < 2 * workers  # With more shards, the tasks alone fill the cores.
    return [EncodeJob(plan, settings, use_all_cores) for plan in plans]


class ShardEncoder:
    """Encodes a shard's documents, batch by batch, and keeps its accounts."""

    def __init__(self, tokenizer: Tokenizer, framing: Framing, use_all_cores: bool) -> None:
        self._tokenizer, self._use_all_cores = tokenizer, use_all_cores
        self._before, self._after = tokenizer.special_tokens.frame(framing)
        self._unk = dedicated_unk_id(tokenizer)
        self._is_reserved = np.zeros(tokenizer.vocab_size, bool)
        self._is_reserved[list(reserved_ids(tokenizer))] = True
        self._documents_seen = 0
        self.token_type = token_type_for(tokenizer.vocab_size)
        self.lengths: list[NDArray[np.int64]] = []
        self.drops: list[DropRecord] = []
        self.counted: Counter[str] = Counter()
        self.text_bytes = 0

    def encode(self, texts: Texts) -> Iterator[NDArray[Any]]:
        """Yields the framed ids of the documents that are kept."""
        file = self._tokenizer.file
        for batch in batches(texts, engines.engine(file).batch_bytes):
            engine = engines.engine(file)  # It is renewed from time to time.
            sizes = np.diff(buffers(batch)[1])
            if sizes[0] > engine.document_limit:  # Such a document is a batch of its own.
                self._drop(0, BAD, _too_large_cause(engine.document_limit))
            elif encoded := self._encode_or_drop(engine, batch):
                ids, offsets = encoded
                kept = self._drop_unusable(ids, offsets, engine.may_yield_special)
                lengths = np.diff(offsets)
                if not kept.all():
                    ids, lengths = ids[np.repeat(kept, lengths)], lengths[kept]
                if self._unk is not None:
                    self.counted["unknown_tokens"] += int(np.count_nonzero(ids == self._unk))
                self.counted["lost_bytes"] += lost_bytes(spec_of(file), batch)
                self.text_bytes += int(sizes[kept].sum())
                yield self._frame(ids, lengths)
            self._documents_seen += len(batch)
            progress.advance(int(sizes.sum()))

    def _encode_or_drop(
        self, engine: engines.GigatokenEngine | engines.ReferenceEngine, batch: Texts
    ) -> engines.EncodedBatch | None:
        try:
            return engine.encode(batch, self._use_all_cores)
        except engines.UncuttableDocument:  # It is so large that it is a batch of its own.
            self._drop(0, BAD, _uncuttable_cause(engines.ReferenceEngine.document_limit))
            return None

    def _drop(self, row: int, reason: str, cause: str) -> None:
        self.drops.append(DropRecord(reason, 0, None, self._documents_seen + row, cause=cause))

    def _drop_unusable(
        self, ids: NDArray[np.uint32], offsets: NDArray[np.int64], may_hold_special: bool
    ) -> NDArray[np.bool_]:
        """Drops documents with no tokens or with a special one, and says which are kept."""
        if len(ids) and ids.max() >= len(self._is_reserved):  # It would wrap around as a uint16.
            raise RuntimeError(f"The engine gave id {ids.max()}, which is past the vocabulary.")
        unusable = {int(row): ("no_tokens", "") for row in np.flatnonzero(np.diff(offsets) == 0)}
        if may_hold_special:
            places = np.flatnonzero(self._is_reserved[ids])
            rows, firsts = np.unique(offsets.searchsorted(places, "right") - 1, return_index=True)
            for row, token in zip(rows.tolist(), ids[places[firsts]].tolist(), strict=True):
                unusable[row] = BAD, reserved_id_cause(self._tokenizer, token)
        for row in sorted(unusable):
            self._drop(row, *unusable[row])
        kept = np.ones(len(offsets) - 1, bool)
        kept[list(unusable)] = False
        return kept

    def _frame(self, ids: NDArray[np.uint32], lengths: NDArray[np.int64]) -> NDArray[Any]:
        """Narrows the ids to the shard's type, and puts the framing around each document."""
        ends = np.cumsum(lengths)
        places = [ends - lengths] * len(self._before) + [ends] * len(self._after)
        self.lengths.append(lengths + len(places))
        tokens = ids.astype(self.token_type)
        if not places:
            return tokens
        framing = np.tile(self._before + self._after, len(lengths))
        return np.insert(tokens, np.stack(places, axis=1).ravel(), framing)


def _too_large_cause(limit: int) -> str:
    return (
        f"the document is larger than {byte_size(limit)}, the limit for a tokenizer that only "
        "`tokenizers` can encode. Split it, or set max_length on its source."
    )


def _uncuttable_cause(limit: int) -> str:
    return (
        f"it has over {byte_size(limit)} with no space or full stop after a word, and in that a "
        "character that only `tokenizers` can encode. Split it, or set max_length on its source."
    )
