"""Training and building, beside today's tools."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from bench import Bench, digest, shard_urls, stage_seconds
from contenders import batches, files
from measure import Run, contender, medians, megabytes, row, run, table
from tokenmill import storage


def train(bench: Bench) -> None:
    names = ("tokenmill", "gigatoken", "rustbpe", "tokenizers")
    trainers = {name: partial(contender, f"train_{name}", bench.corpus, "gpt2") for name in names}
    runs = medians(trainers, bench.repeats)
    ours = runs["tokenmill"]
    assert runs["tokenizers"].result["file"] == ours.result["file"], "the files differ"
    table("Training 32,768 tokens", "trainer", "seconds", "times ours", "peak memory", "agreement")
    for name, found in runs.items():
        tokens = ours.result["tokens"]
        shared = len({*found.result["tokens"]} & {*tokens}) / len(tokens)
        agreement = "the same file" if "file" in found.result else f"{shared:.2%} of tokens"
        row(name, found.seconds, found.seconds / ours.seconds, megabytes(found.peak), agreement)


def build(bench: Bench) -> None:
    first = bench.build()
    wanted = digest(shard_urls(first))

    def peer(name: str, pattern: str) -> Run:
        found = contender(name, bench.corpus, bench.gpt2, output := bench.empty("peer"))
        assert digest(sorted(output.glob(pattern))) == wanted, f"{name} gives other tokens"
        return found

    tools = {
        "tokenmill": bench.build,
        "the bare loop": partial(peer, "bare_loop", "*.bin"),
        "datatrove": partial(peer, "datatrove", "*.ds"),
    }
    runs = medians(tools, bench.repeats) | {"tokenmill, new Prefect database": first}
    ours = runs["tokenmill"]
    table("Encoding with GPT-2", "tool", "process, s", "times ours", "work alone, s", "peak memory")
    for name, found in runs.items():
        work = stage_seconds(found) if "stages" in found.result else found.result.get("seconds", "")
        row(name, found.seconds, found.seconds / ours.seconds, work, megabytes(found.peak))
    stages = (f"{name} {stage['seconds']:.1f}" for name, stage in ours.result["stages"].items())
    print("\nStages:", ", ".join(stages))


def _as_json_lines(bench: Bench) -> tuple[Path, Path]:
    """The corpus, and an evaluation file with a passage from every twentieth document."""
    lines, exam = bench.empty("jsonl"), bench.scratch / "exam.jsonl"
    with exam.open("w") as questions:
        for path in files(bench.corpus):
            texts = [text for batch in batches([path]) for text in batch.to_pylist()]
            (lines / f"{path.stem}.jsonl").write_text(
                "".join(json.dumps({"text": t}, ensure_ascii=False) + "\n" for t in texts)
            )
            questions.writelines(
                json.dumps({"text": t[len(t) // 2 :][:1000]}) + "\n" for t in texts[::20]
            )
    return lines, exam


def options(bench: Bench) -> None:
    lines, exam = _as_json_lines(bench)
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

    source = bench.new_prefix()  # the S3 server starts only now: it is not always idle at rest
    for path in files(bench.corpus):
        storage.write(f"{source}/{path.name}", path.read_bytes())
    server, costs = psutil.Process(bench.s3.process.pid), []

    def on_s3() -> Run:
        before = sum(server.cpu_times())
        found = build(sources=[source], store=bench.new_prefix())
        costs.append(f"{sum(server.cpu_times()) - before:.0f}")
        assert digest(shard_urls(found)) == wanted, "S3 gives other tokens"
        return found

    runs |= medians({"from S3 to S3": on_s3}, bench.repeats)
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
    print(f"\nCPU seconds of the S3 server in each build: {', '.join(costs)}.")
