"""validate: reads each new shard back from the store, checks it, and writes its details."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.blocks import PARTS
from tokenmill.corpus.job import Job, forget
from tokenmill.corpus.store import Blob, Store
from tokenmill.dataset.manifest import token_type_for
from tokenmill.dataset.roles import Framing
from tokenmill.display import counted
from tokenmill.errors import DamagedBlobError, DatasetError
from tokenmill.manage.verify import ExpectedShard, ShardScan, scan_mask, scan_shard
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodedShard, ShardFiles
from tokenmill.tokenizer.chat import RenderedText
from tokenmill.tokenizer.engines.controls import ControlEncoder
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.rendering import SourceRenderer, renderer_for
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

_EXCERPTS_PER_SLICE = 4


class ValidateResult(Struct, frozen=True):
    chunks: Blob
    statistics: Blob
    mask_chunks: Blob | None = None


class ValidateJob(Job[ValidateResult], frozen=True):
    stage = "validate"
    kind = "validate"
    activity = "Reading shards back"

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
            ExpectedShard(files.sha256, files.index_sha256, *counts, allowed, files.checksum),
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
            if other := self.shard.result.linked_from:
                raise DamagedBlobError(
                    f"{self.describe()} was taken from the dataset {other}, and {problem}. Run "
                    "`tokenmill verify` on that one.",
                    files.tokens.path,
                )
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
        for document, text, parts in self._excerpts(store):
            start, stop = scan.offsets[document : document + 2].tolist()
            if renderer:
                mask_url, rendered = (
                    store.url_of(mask.blob.path) if mask else None,
                    renderer.render(str(text, "utf-8"), parts),
                )
                found = rendered_problem(
                    url, mask_url, start, stop, rendered, renderer.encoder, framing
                )
            else:
                found = excerpt_problem(url, start, stop, text, tokenizer, framing)
            if found:
                yield f"{url}, document {document:,}, {found}"

    def _excerpts(self, store: Store) -> Iterator[tuple[int, memoryview, list[int] | None]]:
        """Yields some documents of the first and last blocks, with their numbers in the shard."""
        plan, dropped = self.shard.job.plan, np.array(self.shard.dropped_documents(), np.int64)
        slices = plan.read_slices(store)
        for number in dict.fromkeys([0, len(slices) - 1]):
            block, in_block = slices[number].selected.block, slices[number].read_rows(store)
            first = plan.document_count - len(in_block) if number else 0
            rows = np.arange(first, first + len(in_block))
            rows = rows[~np.isin(rows, dropped)]
            spread = np.linspace(0, len(rows) - 1, min(len(rows), _EXCERPTS_PER_SLICE)).astype(int)
            parts = block.read(store, PARTS)[PARTS]
            for row in rows[spread].tolist():
                document = row - int(np.searchsorted(dropped, row))
                at = int(in_block[row - first])
                yield document, memoryview(block.read_text(store, at)), parts[at].as_py()


def validate(build: Build, shards: list[EncodedShard]) -> dict[ShardFiles, ValidateResult]:
    """Returns the result for each shard that has been written."""
    with build.runner.stage("validate"):
        jobs = [ValidateJob(shard, shard.result.files) for shard in shards if shard.result.files]
        # An earlier validation says nothing about a file that has just been written again.
        rewritten = [job for job in jobs if build.runner.has_run(job.shard.job)]
        results = build.runner.map(jobs, rerun=rewritten)
    build.runner.end_stage("validate", f"every token of {counted(len(jobs), 'shard')}")
    return {job.files: result for job, result in zip(jobs, results, strict=True)}


# Cutting a text changes its last tokens, and in one long word perhaps many of them. So an excerpt
# that differs is tried again at the next size before it counts as wrong.
_EXCERPT_BYTES = (4 << 10, 64 << 10, 1 << 20)


def excerpt_problem(
    url: str, start: int, stop: int, text: memoryview, tokenizer: Tokenizer, framing: Framing
) -> str | None:
    """Says how a stored document differs from its text, or returns None if it agrees.

    The document is the tokens from `start` up to `stop` in the shard at `url`.
    """
    spec, token_type = spec_of(tokenizer.file), token_type_for(tokenizer.vocab_size)
    before, after = tokenizer.special_tokens.frame(framing)
    start, stop = start + len(before), stop - len(after)
    for size in _EXCERPT_BYTES:
        is_whole = len(text) <= size
        excerpt = bytes(text[:size]).decode(errors="ignore")
        wanted = spec.encode([excerpt])[0].ids
        if is_whole:
            count = len(wanted) + 1  # One more token shows if the document is too long.
        else:
            count = len(wanted) * 3 // 4
            wanted = wanted[:count]
        found = _read_ids(url, start, min(stop, start + count), token_type)
        if found == wanted:
            if spec.lossless and not _decodes_to(spec, found, excerpt, is_whole):
                return "does not decode to its text"
            return None
        if is_whole:
            break
    return "does not have the ids that `tokenizers` gives its text"


def rendered_problem(
    url: str,
    mask_url: str | None,
    start: int,
    stop: int,
    rendered: RenderedText,
    encoder: ControlEncoder,
    framing: Framing,
) -> str | None:
    """Does the same for a document with control tokens, and compares its mask too."""
    tokenizer = encoder.tokenizer
    is_plain = rendered.controls is None
    if is_plain and (mask_url is None or len(rendered.text) > _EXCERPT_BYTES[-1]):
        return excerpt_problem(
            url, start, stop, memoryview(rendered.text.encode()), tokenizer, framing
        )
    before, after = tokenizer.special_tokens.frame(framing)
    ids, mask = encoder.by_reference(rendered)
    found = _read_ids(url, start, stop, token_type_for(tokenizer.vocab_size))
    if found != [*before, *ids.tolist(), *after]:
        return "does not have the ids that `tokenizers` gives its text"
    if mask_url:
        stored = np.frombuffer(storage.read(mask_url, start // 8, -(-stop // 8)), np.uint8)
        if not np.array_equal(
            np.unpackbits(stored, bitorder="little")[start % 8 :][: len(ids)], mask
        ):
            return "does not have the mask that the offsets of `tokenizers` give it"
    return None


def _read_ids(url: str, start: int, stop: int, token_type: np.dtype[Any]) -> list[int]:
    if stop <= start:
        return []
    data = storage.read(url, start * token_type.itemsize, stop * token_type.itemsize)
    ids: list[int] = np.frombuffer(data, token_type).tolist()
    return ids


def _decodes_to(spec: TokenizerSpec, ids: list[int], excerpt: str, is_whole: bool) -> bool:
    decoded: str = spec.reference.decode(ids, skip_special_tokens=False)
    if is_whole:
        return decoded == spec.normalize(excerpt)
    # The ids may stop in the middle of a character, which then decodes to U+FFFD.
    return spec.normalize(excerpt).startswith(decoded.rstrip("\ufffd"))
