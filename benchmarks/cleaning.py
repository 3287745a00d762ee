"""The quality rules and MinHash, beside datatrove and Daft."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from bench import Bench, stage_seconds
from contenders import batches, files
from measure import medians, megabytes, row, table
from support.cleaning import results
from tokenmill.corpus import texts
from tokenmill.steps.dedup.minhash import signatures_of

RULES = ["gopher_repetition", "gopher_quality", "fineweb_quality"]
PEER_BYTES = 500_000  # datatrove takes about ten seconds for each megabyte.
OWN_BYTES = 30 * 10**6


def sample(bench: Bench, size: int) -> list[str]:
    """Takes evenly spaced documents, each of which is no longer than a long web page."""
    found = [text for batch in batches(files(bench.corpus)[:3]) for text in batch.to_pylist()]
    found = [text for text in found if text.strip() and len(text) < 50_000]
    return found[:: max(1, sum(len(text.encode()) for text in found) // size)]


def speed(work: Callable[[list[str]], object], documents: list[str]) -> float:
    """Returns megabytes for each second of CPU, after a first call that loads what is needed."""
    work(documents[:2])
    started = time.process_time()
    work(documents)
    return sum(len(text.encode()) for text in documents) / 1e6 / (time.process_time() - started)


def datatrove_filters() -> dict[str, Any]:
    from support.datatrove_oracle import FILTERS

    return {name: kind() for name, kind in FILTERS.items()}


def rules(bench: Bench) -> None:
    from datatrove.data import Document

    documents, theirs = sample(bench, PEER_BYTES), datatrove_filters()
    table("Rules on one core, in MB/s", "step", "tokenmill", "datatrove", "times")
    seconds = [0.0, 0.0]
    for name in [*RULES, "c4"]:
        speeds = [
            speed(partial(results, name), documents * 10),
            speed(lambda some: [theirs[name].filter(Document(t, "")) for t in some], documents),  # noqa: B023
        ]
        row(name, *speeds, speeds[0] / speeds[1])
        if name in RULES:
            seconds = [total + 1 / speed for total, speed in zip(seconds, speeds, strict=True)]
    row("the first three", 1 / seconds[0], 1 / seconds[1], seconds[1] / seconds[0])


def minhash(bench: Bench) -> None:
    import daft

    def ours(documents: list[str]) -> None:
        for batch in texts.batches(pa.array(documents, pa.large_binary()), 1 << 20):
            signatures_of(batch, 7)

    def theirs(documents: list[str]) -> None:
        signatures = daft.col("text").minhash(num_hashes=112, ngram_size=5, hash_function="xxhash")
        daft.from_pydict({"text": documents}).select(signatures).collect()

    documents = sample(bench, OWN_BYTES)
    speeds = speed(ours, documents), speed(theirs, documents)
    table("MinHash, in MB for each CPU second", "tokenmill, 256 minima", "Daft, 112", "times")
    row(*speeds, speeds[0] / speeds[1])


def near(bench: Bench) -> None:
    build = partial(bench.build, server=bench.prefect_url)
    runs = medians({"plain": build, "near": partial(build, dedup={"near": 0.8})}, bench.repeats)
    table("A build with near-dedup", "build", "stages, s", "times plain", "select, s", "memory")
    for name, found in runs.items():
        seconds, select = stage_seconds(found), found.result["stages"]["select"]["seconds"]
        row(name, seconds, seconds / stage_seconds(runs["plain"]), select, megabytes(found.peak))
