"""validate: reads each new shard back from the store, checks it, and writes its details."""

from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill.checks.excerpts import excerpt_problem, rendered_problem
from tokenmill.checks.shards import ExpectedShard, ShardScan, scan_mask, scan_shard
from tokenmill.errors import DatasetError
from tokenmill.jobs.job import Job
from tokenmill.jobs.receipts import forget
from tokenmill.stages.encode import EncodedShard, ShardFiles
from tokenmill.stages.rendering import SourceRenderer, renderer_for
from tokenmill.store.store import Blob, Store
from tokenmill.tokenizer.model import Tokenizer

_EXCERPTS_PER_SLICE = 4


class ValidateResult(Struct, frozen=True, omit_defaults=True):
    chunks: Blob
    statistics: Blob
    mask_chunks: Blob | None = None


class ValidateJob(Job[ValidateResult], frozen=True):
    stage = "validate"

    shard: EncodedShard
    files: ShardFiles

    def describe(self) -> str:
        return self.shard.job.describe()

    def input_bytes(self) -> int:
        return self.files.tokens.size

    def input_paths(self) -> Iterable[str]:
        return [self.files.tokens.path]

    def run(self, store: Store) -> ValidateResult:
        files, settings = self.files, self.shard.job.settings
        tokenizer = settings.tokenizer.open(store)
        renderer = renderer_for(tokenizer, settings.rendering) if settings.rendering else None
        counts, allowed = (
            (files.token_count, files.document_count),
            renderer.control_ids if renderer else (),
        )
        scan = scan_shard(
            store.url_of(files.tokens.path),
            store.url_of(files.index.path),
            ExpectedShard(files.sha256, files.index_sha256, *counts, allowed),
            tokenizer,
            settings.framing,
        )
        mask_chunks = None
        if mask := files.mask:
            url = store.url_of(mask.blob.path)
            problem, mask_chunks = scan_mask(
                url, mask.sha256, files.token_count, mask.trained_token_count
            )
            if problem:
                scan.problems[url] = problem
        if problem := next(self._problems(store, scan, tokenizer, renderer), None):
            forget(self.shard.job, store)
            raise DatasetError(
                f"Validation failed for {self.describe()}: {problem}. Nothing was published. The "
                "next run encodes this shard again; if that fails too, check the store's disks."
            )
        statistics = msgspec.json.encode(scan.statistics)
        return ValidateResult(
            store.put_detail(settings.dataset, "chunks", scan.chunks),
            store.put_detail(settings.dataset, "statistics.json", statistics),
            store.put_detail(settings.dataset, "chunks", mask_chunks) if mask_chunks else None,
        )

    def _problems(
        self, store: Store, scan: ShardScan, tokenizer: Tokenizer, renderer: SourceRenderer | None
    ) -> Iterator[str]:
        """Yields what is wrong. Only the first problem means anything."""
        url, job = store.url_of(self.files.tokens.path), self.shard.job
        for where, problem in scan.problems.items():
            yield f"{where} {problem}"
        if self.files.document_count + len(self.shard.result.drops) != job.plan.document_count:
            yield f"{url} does not hold the {job.plan.document_count:,} documents planned for it"
        framing, mask = job.settings.framing, self.files.mask
        for document, text in self._excerpts(store):
            start, stop = scan.offsets[document : document + 2].tolist()
            if renderer:
                mask_url, rendered = (
                    store.url_of(mask.blob.path) if mask else None,
                    renderer.render(str(text, "utf-8")),
                )
                found = rendered_problem(
                    url, mask_url, start, stop, rendered, renderer.encoder, framing
                )
            else:
                found = excerpt_problem(url, start, stop, text, tokenizer, framing)
            if found:
                yield f"{url}, document {document:,}, {found}"

    def _excerpts(self, store: Store) -> Iterator[tuple[int, memoryview]]:
        """Yields some documents of the first and last blocks, with their numbers in the shard."""
        plan, dropped = self.shard.job.plan, np.array(self.shard.dropped_documents(), np.int64)
        for number in dict.fromkeys([0, len(plan.slices) - 1]):
            block, in_block = (
                plan.slices[number].selected.block,
                plan.slices[number].read_rows(store),
            )
            first = plan.document_count - len(in_block) if number else 0
            rows = np.arange(first, first + len(in_block))
            rows = rows[~np.isin(rows, dropped)]
            spread = np.linspace(0, len(rows) - 1, min(len(rows), _EXCERPTS_PER_SLICE)).astype(int)
            for row in rows[spread].tolist():
                document = row - int(np.searchsorted(dropped, row))
                at = int(in_block[row - first])
                yield document, memoryview(block.read_texts(store, at, at + 1)[0].as_buffer())


def plan_validation(shards: list[EncodedShard]) -> list[ValidateJob]:
    return [ValidateJob(shard, shard.result.files) for shard in shards if shard.result.files]
