"""Training and building, beside today's tools."""

import json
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
    """A run with nothing new, on the embedded server, is almost all start-up and shut-down."""
    (source := bench.empty("input") / "a.txt").write_text("a")
    bench.build(sources=[str(source)])
    again = partial(bench.build, again=True, sources=[str(source)])
    found = medians({"again": again}, bench.repeats)["again"]
    print(f"\nA run with nothing new takes {found.seconds:.1f} s, and {found.cpu:.1f} s of CPU.")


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
    cases = {
        "plain": same,
        "a repeat with nothing new": partial(build, again=True),
        "tokenmill --help": partial(command, "--help"),
        "tokenmill inspect": partial(command, "inspect", dataset, "--document", 7, "--json"),
        "JSON Lines": partial(same, sources=[str(lines)]),
        "--executor processes": partial(same, "--executor", "processes"),
        "dedup": partial(build, dedup=True),
        "decontaminate": partial(same, decontaminate={"sources": [str(exam)], "action": "count"}),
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
