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
from measure import row, table
from support import web
from tokenmill import storage
from tokenmill.export import export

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
        "tokenmill, packing": iter(train.loader(SEQ_LEN, BATCH, packing=True)),
        "tokenmill, boundaries": iter(train.loader(SEQ_LEN, BATCH, boundaries=True)),
        "numpy.memmap": _stacked(lambda at: tokens[at : at + SEQ_LEN + 1], len(tokens) - SEQ_LEN),
        "Megatron": _stacked(lambda n: places[n][0].get(*places[n][1:], SEQ_LEN + 1), len(places)),
        "datatrove": _stacked(lambda n: trove[n]["input_ids"].numpy(), len(trove)),
    }


def _speed(batches: Iterator[Any], steps: int) -> float:
    started = time.perf_counter()
    for _ in itertools.islice(batches, steps):
        pass
    return steps * BATCH * SEQ_LEN / (time.perf_counter() - started) / 1e6


def loader(bench: Bench) -> None:
    built = bench.build()
    manifest = built.result["manifest"]
    readers = _readers(bench, manifest, shard_urls(built))
    rounds = [[_speed(batches, _STEPS) for batches in readers.values()] for _ in range(5)]
    table("Loading, in million tokens a second", "reader", "median of five rounds", "first round")
    for name, speeds in zip(readers, zip(*rounds, strict=True), strict=True):
        row(name, statistics.median(speeds), speeds[0])

    train = tokenmill.open_dataset(manifest)["train"]
    rows = train.loader(SEQ_LEN, BATCH, packing=True).samples_per_epoch
    print(f"\nPacking pads {1 - train.token_count / (rows * SEQ_LEN):.3%} of {rows:,} rows.")
    mixing = train.loader(SEQ_LEN, BATCH)
    batches = [range(first, first + BATCH) for first in range(0, 100 * BATCH, BATCH)]
    places = [
        {mixing.origins(n)[0].document * 200 // train.document_count for n in batch}
        for batch in batches
    ]
    print(f"A batch draws on {statistics.mean(map(len, places)):.0f} of 200 parts of the corpus.")

    remote, size = bench.new_prefix(), 2 * train.token_count
    for name, file in storage.walk(os.path.dirname(manifest)).items():
        storage.write(f"{remote}/{name}", storage.read(file.url))

    def epoch() -> float:
        dataset = tokenmill.open_dataset(
            remote, cache_dir=bench.empty("cache"), cache_size=size // 5
        )
        one = dataset["train"].loader(SEQ_LEN, BATCH, epochs=1)
        return _speed(iter(one), -(-one.samples_per_epoch // BATCH))

    print(f"From S3, with a cache of a fifth: {epoch():.0f} million tokens a second.")
    with web.Proxy(bench.s3.port) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        epoch()
        os.environ["AWS_ENDPOINT_URL"] = bench.s3.url
    print(f"That epoch downloads {proxy.downloaded / size:.3f} times the dataset.")
