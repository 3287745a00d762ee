"""validate: reads each new shard back from the store, checks it, and writes its details."""

from collections.abc import Iterator
from functools import partial

import msgspec
import numpy as np
from msgspec import Struct

from tokenmill import storage
from tokenmill.checks.excerpts import excerpt_problem
from tokenmill.checks.shards import ExpectedShard, scan_shard
from tokenmill.errors import DatasetError
from tokenmill.format.roles import Framing
from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.build import Build, timed
from tokenmill.stages.encode import Files, Shard
from tokenmill.stages.jobs import Job, receipt_path
from tokenmill.stages.shard import texts_in
from tokenmill.stages.train import Made, Trained, open_tokenizer
from tokenmill.storage import urls

_EXCERPTS_OF_A_PIECE = 4


class Validated(Struct, frozen=True):
    chunks: Blob
    statistics: Blob
    excerpts: int


@timed("validate")
def validate(build: Build, shards: list[Shard], trained: Trained) -> dict[Blob, Validated]:
    """The result for each .bin file."""
    framing, made = build.recipe.framing, trained.made
    written = [(shard, shard.encoded.files) for shard in shards if shard.encoded.files]
    jobs = [
        Job(
            shard.label,
            partial(validate_shard, build.store, build.dataset_path, shard, files, made, framing),
            Validated,
            receipt_path("validate", shard.receipt, files, made.special_tokens),
            files.tokens.size,
            [shard.receipt],
        )
        for shard, files in written
    ]
    rewritten = {job.receipt for job in jobs if job.needs[0] in build.stages["encode"].ran}
    results = build.run("validate", jobs, again=rewritten)
    return {files.tokens: result for (_, files), result in zip(written, results, strict=True)}


def validate_shard(
    store: str, dataset_path: str, shard: Shard, files: Files, made: Made, framing: Framing
) -> Validated:
    tokenizer = open_tokenizer(store, made)
    url = urls.join(store, files.tokens.path)
    expected = ExpectedShard(
        files.sha256, files.index_sha256, files.token_count, files.document_count
    )
    scan = scan_shard(url, urls.join(store, files.index.path), expected, tokenizer, framing)
    problems = [f"{where} {problem}" for where, problem in scan.problems.items()]
    if files.document_count + len(shard.encoded.drops) != shard.plan.count:
        problems.append(f"{url} does not hold the {shard.plan.count:,} documents planned for it")
    excerpts = 0
    for document, text in () if problems else _excerpts(store, shard):
        excerpts += 1
        start, stop = scan.offsets[document : document + 2].tolist()
        if problem := excerpt_problem(url, start, stop, text, tokenizer, framing):
            problems.append(f"{url}, document {document:,}, {problem}")
            break
    if problems:
        storage.remove(urls.join(store, shard.receipt))
        raise DatasetError(
            f"Validation failed for {shard.label}: {problems[0]}. Nothing was published. "
            "The next run encodes this shard again; if that fails too, check the store's disks."
        )
    return Validated(
        blobs.put_detail(store, dataset_path, "chunks", scan.chunks),
        blobs.put_detail(
            store, dataset_path, "statistics.json", msgspec.json.encode(scan.statistics)
        ),
        excerpts,
    )


def _excerpts(store: str, shard: Shard) -> Iterator[tuple[int, memoryview]]:
    """Documents from the shard's first and last blocks, with their numbers in the shard."""
    plan = shard.plan
    dropped = np.array([drop.document for drop in shard.encoded.drops], np.int64)
    for piece in dict.fromkeys([0, len(plan.pieces) - 1]):
        texts = texts_in(store, plan.pieces[piece], plan.split)
        first = plan.count - len(texts) if piece else 0
        rows = np.setdiff1d(np.arange(first, first + len(texts)), dropped)
        spread = np.linspace(0, len(rows) - 1, min(len(rows), _EXCERPTS_OF_A_PIECE)).astype(int)
        for row in rows[spread].tolist():
            number = row - int(np.searchsorted(dropped, row))
            yield number, memoryview(texts[row - first].as_buffer())
