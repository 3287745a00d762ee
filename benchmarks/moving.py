"""A job that moves to a new version: what the move reads, and how fast the rest of its epoch is."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import tokenmill
from bench import Bench
from contenders import files
from measure import contender, row, table
from support import web
from tokenmill import storage
from tokenmill.dataset.hashing import sha256


def _versions(bench: Bench) -> dict[str, tokenmill.Dataset]:
    """The first version, and others that each differ from it in one way."""
    corpus, (*some, last) = bench.empty("moving"), files(bench.corpus)
    for file in some:
        shutil.copy(file, corpus)
    cut = {"replace": {"pattern": r"\bthe ", "with": ""}}

    def version(sources: Any = (), **settings: Any) -> tokenmill.Dataset:
        source = {"name": "text", "path": str(corpus), "max_length": 200_000} | dict(sources)
        settings |= {"sources": [source], "shard_size": "4MB"}
        built = bench.build("--allow-shrink", "--allow-restore", again=bool(found), **settings)
        return tokenmill.open_dataset(built.result["manifest"])

    found: dict[str, tokenmill.Dataset] = {}
    found["no move"] = first = version()
    (takedowns := bench.scratch / "takedowns.txt").write_text(
        sha256(first["train"].text(1000).encode())
    )
    found["a takedown"] = version(exclude=str(takedowns))
    added = shutil.copy(last, corpus)
    found["one more file"] = version()
    os.remove(added)
    found["other limits on length"] = version({"min_length": 2000, "max_length": 300_000})
    found["every document edited"] = version({"steps": [cut]})
    found["2,000 more merges"] = version(tokenizer={"load": str(bench.gpt2), "extend": 2000})
    return found


def _shards(dataset: tokenmill.Dataset) -> set[str]:
    return {shard["path"] for shard in dataset.manifest["splits"]["train"]["shards"]}


def moves(bench: Bench) -> None:
    """The job is half-way through its first epoch. Its cache holds a fifth, and starts empty."""
    versions, remote = _versions(bench), bench.new_prefix()
    first = versions["no move"]
    for name, file in storage.walk(str(Path(first.url).parents[1])).items():
        storage.write(f"{remote}/{name}", storage.read(file.url))
    loader = tokenmill.open_dataset(first.url)["train"].loader(2048, 64)
    loader.start = loader.samples_per_epoch // 2
    state, size = json.dumps(loader.state_dict()), 2 * first["train"].token_count
    table(
        f"Moving on from {len(_shards(first))} shards, from S3 with 30 ms added to each request",
        *("change", "new shards", "seconds to move", "million tokens a second", "times the rest"),
    )
    with web.Proxy(bench.s3.port) as proxy:
        proxy.delay = 0.03
        os.environ["AWS_ENDPOINT_URL"] = proxy.url
        for change, dataset in versions.items():
            before, url = proxy.downloaded, f"{remote}/versions/{dataset.version}.json"
            found = contender("rest", url, bench.empty("cache"), size // 5, state).result
            row(
                change,
                len(_shards(dataset) - _shards(first)),
                found["move"],
                found["tokens"] / 1e6 / found["seconds"],
                (proxy.downloaded - before) / (2 * found["tokens"]),
            )
        os.environ["AWS_ENDPOINT_URL"] = bench.s3.url
