"""Scoring once and deciding later: new limits and curves, queries, buckets, and classifiers."""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from bench import Bench, stage_seconds
from contenders import batches, files
from measure import Run, medians, megabytes, row, run, table
from tokenmill.pipeline.classifier import train_classifier

_CLASSIFIER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_HISTOGRAM = "SELECT floor(score * 20) AS bin, count(*) AS n FROM {} GROUP BY 1 ORDER BY 1"
_DUCKDB = """
import duckdb, json, sys
found = duckdb.sql(sys.argv[1]).fetchall()
print(json.dumps({"rows": [{"bin": bin, "n": n} for bin, n in found]}))
"""


def _texts(bench: Bench) -> Iterator[str]:
    return (text for batch in batches(files(bench.corpus)) for text in batch.to_pylist())


def _median(runs: list[Run]) -> float:
    return statistics.median(map(stage_seconds, runs))


def deciding(bench: Bench) -> None:
    """The model tells documents with many letters from the others."""
    folder, server = bench.empty("examples"), bench.prefect_url
    sample = sorted(
        (text[:2000] for text in itertools.islice(_texts(bench), 0, None, 5)),
        key=lambda text: sum(map(str.isalpha, text)) / len(text),
    )
    for name, texts in (("bad", sample[: len(sample) // 2]), ("good", sample[len(sample) // 2 :])):
        pq.write_table(pa.table({"text": texts}), folder / f"{name}.parquet")
    model = f"{folder}/model.bin"
    train_classifier([f"{folder}/good.parquet"], [f"{folder}/bad.parquet"], model, 10_000)
    classify = {"model": model, "label": "positive", "as": "quality"}
    source = {"name": "web", "path": str(bench.corpus)}

    def cut(limit: float, again: bool = True) -> Run:
        steps = [{"classify": classify | {"min_score": limit}}]
        return bench.build(
            "--allow-shrink", again=again, server=server, sources=[source], steps=steps
        )

    def curve(top: int) -> Run:
        mixture = {"tokens": "10M", "weights": {"web": 1}}
        return bench.build(
            again=True,
            server=server,
            sources=[source | {"buckets": {"quality": 5}}],
            steps=[{"classify": classify}],
            mixture=mixture | {"repeat": {"web": {"quality": [0, 1, 1, 2, top]}}},
        )

    plain = _median([bench.build(server=server, sources=[source]) for _ in range(bench.repeats)])
    first = cut(0, again=False)
    cuts = [cut(0.001 * 2**number) for number in range(bench.repeats)]
    kept = tokenmill.open_dataset(cuts[-1].result["manifest"]).manifest["sources"][0]["steps"][0]
    assert all(done.result["stages"]["encode"]["ran"] for done in cuts)
    bucketed, same = curve(2), [curve(2) for _ in range(bench.repeats)]
    curves = [curve(3 + number) for number in range(bench.repeats)]
    assert not any(done.result["stages"]["encode"]["ran"] for done in curves)
    table("Deciding by a fastText score", "build", "time in stages", "times a plain build")
    for name, seconds in {
        "plain": plain,
        "the first, which scores": stage_seconds(first),
        f"a new threshold, which keeps {kept['bytes_after'] / kept['bytes_before']:.0%}": _median(
            cuts
        ),
        "the first with five buckets": stage_seconds(bucketed),
        "nothing new": _median(same),
        "a new curve": _median(curves),
    }.items():
        row(name, seconds, seconds / plain)


def histogram(bench: Bench) -> None:
    """A fifth of the documents are dropped, and so lie in other files."""
    folder, count = bench.empty("ten-million"), 10**7
    texts = pa.array(np.arange(count)).cast(pa.string())
    scores = pa.table({"text": texts, "score": np.random.default_rng(0).random(count)})
    pq.write_table(scores, path := folder / "scores.parquet")
    steps = [{"where": [{"field": "score", "op": ">", "value": 0.2}]}]
    source = {"path": str(path), "attributes": ["score"], "steps": steps}
    built = bench.build(server=bench.prefect_url, sources=[source], shard_size="16MB")
    ours = [bench.python, "-m", "tokenmill", "query", built.result["manifest"], "--json"]
    theirs = [sys.executable, "-c", _DUCKDB, _HISTOGRAM.format(f"'{path}'")]
    found = medians(
        {
            "tokenmill query": lambda: run([*ours, _HISTOGRAM.format("documents")]),
            "DuckDB on one Parquet file": lambda: run(theirs),
        },
        max(5, bench.repeats),
    )
    first, second = found.values()
    assert first.result == second.result
    table("A histogram of ten million documents", "tool", "whole process", "times", "memory")
    for name, done in found.items():
        row(name, done.seconds, done.seconds / second.seconds, megabytes(done.peak))
    row("the build", stage_seconds(built), "", megabytes(built.peak))


def many_buckets(bench: Bench) -> None:
    """24 topics by 20 quantiles, each with a repeat of its own."""
    folder, rng = bench.empty("topics"), np.random.default_rng(0)
    for number, texts in enumerate(batches(files(bench.corpus))):
        fields = {"topic": rng.integers(24, size=len(texts)), "quality": rng.random(len(texts))}
        pq.write_table(pa.table({"text": texts} | fields), folder / f"{number:05}.parquet")
    source = {"name": "web", "path": str(folder), "attributes": ["topic", "quality"]}
    curve = {"quality": list(range(1, 21)), "topic": {n: 1 + n / 23.5 for n in range(24)}}
    mixture = {"tokens": "1T", "weights": {"web": 1}}
    server, datasets = bench.prefect_url, {}
    for name, buckets in (("none", {}), ("480", {"topic": "values", "quality": 20})):
        own = mixture | ({"repeat": {"web": curve}} if buckets else {})
        sources = [source | {"buckets": buckets}]
        done = bench.build(
            again=bool(buckets), server=server, name=name, sources=sources, mixture=own
        )
        datasets[name] = tokenmill.open_dataset(done.result["manifest"]), stage_seconds(done)
    (plain, plain_seconds), (bucketed, seconds) = datasets.values()
    print(
        f"\nThe stages took {plain_seconds:.1f} s without buckets, and {seconds:.1f} s with them."
    )
    parts = {
        "no buckets": plain.mixture(),
        "480 buckets, with no curve": bucketed["train"],
        "480 buckets, on a curve": bucketed.mixture(),
    }
    table("Loading a source with buckets", "source", "packing", "million tokens a second")
    for packing in (False, True):
        settings = {"packing": packing, "boundaries": False}
        loaders = {name: iter(part.loader(2048, 64, **settings)) for name, part in parts.items()}
        rounds = [{name: _seconds(own, 2000) for name, own in loaders.items()} for _ in range(5)]
        for name in parts:
            seconds = statistics.median(times[name] for times in rounds)
            row(name, packing, 2000 * 64 * 2048 / seconds / 1e6)


def _seconds(items: Iterator[Any], count: int) -> float:
    started = time.perf_counter()
    for _ in itertools.islice(items, count):
        pass
    return time.perf_counter() - started


def neural(bench: Bench) -> None:
    """Both have the model in memory, and truncate to its 512 tokens."""
    from transformers import pipeline

    from tokenmill import storage
    from tokenmill.steps.models import neural
    from tokenmill.steps.step import StepFile

    texts = list(_texts(bench))
    texts = texts[:: len(texts) // 128][:128]
    file = neural.fetch_model(_CLASSIFIER, lambda url: StepFile.of(storage.read(url)))
    theirs = pipeline("text-classification", _CLASSIFIER, function_to_apply="none")

    def by_pipeline(size: int) -> Any:
        return lambda some: [own["score"] for own in theirs(some, batch_size=size, truncation=True)]

    scorers = {"tokenmill": lambda some: neural.scores(file, some)[:, 0].tolist()}
    scorers |= {f"pipeline, in batches of {size}": by_pipeline(size) for size in (4, 32)}
    table("A classifier of transformers", "tool", "documents a second")
    scores = []
    for name, score in scorers.items():
        score(texts[:4])
        started = time.perf_counter()
        scores.append(score(texts))
        row(name, len(texts) / (time.perf_counter() - started))
    assert np.allclose(scores[0], scores[1], atol=1e-4)
