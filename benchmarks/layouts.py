"""The same text in other layouts: short documents, one large file, small files, small shards."""

import hashlib
import json
import os
import shutil
import timeit
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from bench import Bench, digest, shard_urls, stage_seconds
from contenders import batches, files
from measure import Run, contender, medians, megabytes, row, table
from support import web
from tokenmill import storage
from tokenmill.corpus.blocks import BLOCK_ROWS
from tokenmill.corpus.texts import buffers, hash_prefixes


def _compare(title: str, runs: dict[str, Run], stage: str = "") -> None:
    """Prints each run's time in the stages, or in one of them, beside that of the first run."""

    def seconds(found: Run) -> float:
        if "stages" not in found.result:
            return float(found.result["seconds"])
        return found.result["stages"][stage]["seconds"] if stage else stage_seconds(found)

    table(title, "case", f"{stage or 'stages'}, s", "ratio", "CPU, s", "peak memory", "jobs")
    base = seconds(next(iter(runs.values())))
    for name, found in runs.items():
        stages = found.result.get("stages", {})
        jobs = stages[stage]["ran"] if stage else sum(each["ran"] for each in stages.values())
        row(name, seconds(found), seconds(found) / base, found.cpu, megabytes(found.peak), jobs)


def short(bench: Bench) -> None:
    """Three million documents of 200 bytes, or as many as the corpus gives."""
    folder, left = bench.empty("input"), 3 * 10**6
    for path in files(bench.corpus):
        texts = pa.concat_arrays([batch.cast(pa.large_binary()) for batch in batches([path])])
        data = np.where((data := buffers(texts)[0]) < 128, data, ord("?")).astype(np.uint8)
        if count := min(left, len(data) // 200):
            parts = [None, pa.py_buffer(np.arange(count + 1) * 200), pa.py_buffer(data)]
            column = pa.Array.from_buffers(pa.large_string(), count, parts)
            pq.write_table(pa.table({"text": column}), folder / path.name, compression="zstd")
            left -= count
    cases = {
        "the bare loop": lambda: contender("bare_loop", folder, bench.gpt2, bench.empty("peer")),
        "tokenmill": partial(bench.build, server=bench.prefect_url, sources=[str(folder)]),
    }
    _compare(f"{3 * 10**6 - left:,} documents of 200 bytes", medians(cases, bench.repeats))
    _hashing(batches(files(folder)[:1]))


def _hashing(parts: Iterable[pa.Array]) -> None:
    """Shows what the kernel for SHA-256 gains on short documents."""
    short = pa.concat_arrays(list(parts)).cast(pa.large_binary())[:BLOCK_ROWS]
    ways = {
        "tokenmill's kernel": lambda: hash_prefixes(short),
        "hashlib": lambda: [hashlib.sha256(text).digest() for text in short.to_pylist()],
    }
    table("Hashing one block of them", "by", "milliseconds")
    for name, way in ways.items():
        row(name, f"{1000 * min(timeit.repeat(way, number=1, repeat=5)):.0f}")


def as_json_lines(bench: Bench) -> Path:
    folder = bench.empty("jsonl")
    for path in files(bench.corpus):
        texts = (text for batch in batches([path]) for text in batch.to_pylist())
        with (folder / f"{path.stem}.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts)
    return folder


def one_file(bench: Bench) -> None:
    lines, folder = as_json_lines(bench), bench.empty("input")
    with (folder / "all.jsonl").open("wb") as whole:
        for path in sorted(lines.iterdir()):
            whole.write(path.read_bytes())
    schema = pq.read_schema(files(bench.corpus)[0])
    with pq.ParquetWriter(folder / "all.parquet", schema, compression="zstd") as writer:
        for path in files(bench.corpus):
            writer.write_table(pq.read_table(path), row_group_size=1000)

    def build(source: Path) -> Run:
        return bench.build(server=bench.prefect_url, sources=[str(source)])

    for kind, many in (("parquet", bench.corpus), ("jsonl", lines)):
        cases = {"many files": many, "one file": folder / f"all.{kind}"}
        runs = medians({name: partial(build, path) for name, path in cases.items()}, bench.repeats)
        _compare(f"Extracting {kind}", runs, "extract")


def small_files(bench: Bench) -> None:
    folder = bench.empty("input")
    texts = (text for _ in range(9) for b in batches(files(bench.corpus)) for text in b.to_pylist())
    for number, text in zip(range(100_000), texts, strict=False):
        (folder / str(number // 1000)).mkdir(exist_ok=True)
        (folder / str(number // 1000) / f"{number}.txt").write_text(f"{number} {text[:2000]}")
    build = partial(bench.build, server=bench.prefect_url, sources=[str(folder)])
    _compare("100,000 small files", medians({"tokenmill": build}, bench.repeats))
    shutil.rmtree(folder)


def small_shards(bench: Bench) -> None:
    build = partial(bench.build, server=bench.prefect_url)
    cases = {size: partial(build, shard_size=size) for size in ("256MB", "8MB")}
    _compare("Shard sizes", medians(cases, bench.repeats))


def many_shards(bench: Bench) -> None:
    """One file's text, cut into documents of 2 kB, in up to about 10,000 shards."""
    source = bench.empty("input") / "a.parquet"
    pq.write_table(pa.table({"text": _pieces_of(bench)}), source)
    table("The cost of a shard", "shards", "stages, s", "milliseconds more for each")
    for size in ("256MB", "120kB", "12kB"):
        found = bench.build(server=bench.prefect_url, sources=[str(source)], shard_size=size)
        count, seconds = len(shard_urls(found)), stage_seconds(found)
        if size == "256MB":
            base = seconds
        row(count, seconds, 1000 * (seconds - base) / count)


def _pieces_of(bench: Bench) -> list[str]:
    texts = (text for batch in batches(files(bench.corpus)[:1]) for text in batch.to_pylist())
    whole = "".join(texts)[: 60 * 10**6]
    return [whole[at : at + 2000] for at in range(0, len(whole), 2000)]


def on_s3(bench: Bench) -> None:
    build = partial(bench.build, server=bench.prefect_url)
    runs = medians({"a folder": build}, bench.repeats)
    wanted = digest(shard_urls(runs["a folder"]))
    source = bench.new_prefix()  # The S3 server starts only now, since it is not always idle.
    for path in files(bench.corpus):
        storage.write(f"{source}/{path.name}", path.read_bytes())
    server, costs = psutil.Process(bench.s3.process.pid), []

    def from_s3() -> Run:
        before = sum(server.cpu_times())
        found = build(sources=[source], store=bench.new_prefix())
        costs.append(f"{sum(server.cpu_times()) - before:.0f}")
        assert digest(shard_urls(found)) == wanted, "S3 gives other tokens"
        return found

    _compare("S3 on loopback", runs | medians({"from S3 to S3": from_s3}, bench.repeats))
    print(f"\nCPU seconds of the S3 server in each build: {', '.join(costs)}.")
    with web.Proxy(bench.s3.port) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        build(sources=[source], store=bench.new_prefix())
        os.environ["AWS_ENDPOINT_URL"] = bench.s3.url
    print(f"Such a build makes {len(proxy.requests):,} requests.")
