"""What the flow itself spends on a very large build, whose listing and results are made up."""

import itertools
import json
import pickle
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from bench import Bench
from measure import megabytes, row, run, table
from tokenmill.corpus.batch import ORIGIN
from tokenmill.corpus.blocks import (
    BLOCK_BYTES,
    HASH,
    LENGTH,
    AccountedBlock,
    Block,
    Columns,
    TextLayer,
)
from tokenmill.corpus.job import Job, share_out
from tokenmill.corpus.ledger import DropRecord, Ledger
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import BlockChanges, ShardPlan, SplitColumn
from tokenmill.corpus.store import Blob, Partitions, Store
from tokenmill.dataset.hashing import key
from tokenmill.dataset.manifest import encode_manifest
from tokenmill.manage.work_files import DocumentTable
from tokenmill.pipeline.assemble import assemble
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodeResult, ShardFiles, encode
from tokenmill.pipeline.extract import ExtractResult, extract
from tokenmill.pipeline.fetch import FetchResult, fetch
from tokenmill.pipeline.select import select
from tokenmill.pipeline.shard import shard
from tokenmill.pipeline.tables import WrittenTable
from tokenmill.pipeline.train import train
from tokenmill.pipeline.validate import ValidateResult, validate
from tokenmill.recipe.files import load_recipe
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.formats.reader import FilePart
from tokenmill.sources.listing import Listing, SourceFile
from tokenmill.sources.notes import ReadingNotes
from tokenmill.steps.corpus_step import ChangeJob
from tokenmill.steps.dedup.exact import FoundDuplicates
from tokenmill.steps.running import Measured, StepsResult
from tokenmill.storage import FileInfo

_WORKERS_FOR_A_TERABYTE = 10  # A thousand workers would have 100 TB.
_DOCUMENTS_IN_A_BLOCK = 3400
_DOCUMENT_BYTES = BLOCK_BYTES // _DOCUMENTS_IN_A_BLOCK
_RULES = ["gopher_repetition", "gopher_quality", "c4", "fineweb_quality"]


class Shape(NamedTuple):
    suffix: str
    file_bytes: int
    parts: int
    blocks_in_a_part: int
    steps: list[str]


