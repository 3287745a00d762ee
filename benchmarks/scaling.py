"""Time and memory at the edges: much text, one huge file or document, and many documents."""

import gzip
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from bench import Bench, stage_seconds
from contenders import batches, files
from measure import megabytes, row, table


def _texts(bench: Bench) -> Iterator[str]:
    """The corpus over and over. A number makes each copy of a document distinct."""
    for copy in range(10**6):
        yield from (
            f"{copy} {text}" for batch in batches(files(bench.corpus)) for text in batch.to_pylist()
        )


def _ten_times(bench: Bench, folder: Path) -> None:
    for path in files(bench.corpus):
        texts = [text for batch in batches([path]) for text in batch.to_pylist()]
        for copy in range(10):
            copies = pa.table({"text": [f"{copy} {text}" for text in texts]})
            pq.write_table(
                copies, folder / f"{copy}-{path.name}", compression="zstd", row_group_size=1000
            )


def _one_gzip(bench: Bench, folder: Path) -> None:
    """Five gigabytes of JSON Lines, as the same gzip member again and again."""
    texts = [text for batch in batches(files(bench.corpus)[:1]) for text in batch.to_pylist()]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    with open(folder / "all.jsonl.gz", "wb") as file:
        file.writelines([gzip.compress(lines, 1)] * -(-5 * 10**9 // len(lines)))


def _one_document(bench: Bench, folder: Path) -> None:
    parts, size, texts = [], 0, _texts(bench)
    while size < 10**8:
        parts.append(next(texts))
        size += len(parts[-1])
    (folder / "one.jsonl").write_text(json.dumps({"text": "".join(parts)[: 10**8]}))


def _many_documents(bench: Bench, folder: Path) -> None:
    for part in range(10):
        texts = [f"Document {(part * 10**6 + n) % 9_000_000}." for n in range(10**6)]
        pq.write_table(pa.table({"text": texts}), folder / f"{part}.parquet")


def scale(bench: Bench) -> None:
    table(
        "Scale, on a running server",
        "input",
        "text",
        "shards",
        "stages, s",
        "s per GB",
        "peak memory",
        "slowest stages, s",
    )

    def measure(name: str, **settings: Any) -> None:
        found = bench.build(server=bench.prefect_url, **settings)
        manifest = tokenmill.open_dataset(found.result["manifest"]).manifest
        size, seconds = manifest["sources"][0]["text_bytes_read"], stage_seconds(found)
        stages = sorted(found.result["stages"].items(), key=lambda item: -item[1]["seconds"])
        slowest = ", ".join(f"{stage} {figures['seconds']:.1f}" for stage, figures in stages[:5])
        shards = len(manifest["splits"]["train"]["shards"])
        row(
            name,
            megabytes(size),
            shards,
            seconds,
            seconds / size * 1e9,
            megabytes(found.peak),
            slowest,
        )

    measure("the corpus")
    cases = [
        ("ten times the corpus", _ten_times, {}),
        ("ten times the corpus, near-dedup", _ten_times, {"dedup": {"near": 0.8}}),
        ("one gzip file of 5 GB", _one_gzip, {}),
        ("one document of 100 MB", _one_document, {}),
        ("ten million documents, dedup", _many_documents, {"dedup": True}),
    ]
    for name, make, settings in cases:
        make(bench, folder := bench.empty("input"))
        measure(name, sources=[str(folder)], **settings)
        shutil.rmtree(folder)
