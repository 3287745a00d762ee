"""The loader: its speed beside other readers, its padding, and what it downloads."""

import itertools
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tokenmill
from bench import Bench, shard_urls
from contenders import files
from measure import contender, row, table
from support import web
from tokenmill import storage
from tokenmill.manage.export import export

SEQ_LEN, BATCH = 2048, 64
_STEPS = 1000


def _stacked(window: Callable[[int], Any], count: int) -> Iterator[tuple[Any, Any]]:
    """Random windows from any reader, as int64 inputs and targets."""
    rng = np.random.default_rng(0)
    while True:
        windows = np.stack([window(number) for number in rng.integers(count, size=BATCH).tolist()])
        yield windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)


def _readers(bench: Bench, manifest: str, shards: list[str]) -> dict[str, Iterator[Any]]:
    warnings.simplefilter("ignore")
    from datatrove.utils.dataset import DatatroveFolderDataset
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    export(manifest, "flat", flat := bench.empty("flat"))
    export(manifest, "datatrove", theirs := bench.empty("datatrove"))
    tokens = np.memmap(flat / "train.bin", np.uint16, "r")
    trove = DatatroveFolderDataset(str(theirs / "train"), SEQ_LEN)
    # Megatron gets only windows that lie in one document, which spares it any joining.
    indexed = [IndexedDataset(shard.removesuffix(".bin")) for shard in shards]
    places = [
        (shard, document, at)
        for shard in indexed
        for document, length in enumerate(shard.sequence_lengths.tolist())
        for at in range(0, length - SEQ_LEN, SEQ_LEN)
    ]
    train = tokenmill.open_dataset(manifest)["train"]
    assert (
        train.tokens(0, SEQ_LEN + 1).tolist()
        == trove[0]["input_ids"].tolist()
        == tokens[: SEQ_LEN + 1].tolist()
    )
    assert train.document(0).tolist() == indexed[0][0].tolist()
    return {
        "tokenmill": iter(train.loader(SEQ_LEN, BATCH)),
        "tokenmill, packing": iter(train.loader(SEQ_LEN, BATCH, packing=True, boundaries=False)),
        "tokenmill, boundaries": iter(train.loader(SEQ_LEN, BATCH, boundaries=True)),
        "numpy.memmap": _stacked(lambda at: tokens[at : at + SEQ_LEN + 1], len(tokens) - SEQ_LEN),
        "Megatron": _stacked(lambda n: places[n][0].get(*places[n][1:], SEQ_LEN + 1), len(places)),
        "datatrove": _stacked(lambda n: trove[n]["input_ids"].numpy(), len(trove)),
    }


def _speed(reader: Iterator[Any], steps: int) -> float:
    started = time.perf_counter()
    for _ in itertools.islice(reader, steps):
        pass
    return steps * BATCH * SEQ_LEN / (time.perf_counter() - started) / 1e6


def loader(bench: Bench) -> None:
    built = bench.build()
    manifest = built.result["manifest"]
    readers = _readers(bench, manifest, shard_urls(built))
    rounds = [[_speed(reader, _STEPS) for reader in readers.values()] for _ in range(5)]
    table("Loading, in million tokens a second", "reader", "median of five rounds", "first round")
    for name, speeds in zip(readers, zip(*rounds, strict=True), strict=True):
        row(name, statistics.median(speeds), speeds[0])

    train = tokenmill.open_dataset(manifest)["train"]
    rows = train.loader(SEQ_LEN, BATCH, packing=True).samples_per_epoch
    print(f"\nPacking pads {1 - train.token_count / (rows * SEQ_LEN):.3%} of {rows:,} rows.")
    mixing = train.loader(SEQ_LEN, BATCH)
    steps = [range(first, first + BATCH) for first in range(0, 100 * BATCH, BATCH)]
    places = [
        {mixing.origins(n)[0].document * 200 // train.document_count for n in batch}
        for batch in steps
    ]
    print(f"A batch draws on {statistics.mean(map(len, places)):.0f} of 200 parts of the corpus.")


def mixture(bench: Bench) -> None:
    """Each file of the corpus is a source, and they are cut into more and more shards."""
    table(f"A mixture of {len(files(bench.corpus))} sources", "shards", "microseconds a row")
    for shard_size in ("20MB", "2MB", "150kB"):
        built = bench.build(sources=list(map(str, files(bench.corpus))), shard_size=shard_size)
        train = tokenmill.open_dataset(built.result["manifest"])["train"]
        mixed = iter(tokenmill.mix({train.source(n): 1 for n in train.sources}).loader(256, BATCH))
        speed = statistics.median(_speed(mixed, _STEPS) for _ in range(5))
        row(len(shard_urls(built)), SEQ_LEN / speed)


def loader_on_s3(bench: Bench) -> None:
    manifest, remote = bench.build().result["manifest"], bench.new_prefix()
    size = 2 * tokenmill.open_dataset(manifest)["train"].token_count
    for name, file in storage.walk(os.path.dirname(manifest)).items():
        storage.write(f"{remote}/{name}", storage.read(file.url))
    table("One epoch from S3, with a cache of a fifth", "way", "million tokens a second")

    def epoch(way: str) -> None:
        found = contender("epoch", remote, bench.empty("cache"), size // 5, python=bench.python)
        row(way, size / 2e6 / found.result["seconds"])

    epoch("on loopback")
    with web.Proxy(bench.s3.port) as proxy:
        proxy.delay = 0.03
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        epoch("through a proxy that adds 30 ms")
        os.environ["AWS_ENDPOINT_URL"] = bench.s3.url
    print(f"\nThat downloads {proxy.downloaded / size:.2f} times the dataset,", end=" ")
    print(f"in {len(proxy.requests):,} requests.")
