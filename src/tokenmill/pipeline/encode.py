"""encode: turns each planned shard into a .bin file of token ids and its .idx file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.corpus.job import Job
from tokenmill.corpus.ledger import NOTHING_TO_TRAIN_ON, Drop, DropRecord, bad
from tokenmill.corpus.selection import BlockSlice, ShardPlan
from tokenmill.corpus.store import Blob, Store, in_dataset
from tokenmill.corpus.texts import Texts, batches, buffers, texts_of
from tokenmill.dataset import layout
from tokenmill.dataset.details import encode_index
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import token_type_for
from tokenmill.dataset.roles import Framing
from tokenmill.display import byte_size, counted, quoted
from tokenmill.parallel import prefetch_map
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.keeping import TokenizerRef
from tokenmill.pipeline.sharing import link_shards
from tokenmill.pipeline.train import BuildTokenizer
from tokenmill.recipe import Recipe
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.chat import BadChat, RenderedText
from tokenmill.tokenizer.model import Tokenizer, dedicated_unk_id, reserved_id_cause, reserved_ids
from tokenmill.tokenizer.preparing import lost_bytes
from tokenmill.tokenizer.rendering import Rendering, SourceRenderer, renderer_for
from tokenmill.tokenizer.spec import spec_of

_Engine = engines.GigatokenEngine | engines.ReferenceEngine
_Unusable = dict[int, Drop]  # By row.


class ShardEncoder:
    """Encodes a shard's documents, batch by batch.

    Attributes:
        tokenizer: The tokenizer as the engine gets it, which parses the source's control tokens.
        masks: The loss mask of each batch, if the source has one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        framing: Framing,
        use_all_cores: bool,
        rendering: Rendering | None = None,
    ) -> None:
        renderer = renderer_for(tokenizer, rendering) if rendering else None
        self.tokenizer = renderer.encoder.tokenizer if renderer else tokenizer
        self._renderer = renderer if renderer and renderer.changes_text else None
        self._has_mask, self._use_all_cores = bool(rendering and rendering.has_mask), use_all_cores
        self._before, self._after = tokenizer.special_tokens.frame(framing)
        self._unk = dedicated_unk_id(tokenizer)
        self._is_reserved = np.zeros(tokenizer.vocab_size, bool)
        self._is_reserved[list(reserved_ids(self.tokenizer))] = True
        self._documents_seen = 0
        self.token_type = token_type_for(tokenizer.vocab_size)
        self.lengths: list[NDArray[np.int64]] = []
        self.masks: list[NDArray[np.bool_]] = []
        self.drops: list[DropRecord] = []
        self.counted: Counter[str] = Counter()
        self.text_bytes = 0

    def encode(self, texts: Texts, parts: pa.Array | None = None) -> Iterator[NDArray[Any]]:
        """Yields the framed ids of the documents that are kept. Grouped ones have `parts`."""
        file, parts = self.tokenizer.file, pa.nulls(len(texts)) if parts is None else parts
        for batch in batches(texts, engines.engine(file).batch_bytes):
            own, parts = parts[: len(batch)], parts[len(batch) :]
            engine = engines.engine(file)  # It is renewed from time to time.
            # A document that is too large for anything is a batch of its own.
            size, reference_limit = len(buffers(batch)[0]), engines.ReferenceEngine.document_limit
            if size > engine.document_limit:
                self._drop(0, bad("too_large", _too_large_cause(engine.document_limit)))
            elif self._renderer and size > reference_limit:
                self._drop(0, bad("too_large", _too_large_to_render_cause(reference_limit)))
            else:
                try:
                    yield self._encode_batch(engine, batch, own)
                except engines.UncuttableDocument:
                    self._drop(0, bad("too_large", _uncuttable_cause(reference_limit)))
            self._documents_seen += len(batch)
            progress.advance(size)

    def _encode_batch(self, engine: _Engine, batch: Texts, parts: pa.Array) -> NDArray[Any]:
        # To share one very large document among cores, gigatoken would hold its ids twice.
        parallel = self._use_all_cores and len(batch) > 1
        by_engine, unusable = partial(engine.encode, parallel=parallel), _Unusable()
        if self._renderer:
            rendered = self._render(self._renderer, batch, parts, unusable)
            (ids, offsets), mask, forged = self._renderer.encoder.encode(rendered, by_engine)
            unusable |= {
                row: bad("special_token", _forged_cause(token)) for row, token in forged.items()
            }
            batch = texts_of([document.text.encode() for document in rendered])
        else:
            ids, offsets = by_engine(batch)
        may_hold_special = engine.may_yield_special or bool(self._renderer)
        kept = self._drop_unusable(ids, offsets, may_hold_special, unusable)
        lengths = np.diff(offsets)
        if self._has_mask:
            self.masks.append(mask[np.repeat(kept, lengths)])
        if not kept.all():
            ids, lengths = ids[np.repeat(kept, lengths)], lengths[kept]
        if self._unk is not None:
            self.counted["unknown_tokens"] += int(np.count_nonzero(ids == self._unk))
        self.counted["lost_bytes"] += lost_bytes(spec_of(self.tokenizer.file), batch)
        self.text_bytes += int(np.diff(buffers(batch)[1])[kept].sum())
        return self._frame(ids, lengths)

    def _render(
        self, renderer: SourceRenderer, batch: Texts, parts: pa.Array, unusable: _Unusable
    ) -> list[RenderedText]:
        """Returns an empty text for each document that it adds to `unusable`."""
        rendered = []
        for row, (text, own) in enumerate(zip(batch.to_pylist(), parts.to_pylist(), strict=True)):
            try:
                document = renderer.render(text.decode(), own)
                if self._has_mask and not document.trained:
                    unusable[row] = Drop(NOTHING_TO_TRAIN_ON)
            except BadChat as cause:
                unusable[row] = bad("invalid_chat", str(cause))
            rendered.append(RenderedText("") if row in unusable else document)
            for notice in rendered[-1].notices:
                self.counted[notice] += 1
        return rendered

    def _drop(self, row: int, drop: Drop) -> None:
        number = self._documents_seen + row
        self.drops.append(DropRecord(**drop._asdict(), file=0, member=None, record=number))

    def _drop_unusable(
        self,
        ids: NDArray[np.uint32],
        offsets: NDArray[np.int64],
        may_hold_special: bool,
        known: _Unusable,
    ) -> NDArray[np.bool_]:
        """Drops documents with no tokens or with a special one, and says which are kept."""
        if len(ids) and ids.max() >= len(self._is_reserved):  # It would wrap around as a uint16.
            raise RuntimeError(f"The engine gave id {ids.max()}, which is past the vocabulary.")
        unusable = {int(row): Drop("no_tokens") for row in np.flatnonzero(np.diff(offsets) == 0)}
        if may_hold_special:
            places = np.flatnonzero(self._is_reserved[ids])
            rows, firsts = np.unique(offsets.searchsorted(places, "right") - 1, return_index=True)
            for row, token in zip(rows.tolist(), ids[places[firsts]].tolist(), strict=True):
                unusable[row] = bad("special_token", reserved_id_cause(self.tokenizer, token))
        unusable |= known
        for row in sorted(unusable):
            self._drop(row, unusable[row])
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


