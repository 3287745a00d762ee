"""encode: turns each planned shard into a .bin file of token ids and its .idx file."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.documents.ledger import DropRecord
from tokenmill.format.hashing import sha256
from tokenmill.format.index import encode_index
from tokenmill.format.roles import Framing
from tokenmill.jobs.job import Job
from tokenmill.recipe import Recipe
from tokenmill.stages.rendering import Rendering
from tokenmill.stages.shard import ShardPlan
from tokenmill.stages.shard_encoder import ShardEncoder
from tokenmill.stages.tokenizer import BuildTokenizer
from tokenmill.stages.train import TokenizerRef
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store, in_dataset
from tokenmill.threads import prefetch_map
from tokenmill.tokenizer import engines


class EncodingSettings(Struct, frozen=True, omit_defaults=True):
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


class ShardFiles(Struct, frozen=True, omit_defaults=True):
    tokens: Blob
    index: Blob
    sha256: str
    index_sha256: str
    token_count: int
    document_count: int
    text_bytes: int
    mask: MaskFile | None = None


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
        settings, tokenizer = self.settings, self.settings.tokenizer.open(store)
        encoder = ShardEncoder(tokenizer, settings.framing, self.use_all_cores, settings.rendering)
        folder = store.url_of(in_dataset(self.settings.dataset, layout.SHARD_TOKENS.folder()))
        concurrency = min(3, store.io_concurrency)
        with storage.draft(folder) as draft:
            for texts in prefetch_map(lambda s: s.read_texts(store), self.plan.slices, concurrency):
                for tokens in encoder.encode(texts):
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
        return self.job.receipt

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
            "none" if source.chat_settings() else recipe.framing,  # The template frames a chat.
            engines.engine_versions(),
            rendering,
        )
        for source, rendering in zip(recipe.sources, chosen.renderings, strict=True)
    ]
    use_all_cores = len(plans) < 2 * workers  # With more shards, the tasks alone fill the cores.
    return [EncodeJob(plan, settings[plan.source], use_all_cores) for plan in plans]
