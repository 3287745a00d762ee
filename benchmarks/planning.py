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
from tokenmill.corpus.blocks import BLOCK_BYTES, Block
from tokenmill.corpus.job import Job, share_out
from tokenmill.corpus.ledger import Ledger
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import BlockChanges, BlockSlice, ShardPlan
from tokenmill.corpus.store import Blob, Partitions, Store
from tokenmill.dataset.hashing import key
from tokenmill.dataset.manifest import encode_manifest
from tokenmill.pipeline.assemble import assemble
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodeResult, ShardFiles, encode
from tokenmill.pipeline.extract import ExtractResult, extract
from tokenmill.pipeline.fetch import FetchResult, fetch
from tokenmill.pipeline.select import select
from tokenmill.pipeline.shard import shard
from tokenmill.pipeline.validate import ValidateResult, validate
from tokenmill.recipe import load_recipe
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.formats.reader import FilePart
from tokenmill.sources.listing import Listing, SourceFile
from tokenmill.sources.notes import ReadingNotes
from tokenmill.steps.dedup import FoundCopies
from tokenmill.storage import FileInfo
from tokenmill.tokenizer.training import train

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

    def execute(self, jobs: Sequence[Job[Any]], task: JobTask | None) -> list[Any]:
        if jobs[0].stage == "train":
            return super().execute(jobs, task)
        # A Dask cluster is given two tasks for each of its threads.
        self.tasks[jobs[0].stage] += len(share_out(jobs, 2 * self.workers))
        return list(map(self._result_of, jobs))

    def _blob(self, path: str = "work/blobs/{}", size: int = 1000) -> Blob:
        return Blob(path.format(f"{next(self._numbers):064x}"[::-1]), size)

    def _partitions(self, count: int) -> Partitions:
        return Partitions(self._blob(), list(range(count + 1)), [f"{n:032}" for n in range(count)])

    def _result_of(self, job: Any) -> Any:
        match type(job).__name__.removesuffix("Job"):
            case "Fetch":
                name = job.files[0].identity
                raw, chunks = self._blob("raw/{}", _FILE_TEXT // 3), self._blob()
                return FetchResult({name: raw}, {name: chunks})
            case "SplitFile":
                return [FilePart(n, n + 1, n, _FILE_TEXT // 3 // _PARTS) for n in range(_PARTS)]
            case "ExtractPart":
                figures = _DOCUMENTS_IN_A_BLOCK, BLOCK_BYTES
                blocks = [
                    Block(self._blob(), self._blob(), [], *figures, FrameTable(1536, key(n)[:32]))
                    for n in range(_BLOCKS_IN_A_PART)
                ]
                return ExtractResult(blocks, 1, False, Ledger(), ReadingNotes(), [])
            case "Holdout":
                documents = {0: _DOCUMENTS_IN_A_BLOCK - 34, 1: 34}
                sizes = {split: count * _DOCUMENT_BYTES for split, count in documents.items()}
                numbers = range(len(job.blocks))
                return BlockChanges(
                    {n: BlockVerdicts(dict(documents), dict(sizes), self._blob()) for n in numbers}
                )
            case "PartitionHashes":
                return self._partitions(job.partitions)
            case "FindCopies":
                return FoundCopies(BlockChanges(), self._partitions(len(job.group_starts)), [])
            case "FindCandidates":
                count = sum(block.splits.documents[job.split] for block in job.blocks)
                self._documents[blob := self._blob()] = count
                return blob
            case "ChooseCuts":
                count = sum(map(self._documents.__getitem__, job.candidates))
                step = job.shard_size // 2 // _DOCUMENT_BYTES  # Shards average half of the limit.
                return [*range(step, count, step), count]
            case "ShardRun":
                return [self._plan(job, *span) for span in itertools.pairwise(job.cuts)]
            case "Encode":
                tokens, index = self._blob("shards/{}.bin"), self._blob("shards/{}.idx")
                size = job.plan.text_bytes
                counts = size // 4, job.plan.document_count, size
                return EncodeResult(
                    ShardFiles(tokens, index, key(1), key(2), *counts), [], {}, None
                )
            case "Validate":
                paths = "details/{}.chunks", "details/{}.statistics.json"
                return ValidateResult(*map(self._blob, paths))

    def _plan(self, job: Any, start: int, stop: int) -> ShardPlan:
        each = job.blocks[0].splits.documents[job.split]
        blocks = job.blocks[start // each : -(-stop // each)]
        slices = [BlockSlice(block, job.split, 0, block.block.count) for block in blocks]
        # A worker's result is a copy, which shares no object with what the flow holds.
        slices = msgspec.json.decode(msgspec.json.encode(slices), type=list[BlockSlice])
        origins, count = self._blob("details/{}.origins.json"), stop - start
        figures = origins.sha256, count, count * _DOCUMENT_BYTES, 0
        return ShardPlan(job.label, 0, job.split, slices, *figures, origins)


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
        extract(build, cursors := corpus.unfinished(), fetch(build, cursors))
        selection = select(build, corpus)
        tokenizer = train(build, selection, None)
        shards = encode(build, shard(build, selection), tokenizer)
        manifest = assemble(build, selection, tokenizer, shards, validate(build, shards)).manifest
        seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF)
        sizes = megabytes(peak.ru_maxrss * 1024), f"{len(encode_manifest(manifest)) // 1000:,} kB"
        row(f"{size} TB", workers, len(files), runner.tasks.total(), len(shards), seconds, *sizes)
        print(" ", dict(runner.tasks))