def _too_large_to_render_cause(limit: int) -> str:
    return (
        f"it is larger than {byte_size(limit)}, the limit for a chat or with fim. Split it, or set "
        "max_length on its source."
    )


def _forged_cause(token: str) -> str:
    return (
        f"text in it encodes to the control token {quoted(token)}. Remove that text, or use a "
        "tokenizer that cannot spell the token."
    )


class EncodingSettings(Struct, frozen=True):
    """What all shards of a source are encoded with."""

    dataset: str
    tokenizer: TokenizerRef
    framing: Framing
    engine_versions: dict[str, str]
    rendering: Rendering | None = None


class MaskFile(Struct, frozen=True):
    blob: Blob
    sha256: str
    trained_token_count: int


class ShardFiles(Struct, frozen=True):
    tokens: Blob
    index: Blob
    sha256: str
    index_sha256: str
    token_count: int
    document_count: int
    text_bytes: int
    checksum: str  # The XXH3-128 of the tokens, taken with their SHA-256 as they were written.
    mask: MaskFile | None = None


class EncodeResult(Struct, frozen=True):
    files: ShardFiles | None  # There are none if every document was dropped.
    # The result is reused wherever the same documents lie, so it cannot hold their origins.
    # A drop's `record` is the document's number in the plan, from 0.
    drops: list[DropRecord]
    counted: dict[str, int]
    fallback_reason: str | None
    linked_from: str | None = None  # The dataset from which it has its files.


