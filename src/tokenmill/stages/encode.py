"""encode: turns each planned shard into a .bin and an .idx file."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.display import byte_size
from tokenmill.documents.texts import Texts, batches, buffers
from tokenmill.format.hashing import key, sha256
from tokenmill.format.index import encode_index
from tokenmill.format.manifest import token_type_for
from tokenmill.format.roles import Framing
from tokenmill.stages.blobs import Blob
from tokenmill.stages.build import Build, timed
from tokenmill.stages.jobs import Job, receipt_path
from tokenmill.stages.shard import Plan, Planned, texts_in
from tokenmill.stages.train import Made, Trained, open_tokenizer
from tokenmill.storage import urls
from tokenmill.threads import prefetch_map
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.model import Tokenizer, dedicated_unk_id, reserved_id_cause, reserved_ids
from tokenmill.tokenizer.spec import spec_of


class Drop(Struct, frozen=True):
    document: int  # among those of the plan
    reason: str
    cause: str


class Files(Struct, frozen=True):
    tokens: Blob
    index: Blob
    sha256: str
    index_sha256: str
    token_count: int
    document_count: int
    text_bytes: int


class Encoded(Struct, frozen=True):
    files: Files | None  # None if every document was dropped
    drops: list[Drop]
    counted: dict[str, int]
    fallback_reason: str | None


class Shard(NamedTuple):
    plan: Plan
    label: str
    encoded: Encoded
    receipt: str


def encode_jobs(
    build: Build, plans: list[Planned], made: Made, after: str = ""
) -> list[Job[Encoded]]:
    framing = build.recipe.framing
    settings = key(build.dataset_path, made, framing, engines.engine_versions())
    parallel = len(plans) < 2 * build.workers  # else the tasks alone fill the cores
    return [
        Job(
            label,
            partial(encode_shard, build.store, build.dataset_path, plan, made, framing, parallel),
            Encoded,
            receipt_path("encode", plan.key, settings),
            plan.size,
            [receipt, after],
        )
        for plan, label, receipt in plans
    ]


@timed("encode")
def encode(build: Build, plans: list[Planned], trained: Trained) -> list[Shard]:
    jobs = encode_jobs(build, plans, trained.made, trained.receipt)
    results = build.run("encode", jobs)
    if reason := results[0].fallback_reason:
        build.warn(
            f"This tokenizer is encoded by `tokenizers`, many times slower, because {reason}."
        )
    return [
        Shard(planned.plan, planned.label, result, job.receipt or "")
        for planned, job, result in zip(plans, jobs, results, strict=True)
    ]


def encode_shard(
    store: str, dataset_path: str, plan: Plan, made: Made, framing: Framing, parallel: bool
) -> Encoded:
    tokenizer = open_tokenizer(store, made)
    encoder = _Encoder(tokenizer, framing, parallel)
    folder = f"{dataset_path}/shards"
    files = None
    with storage.draft(urls.join(store, folder)) as draft:
        width = min(3, storage.io_concurrency(store))
        for texts in prefetch_map(partial(texts_in, store, split=plan.split), plan.pieces, width):
            for tokens in encoder.framed(texts):
                draft.write(tokens.data)
        if draft.size:
            lengths = np.concatenate(encoder.lengths)
            index = encode_index(lengths, encoder.token_type.itemsize)
            name = sha256(f"{draft.sha256}{sha256(index)}".encode())
            draft.commit(f"{name}.bin")
            storage.write(urls.join(store, folder, f"{name}.idx"), index)
            files = Files(
                Blob(f"{folder}/{name}.bin", draft.size),
                Blob(f"{folder}/{name}.idx", len(index)),
                draft.sha256,
                sha256(index),
                int(lengths.sum()),
                len(lengths),
                encoder.text_bytes,
            )
    reason = engines.fallback_reason(tokenizer.file)
    return Encoded(files, encoder.drops, dict(+encoder.counted), reason)


class _Encoder:
    """Encodes a shard's documents, batch by batch, and keeps its accounts."""

    def __init__(self, tokenizer: Tokenizer, framing: Framing, parallel: bool) -> None:
        self._tokenizer, self._parallel = tokenizer, parallel
        self._before, self._after = tokenizer.special_tokens.frame(framing)
        self._unk = dedicated_unk_id(tokenizer)
        self._reserved = np.zeros(tokenizer.vocab_size, bool)
        self._reserved[list(reserved_ids(tokenizer))] = True
        self._seen = 0
        self.token_type = token_type_for(tokenizer.vocab_size)
        self.lengths: list[NDArray[np.int64]] = []
        self.drops: list[Drop] = []
        self.counted: Counter[str] = Counter()
        self.text_bytes = 0

    def framed(self, texts: Texts) -> Iterator[NDArray[Any]]:
        for batch in batches(texts, engines.engine(self._tokenizer.file).batch_bytes):
            engine = engines.engine(self._tokenizer.file)  # renewed from time to time
            sizes = np.diff(buffers(batch)[1])
            if sizes[0] > engine.document_limit:
                self.drops.append(Drop(self._seen, "bad", _too_large(engine.document_limit)))
            else:
                ids, offsets = engine.encode(batch, self._parallel)
                kept = self._screen(ids, offsets, engine.may_yield_special)
                lengths = np.diff(offsets)
                if not kept.all():
                    ids, lengths = ids[np.repeat(kept, lengths)], lengths[kept]
                if self._unk is not None:
                    self.counted["unknown_tokens"] += int(np.count_nonzero(ids == self._unk))
                self.counted["lost_bytes"] += engines.lost_bytes(
                    spec_of(self._tokenizer.file), batch
                )
                self.text_bytes += int(sizes[kept].sum())
                yield self._frame(ids, lengths)
            self._seen += len(batch)
            progress.advance(int(sizes.sum()))

    def _screen(
        self, ids: NDArray[np.uint32], offsets: NDArray[np.int64], look: bool
    ) -> NDArray[np.bool_]:
        """Which documents to keep."""
        if len(ids) and ids.max() >= len(self._reserved):  # narrowing them would wrap in silence
            raise RuntimeError(f"The engine gave id {ids.max()}, which is past the vocabulary.")
        causes = {int(n): ("no_tokens", "") for n in np.flatnonzero(np.diff(offsets) == 0)}
        places = np.flatnonzero(self._reserved[ids]) if look else np.empty(0, np.int64)
        documents, firsts = np.unique(
            np.searchsorted(offsets, places, "right") - 1, return_index=True
        )
        for document, found in zip(documents.tolist(), ids[places[firsts]].tolist(), strict=True):
            causes[document] = "bad", reserved_id_cause(self._tokenizer, found)
        self.drops += [Drop(self._seen + number, *causes[number]) for number in sorted(causes)]
        kept = np.ones(len(offsets) - 1, bool)
        kept[list(causes)] = False
        return kept

    def _frame(self, ids: NDArray[np.uint32], lengths: NDArray[np.int64]) -> NDArray[Any]:
        ends = np.cumsum(lengths)
        sides = [ends - lengths] * len(self._before) + [ends] * len(self._after)
        self.lengths.append(lengths + len(sides))
        narrow = ids.astype(self.token_type)
        if not sides:
            return narrow
        marks = np.tile(self._before + self._after, len(lengths))
        return np.insert(narrow, np.stack(sides, axis=1).ravel(), marks)


def _too_large(limit: int) -> str:
    return (
        f"the document is larger than {byte_size(limit)}, the limit for a tokenizer that only "
        "`tokenizers` can encode. Split it, or set max_length on its source."
    )
