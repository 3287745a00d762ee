"""What the flow itself spends on a very large build, whose listing and results are made up."""

import itertools
import resource
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from bench import Bench
from measure import megabytes, row, table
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
from tokenmill.corpus.ledger import Ledger
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import BlockChanges, BlockSlice, ShardPlan, SplitColumn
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
from tokenmill.storage import FileInfo

_WORKERS_FOR_A_TERABYTE = 10  # A thousand workers would have 100 TB.
_PARTS, _BLOCKS_IN_A_PART, _DOCUMENTS_IN_A_BLOCK = 16, 8, 3400
_FILE_TEXT = _PARTS * _BLOCKS_IN_A_PART * BLOCK_BYTES
_DOCUMENT_BYTES = BLOCK_BYTES // _DOCUMENTS_IN_A_BLOCK


class MadeUpRunner(Runner):
    """Gives each job a result of a likely size, and counts the tasks that it would have taken."""

    def __init__(self, store: Store, workers: int) -> None:
        super().__init__(store, workers)
        self.tasks: Counter[str] = Counter()
        self._numbers = itertools.count()
        self._documents: dict[Blob, int] = {}

    def execute(self, jobs: Sequence[Job[Any]]) -> list[Any]:
        if jobs[0].stage == "train":
            return super().execute(jobs)
        # A Dask cluster is given two tasks for each of its threads.
        self.tasks[jobs[0].stage] += len(share_out(jobs, 2 * self.workers))
        return list(map(self._result_of, jobs))

    def _blob(self, path: str = "work/blobs/{}", size: int = 1000) -> Blob:
        return Blob(path.format(f"{next(self._numbers):064x}"[::-1]), size)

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
        match job.kind:
            case "fetch":
                name = job.files[0].identity
                raw, chunks = self._blob("raw/{}", _FILE_TEXT // 3), self._blob()
                return FetchResult({name: raw}, {name: chunks})
            case "split file":
                return [FilePart(n, n + 1, n, _FILE_TEXT // 3 // _PARTS) for n in range(_PARTS)]
            case "extract":
                blocks = [AccountedBlock(self._block(), Ledger()) for _ in range(_BLOCKS_IN_A_PART)]
                return ExtractResult(blocks, ReadingNotes(), is_complete=True)
            case "holdout":
                documents = {0: _DOCUMENTS_IN_A_BLOCK - 34, 1: 34}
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

    def _plan(self, job: Any, start: int, stop: int) -> ShardPlan:
        split = job.slices[0].split
        each = job.slices[0].selected.splits.documents[split]
        slices = job.slices[start // each : -(-stop // each)]
        # A worker's result is a copy, which shares no object with what the flow holds.
        slices = msgspec.json.decode(msgspec.json.encode(slices), type=list[BlockSlice])
        origins, count = self._blob("details/{}.origins.json"), stop - start
        figures = origins.sha256, count, count * _DOCUMENT_BYTES, 0
        return ShardPlan(job.label, 0, split, slices, *figures, origins)


def planner(bench: Bench, terabytes: Sequence[float] = (1, 3)) -> None:
    header = (
        "workers",
        "files",
        "tasks",
        "shards",
        "the flow's CPU, s",
        "its peak memory",
        "manifest",
    )
    table("Planning with shard_size: 4GB", "text", *header)
    settings = {"tokenizer": {"load": str(bench.gpt2)}, "shard_size": "4GB"}
    recipe = load_recipe({"name": "large", "sources": ["s3://bucket/corpus"], **settings})
    for size in terabytes:
        names = [f"crawl/{number:06}.parquet" for number in range(int(size * 1e12 / _FILE_TEXT))]
        infos = (FileInfo(f"s3://bucket/corpus/{name}", _FILE_TEXT // 3, name) for name in names)
        files = [SourceFile(info.stamp, info, key(info.url), None, None) for info in infos]
        workers, started = round(size * _WORKERS_FOR_A_TERABYTE), time.process_time()
        runner = MadeUpRunner(Store(str(bench.empty("store"))), workers)
        build, corpus = Build(recipe, runner), Corpus([Listing(recipe.sources[0], key(), files)])
        fetch(build, cursors := corpus.unfinished())
        extract(build, cursors)
        selection = select(build, corpus)
        tokenizer = train(build, selection, None)
        plans, buckets = shard(build, selection)
        validated = validate(build, shards := encode(build, plans, tokenizer))
        manifest = assemble(build, selection, tokenizer, buckets, shards, validated).manifest
        seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
        sizes = megabytes(peak.ru_maxrss * 1024), f"{len(encode_manifest(manifest)) // 1000:,} kB"
        row(f"{size} TB", workers, len(files), runner.tasks.total(), len(shards), seconds, *sizes)
        print(" ", dict(runner.tasks))