class EncodeJob(Job[EncodeResult], frozen=True):
    stage = "encode"
    kind = "encode"
    activity = "Encoding"
    unkeyed = ("use_all_cores",)

    plan: ShardPlan
    settings: EncodingSettings
    use_all_cores: bool

    def describe(self) -> str:
        return self.plan.label

    def input_bytes(self) -> int:
        return self.plan.text_bytes

    def holds_gil(self) -> bool:
        return self.settings.rendering is not None

    def input_paths(self) -> Iterable[str]:
        return self.plan.origins.path, self.settings.tokenizer.file.path

    def run(self, store: Store) -> EncodeResult:
        settings, tokenizer = self.settings, self.settings.tokenizer.open(store)
        encoder = ShardEncoder(tokenizer, settings.framing, self.use_all_cores, settings.rendering)
        folder = store.url_of(in_dataset(self.settings.dataset, layout.SHARD_TOKENS.folder()))
        concurrency = min(3, store.io_concurrency)

        def read(part: BlockSlice) -> tuple[Texts, pa.Array | None]:
            return part.read_texts(store), part.read_parts(store) if settings.rendering else None

        with storage.draft(folder) as draft:
            for documents in prefetch_map(read, self.plan.read_slices(store), concurrency):
                for tokens in encoder.encode(*documents):
                    draft.write(tokens.data)
            files = self._commit(store, draft, encoder) if draft.size else None
        fallback_reason = engines.fallback_reason(encoder.tokenizer.file)
        return EncodeResult(files, encoder.drops, dict(+encoder.counted), fallback_reason)

    def _commit(self, store: Store, draft: storage.Draft, encoder: ShardEncoder) -> ShardFiles:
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
            draft.checksum,
            self._write_mask(store, np.concatenate(encoder.masks)) if encoder.masks else None,
        )

    def _write_mask(self, store: Store, mask: NDArray[np.bool_]) -> MaskFile:
        data = np.packbits(mask, bitorder="little").tobytes()
        path = in_dataset(self.settings.dataset, layout.SHARD_MASK.path(sha256=sha256(data)))
        storage.write(store.url_of(path), data)
        return MaskFile(Blob(path, len(data)), sha256(data), int(np.count_nonzero(mask)))


class EncodedShard(NamedTuple):
    job: EncodeJob
    result: EncodeResult

    def fingerprint(self) -> str:
        return self.job.cache_entry

    def dropped_documents(self) -> list[int]:
        """Returns the numbers, in the plan, of the documents that the shard lacks."""
        return [drop.record for drop in self.result.drops]


def plan_encoding(
    recipe: Recipe, plans: list[ShardPlan], chosen: BuildTokenizer, workers: int
) -> list[EncodeJob]:
    settings = [
        EncodingSettings(
            recipe.name,
            chosen.ref,
            "none" if source.chat else recipe.framing,  # The template frames a chat.
            engines.engine_versions(),
            rendering,
        )
        for source, rendering in zip(recipe.sources, chosen.renderings, strict=True)
    ]
    use_all_cores = len(plans) < 2 * workers  # With more shards, the tasks alone fill the cores.
    return [EncodeJob(plan, settings[plan.source], use_all_cores) for plan in plans]


def encode(build: Build, plans: list[ShardPlan], tokenizer: BuildTokenizer) -> list[EncodedShard]:
    with build.runner.stage("encode"):
        jobs = plan_encoding(build.recipe, plans, tokenizer, build.runner.workers)
        # What is found damaged may be linked to a file that is damaged too.
        may_link = not (build.options.repair or build.runner.damaged)
        results = build.runner.map(
            jobs, supply=partial(link_shards, build.store) if may_link else None
        )
    for reason in filter(None, dict.fromkeys(result.fallback_reason for result in results)):
        build.warn(
            f"This tokenizer is encoded by `tokenizers`, many times slower, because {reason}."
        )
    tokens = sum(result.files.token_count for result in results if result.files)
    build.runner.end_stage("encode", counted(tokens, "token"))
    return list(map(EncodedShard, jobs, results))