_PARQUET = Shape("parquet", 16 * 8 * BLOCK_BYTES // 3, 16, 8, [])
_WARC = Shape("warc.gz", 1 << 30, 8, 2, _RULES)


class MadeUpRunner(Runner):
    """Gives each job a result of a likely size. It is pickled, as between a flow and a worker."""

    def __init__(self, store: Store, workers: int, shape: Shape) -> None:
        super().__init__(store, workers)
        self.batches, self.making_seconds, self._shape = 0, 0.0, shape
        self._numbers = itertools.count()
        self._documents: dict[Blob, int] = {}

    def execute(self, jobs: Sequence[Job[Any]]) -> list[Any]:
        if jobs[0].stage == "train":
            return super().execute(jobs)
        results = {}
        for batch in share_out(jobs, 2 * self.workers):  # A cluster gets two for each thread.
            pickle.dumps(batch)
            started = time.process_time()
            answer = pickle.dumps(list(map(self._result_of, batch)))
            self.making_seconds += time.process_time() - started
            results.update(zip(map(id, batch), pickle.loads(answer), strict=True))
            self.batches += 1
        return [results[id(job)] for job in jobs]

    def _blob(self, path: str = "work/blobs/{}", size: int = 1000) -> Blob:
        digits = 32 if path.startswith("work/") else 64
        return Blob(path.format(f"{next(self._numbers):0{digits}x}"[::-1]), size)

    def _block(self) -> Block:
        names = (HASH, LENGTH), ("rest_of_hash",), tuple(ORIGIN.names)
        return Block(
            rows=_DOCUMENTS_IN_A_BLOCK,
            documents=_DOCUMENTS_IN_A_BLOCK,
            size=BLOCK_BYTES,
            layers=(TextLayer(self._blob(), 1536, key(next(self._numbers))[:32]),),
            columns=tuple(Columns(own, self._blob()) for own in names),
        )

    def _partitions(self, count: int) -> Partitions:
        return Partitions(self._blob(), list(range(count + 1)), [f"{n:032}" for n in range(count)])

    def _result_of(self, job: Any) -> Any:
        shape = self._shape
        match job.kind:
            case "fetch":
                name = job.files[0].identity
                raw, chunks = self._blob("raw/{}", shape.file_bytes), self._blob()
                return FetchResult({name: raw}, {name: chunks})
            case "split file":
                return [
                    FilePart(n, n + 1, n, shape.file_bytes // shape.parts)
                    for n in range(shape.parts)
                ]
            case "extract":
                blocks = [
                    AccountedBlock(self._block(), Ledger()) for _ in range(shape.blocks_in_a_part)
                ]
                return ExtractResult(blocks, ReadingNotes(), is_complete=True)
            case "steps":
                return self._filtered(job.block)
            case "holdout":
                kept = job.blocks[0].block.documents
                documents = {0: kept - kept // 100, 1: kept // 100}
                sizes = {split: count * _DOCUMENT_BYTES for split, count in documents.items()}
                numbers = range(len(job.blocks))
                return BlockChanges(
                    {
                        n: SplitColumn(
                            dict(documents), dict(sizes), Columns(("split",), self._blob())
                        )
                        for n in numbers
                    }
                )
            case "partition hashes":
                return self._partitions(job.partitions)
            case "find duplicates":
                return FoundDuplicates(BlockChanges(), self._partitions(len(job.group_starts)), [])
            case "list draws":
                return self._partitions(job.partitions)
            case "find moves":
                return self._partitions(len(job.group_starts))
            case "dropped table":
                return [WrittenTable(DocumentTable(self._blob(), self._blob(), job.source))]
            case _ if isinstance(job, ChangeJob):
                return BlockChanges()
            case "cut candidates":
                count = sum(own.selected.splits.documents[own.split] for own in job.slices)
                self._documents[blob := self._blob()] = count
                return blob
            case "choose cuts":
                count = sum(map(self._documents.__getitem__, job.candidates))
                step = job.shard_size // 2 // _DOCUMENT_BYTES  # Shards average half of the limit.
                return [*range(step, count, step), count]
            case "plan shards":
                return [self._plan(job, *span) for span in itertools.pairwise(job.cuts)]
            case "encode":
                tokens, index = self._blob("shards/{}.bin"), self._blob("shards/{}.idx")
                size = job.plan.text_bytes
                counts = size // 4, job.plan.document_count, size
                return EncodeResult(
                    ShardFiles(tokens, index, key(1), key(2), *counts, key(3)[:32]), [], {}, None
                )
            case "validate":
                paths = "details/{}.chunks", "details/{}.statistics.json"
                return ValidateResult(*map(self._blob, paths))
            case "shard tables":
                tables = (DocumentTable(self._blob(), self._blob(), job.source) for _ in job.shards)
                return list(map(WrittenTable, tables))

    def _filtered(self, block: Block) -> StepsResult:
        """The steps keep a tenth, edit the text, and drop for twenty reasons."""
        names = (HASH, LENGTH), ("identity", "length_as_read"), ("dropped",), ("why",), ("id",)
        block = replace(
            block.with_columns(*(Columns(own, self._blob()) for own in names)),
            layers=(*block.layers, TextLayer(self._blob(), 1536, key()[:32])),
            documents=block.documents // 10,
            size=block.size // 10,
        )
        reasons = [f"rule {number}" for number in range(20)]
        examples = [
            DropRecord(reason=reason, file=0, member=f"{n:80}", record=1, excerpt=f"{n:300}")
            for n, reason in enumerate(reasons * 3)
        ]
        ledger = Ledger(dict.fromkeys(reasons, block.rows * 9 // 200), {}, examples)
        entries = [self._blob("extract/{}.json").path for _ in _RULES]
        return StepsResult(block, ledger, 0, Measured(entries, [self._blob() for _ in _RULES]))

    def _plan(self, job: Any, start: int, stop: int) -> ShardPlan:
        origins, count = self._blob("details/{}.origins.json"), stop - start
        figures = origins.sha256, count, count * _DOCUMENT_BYTES, 0
        return ShardPlan(job.label, 0, job.slices[0].split, self._blob(), *figures, origins)


def _plan_build(
    shape: Shape, count: int, workers: int, tokenizer: str, store: str
) -> dict[str, Any]:
    source = {"path": "s3://bucket/corpus", "steps": shape.steps}
    settings = {"tokenizer": {"load": tokenizer}, "shard_size": "4GB"}
    recipe = load_recipe({"name": "large", "sources": [source], **settings})
    names = [f"crawl/{number:06}.{shape.suffix}" for number in range(count)]
    infos = (FileInfo(f"s3://bucket/corpus/{name}", shape.file_bytes, name) for name in names)
    files = [SourceFile(info.stamp, info, key(info.url), None, None) for info in infos]
    listing = Listing(recipe.sources[0], key(), files, steps=recipe.ready_steps(None)[0])
    started, runner = time.process_time(), MadeUpRunner(Store(store), workers, shape)
    build, corpus = Build(recipe, runner), Corpus([listing])
    fetch(build, cursors := corpus.unfinished())
    extract(build, cursors)
    selection = select(build, corpus)
    chosen = train(build, selection, None)
    plans, buckets = shard(build, selection)
    validated = validate(build, shards := encode(build, plans, chosen))
    manifest = assemble(build, selection, chosen, buckets, shards, validated).manifest
    return {
        "batches": runner.batches,
        "shards": len(shards),
        "seconds": time.process_time() - started - runner.making_seconds,
        "manifest": len(encode_manifest(manifest)),
    }


def planner(bench: Bench) -> None:
    """The difference between two sizes is the cost of more input. Each has its own process."""
    header = "files", "workers", "batches", "shards", "the flow's CPU, s", "its memory", "manifest"
    table("Planning with shard_size: 4GB", "input", *header)
    cases = [
        (f"{size} TB of Parquet", 465 * size, size * _WORKERS_FOR_A_TERABYTE) for size in (1, 3)
    ]
    for name, count, workers in [*cases, ("WARC", 1500, 15), ("WARC", 4000, 40)]:
        found = run(
            [sys.executable, __file__, name, count, workers, bench.gpt2, bench.empty("store")]
        )
        own = found.result
        sizes = megabytes(found.peak), f"{own['manifest'] // 1000:,} kB"
        row(name, count, workers, own["batches"], own["shards"], own["seconds"], *sizes)


if __name__ == "__main__":
    kind, count, workers, *places = sys.argv[1:]
    figures = _plan_build(_WARC if kind == "WARC" else _PARQUET, int(count), int(workers), *places)
    print(json.dumps(figures, indent=1))
