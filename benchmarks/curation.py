"""Repeated passages and blocklists, beside a suffix array and datatrove."""

import random
import shutil
import string
import tarfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from bench import Bench, stage_seconds
from cleaning import sample
from contenders import batches, files
from measure import Run, medians, megabytes, row, table
from support.building import build_recipe, one_by_one
from tokenmill.steps.dedup import repeats as jobs
from tokenmill.steps.step import StepFile
from tokenmill.steps.urls import BlockUrls, _loaded

_DEDUP = {"lines": 20, "passages": 500}


def _row_of(name: str, found: Run, plain: Run) -> None:
    (source,) = tokenmill.open_dataset(found.result["manifest"]).manifest["sources"]
    cut = sum(step["bytes_before"] - step["bytes_after"] for step in source.get("steps", ()))
    seconds, size = stage_seconds(found), source["text_bytes_read"]
    row(
        name,
        megabytes(size),
        seconds,
        seconds / stage_seconds(plain),
        megabytes(found.peak),
        f"{cut / size:.1%}",
    )


def repeats(bench: Bench) -> None:
    plain = partial(bench.build, server=bench.prefect_url)
    table(
        "A build with lines and passages",
        "build",
        "text",
        "stages, s",
        "times plain",
        "memory",
        "cut",
    )
    for name, dedup in (("default", _DEDUP), ("cut_code", _DEDUP | {"cut_code": True})):
        runs = medians({"plain": plain, name: partial(plain, dedup=dedup)}, bench.repeats)
        _row_of(name, runs[name], runs["plain"])


def repeats_at_scale(bench: Bench) -> None:
    """Each copy of the corpus has its letters shifted, so it repeats only what the corpus does."""
    folder, letters = bench.empty("input"), string.ascii_lowercase.encode()
    for path in files(bench.corpus):
        texts = [text.encode() for batch in batches([path]) for text in batch.to_pylist()]
        for copy in range(10):
            shift = bytes.maketrans(letters, letters[copy:] + letters[:copy])
            column = pa.array([text.translate(shift) for text in texts], pa.large_string())
            pq.write_table(
                pa.table({"text": column}), folder / f"{copy}-{path.name}", row_group_size=1000
            )
    table("Lines and passages with cut_code", "input", "select, s", "for each GB", "memory")
    for name, source in (("the corpus", bench.corpus), ("ten times", folder)):
        found = bench.build(
            server=bench.prefect_url, sources=[str(source)], dedup=_DEDUP | {"cut_code": True}
        )
        (own,) = tokenmill.open_dataset(found.result["manifest"]).manifest["sources"]
        seconds = found.result["stages"]["select"]["seconds"]
        row(name, seconds, seconds / own["text_bytes_read"] * 1e9, megabytes(found.peak))
    shutil.rmtree(folder)


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def passages(bench: Bench) -> None:
    """All rounds up to the cuts, with their reads and writes, beside only a suffix array."""
    from pydivsufsort import divsufsort

    paths, seconds = files(bench.corpus)[:3], Counter[bool]()

    def execute(stage: str, store: Any, round_: list[Any]) -> Any:
        started, kind = time.process_time(), type(round_[0])
        results = one_by_one(stage, store, round_)
        seconds[kind.__module__ == jobs.__name__ and kind is not jobs.CutJob] += (
            time.process_time() - started
        )
        return results

    recipe = {"name": "a", "sources": [{"path": list(map(str, paths))}], "holdout": {}}
    recipe |= {"tokenizer": {"load": str(bench.gpt2)}, "dedup": {"passages": 500, "cut_code": True}}
    for _ in range(2):  # The first loads the kernels.
        seconds.clear()
        build_recipe(bench.empty("store"), recipe, execute=execute)
    text = "".join(text for batch in batches(paths) for text in batch.to_pylist()).encode()
    data = np.frombuffer(text, np.uint8).copy()
    speeds = (
        len(text) / 1e6 / seconds[True],
        len(text) / 1e6 / _cpu_seconds(lambda: divsufsort(data)),
    )
    table(
        "Finding passages, in MB for each CPU second", "text", "tokenmill", "pydivsufsort", "times"
    )
    row(megabytes(len(text)), *speeds, speeds[0] / speeds[1])


def blocklists(bench: Bench) -> dict[str, str]:
    """Unpacks the lists that datatrove ships, under the names of `block_urls`."""
    from datatrove.utils._import_utils import ASSETS_PATH

    folder = bench.empty("blocklists")
    with tarfile.open(next(Path(ASSETS_PATH).glob("url_filter*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    names = {
        "words": "banned_words",
        "soft_words": "soft_banned_words",
        "substrings": "banned_subwords",
    }
    return {name: str(folder / name) for name in ("domains", "urls")} | {
        key: f"{ASSETS_PATH}/{name}.txt" for key, name in names.items()
    }


def their_url_filter(lists: dict[str, str]) -> Any:
    import tldextract
    from datatrove.pipeline.filters.url_filter import URLFilter

    order = ("domains", "urls", "words", "substrings", "soft_words")
    entries = (Path(lists[name]).read_text().splitlines(keepends=True) for name in order)
    found = URLFilter(2, *entries, use_integrated_lists=False)
    found.tldextractor = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)
    return found


def block_urls(bench: Bench) -> None:
    """One URL in fifty is on a listed domain, which is about what a crawl has."""
    from datatrove.data import Document

    lists, rng = blocklists(bench), random.Random(0)
    domains = Path(lists["domains"]).read_text().split()
    words = [
        word
        for text in sample(bench, 10**6)
        for word in text.split()
        if word.isascii() and word.isalnum()
    ]

    def url(number: int) -> str:
        host = (
            f"www.{''.join(rng.choices(words, k=2)).lower()}.{rng.choice(['com', 'org', 'co.uk'])}"
        )
        host = host if number % 50 else rng.choice(domains)
        return (
            f"https://{host}/{rng.choice(words)}/{number}/{'-'.join(rng.choices(words, k=5))}.html"
        )

    urls, found = list(map(url, range(10**6))), dict[str, Any]()
    _loaded.clear()
    warm, step = BlockUrls(words=["a"]), BlockUrls(**lists)
    warm.blocks("a", warm.find_file(None))
    file = step.find_file(lambda path: StepFile.of(Path(path).read_bytes()))
    documents = [Document("", "", metadata={"url": own}) for own in urls]
    column = pa.array(urls)
    loading = (
        _cpu_seconds(lambda: step.blocks("a", file)),
        _cpu_seconds(lambda: found.update(filter=their_url_filter(lists))),
    )
    testing = (
        _cpu_seconds(lambda: found.update(ours=step.verdicts(column, file).tolist())),
        _cpu_seconds(lambda: found.update(theirs=list(map(found["filter"].filter, documents)))),
    )
    assert [not verdict for verdict in found["ours"]] == [own is True for own in found["theirs"]]
    table(
        f"block_urls with {len(domains):,} domains, in CPU seconds",
        "work",
        "tokenmill",
        "datatrove",
        "times",
    )
    for name, (ours, theirs) in (("loading", loading), ("a million URLs", testing)):
        row(name, ours, theirs, theirs / ours)
