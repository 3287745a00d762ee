"""Training and building, beside today's tools."""

import json
import os
import sys
from functools import partial
from typing import Any

from bench import Bench, digest, shard_urls, stage_seconds
from contenders import batches, files
from layouts import as_json_lines
from measure import Run, contender, medians, megabytes, row, run, table


def train(bench: Bench) -> None:
    as_text = bench.empty("input")
    for path in files(bench.corpus):
        texts = (text for batch in batches([path]) for text in batch.to_pylist())
        (as_text / f"{path.stem}.txt").write_text("\n".join(texts))
    corpora = dict.fromkeys(("tokenmill", "gigatoken", "rustbpe", "tokenizers"), bench.corpus)
    trainers = {
        name: partial(contender, f"train_{name}", corpus, "gpt2")
        for name, corpus in (corpora | {"gigabpe": as_text}).items()
    }
    runs = medians(trainers, bench.repeats)
    ours = runs["tokenmill"]
    assert runs["tokenizers"].result["file"] == ours.result["file"], "the files differ"
    table("Training 32,768 tokens", "trainer", "seconds", "times ours", "peak memory", "agreement")
    for name, found in runs.items():
        tokens = ours.result["tokens"]
        shared = len({*found.result["tokens"]} & {*tokens}) / len(tokens)
        agreement = "the same file" if "file" in found.result else f"{shared:.2%} of tokens"
        row(name, found.seconds, found.seconds / ours.seconds, megabytes(found.peak), agreement)


def build(bench: Bench, with_datatrove: bool = False) -> None:
    first = bench.build()
    wanted = digest(shard_urls(first))

    def peer(name: str, pattern: str) -> Run:
        found = contender(name, bench.corpus, bench.gpt2, output := bench.empty("peer"))
        assert digest(sorted(output.glob(pattern))) == wanted, f"{name} gives other tokens"
        return found

    tools = {
        "tokenmill": bench.build,
        "the bare loop": partial(peer, "bare_loop", "*.bin"),
        "a loop on tokenizers 1.0": partial(peer, "tokenizers_1", "*.bin"),
    }
    if with_datatrove:
        tools["datatrove"] = partial(peer, "datatrove", "*.ds")
    runs = medians(tools, bench.repeats) | {"tokenmill, new Prefect database": first}
    ours = runs["tokenmill"]
    table("Encoding with GPT-2", "tool", "process, s", "times ours", "work alone, s", "peak memory")
    for name, found in runs.items():
        work = stage_seconds(found) if "stages" in found.result else found.result.get("seconds", "")
        row(name, found.seconds, found.seconds / ours.seconds, work, megabytes(found.peak))
    stages = (f"{name} {stage['seconds']:.1f}" for name, stage in ours.result["stages"].items())
    print("\nStages:", ", ".join(stages))


def datatrove(bench: Bench) -> None:
    build(bench, with_datatrove=True)


def startup(bench: Bench) -> None:
    """The demo on the embedded server. An install starts with no database and nothing compiled."""
    run([bench.python, "-m", "tokenmill.deployments.demo", demo := bench.empty("input")])
    command = [bench.python, "-m", "tokenmill", "build", demo / "recipes/demo.yaml", "--json"]
    places = {"PREFECT_HOME": "home", "NUMBA_CACHE_DIR": "numba", "TOKENMILL_STORE": "store"}
    environment = os.environ | {name: str(bench.scratch / own) for name, own in places.items()}

    def build(*emptied: str) -> Run:
        for name in emptied:
            bench.empty(name)
        return run(command, env=environment)

    cases = {
        "the first after an install": partial(build, *places.values()),
        "a later one, into an empty store": partial(build, "store"),
        "nothing new": build,
    }
    table("The demo's build", "build", "seconds", "CPU, s")
    for name, found in medians(cases, bench.repeats).items():
        row(name, found.seconds, found.cpu)


def options(bench: Bench) -> None:
    lines, exam = as_json_lines(bench), bench.scratch / "exam.jsonl"
    passages = (t for batch in batches(files(bench.corpus)) for t in batch.to_pylist()[::20])
    exam.write_text("".join(json.dumps({"text": t[len(t) // 2 :][:1000]}) + "\n" for t in passages))
    build = partial(bench.build, server=bench.prefect_url)
    wanted = digest(shard_urls(build()))

    def same(*flags: str, **settings: Any) -> Run:
        found = build(*flags, **settings)
        assert digest(shard_urls(found)) == wanted, f"{flags or settings} gives other tokens"
        return found

    def command(*arguments: object) -> Run:
        return run([sys.executable, "-m", "tokenmill", *arguments])

    dataset = bench.store / "datasets" / "bench"
    overlap = {"sources": [str(exam)], "action": "count", "min_words": 6}
    cases = {
        "plain": same,
        "a repeat with nothing new": partial(build, again=True),
        "tokenmill --help": partial(command, "--help"),
        "tokenmill inspect": partial(command, "inspect", dataset, "--document", 7, "--json"),
        "JSON Lines": partial(same, sources=[str(lines)]),
        "--executor processes": partial(same, "--executor", "processes"),
        "dedup": partial(build, dedup=True),
        "decontaminate": partial(same, decontaminate=overlap),
        "a trained tokenizer": partial(build, tokenizer={}),
    }
    runs = medians(cases, bench.repeats)
    header = "process, s", "times plain", "stages, s", "times plain", "peak memory"
    table("Options, on a running server", "build", *header)
    plain = runs["plain"]
    for name, found in runs.items():
        cells: list[object] = [""] * 4
        if "stages" in (found.result or {}):
            stages = stage_seconds(found)
            ratios = found.seconds / plain.seconds, stages / stage_seconds(plain)
            cells = [ratios[0], stages, ratios[1], megabytes(found.peak)]
        row(name, found.seconds, *cells)
