"""Training and building, beside today's tools."""

import json
import sys
from functools import partial

from bench import Bench, digest, shard_urls, stage_seconds
from contenders import batches, files
from measure import Run, contender, median, megabytes, row, run, table
from tokenmill import storage


def train(bench: Bench) -> None:
    table(
        "Training 32,768 tokens", "trainer", "seconds", "times ours", "peak memory", "same tokens"
    )
    ours = None
    for name in ("tokenmill", "gigatoken", "rustbpe", "tokenizers"):
        found = median(partial(contender, f"train_{name}", bench.corpus, "gpt2"), bench.repeats)
        ours = ours or found
        same = len({*found.result["tokens"]} & {*ours.result["tokens"]}) / len(
            ours.result["tokens"]
        )
        assert found.result.get("file", ours.result["file"]) == ours.result["file"], (
            "the files differ"
        )
        agreement = "the same file" if "file" in found.result else f"{same:.2%}"
        row(name, found.seconds, found.seconds / ours.seconds, megabytes(found.peak), agreement)


def _peer(bench: Bench, name: str, pattern: str, wanted: str) -> Run:
    found = contender(name, bench.corpus, bench.gpt2, output := bench.empty("peer"))
    assert digest(sorted(output.glob(pattern))) == wanted, f"{name} gives other tokens"
    return found


def build(bench: Bench) -> None:
    table("Encoding with GPT-2", "tool", "process, s", "times ours", "work alone, s", "peak memory")
    first = bench.build()
    ours = median(bench.build, bench.repeats)
    wanted = digest(shard_urls(ours))
    for name, found in (("tokenmill", ours), ("tokenmill, new Prefect database", first)):
        row(
            name,
            found.seconds,
            found.seconds / ours.seconds,
            stage_seconds(found),
            megabytes(found.peak),
        )
    for name, pattern in (("bare_loop", "*.bin"), ("datatrove", "*.ds")):
        found = median(partial(_peer, bench, name, pattern, wanted), bench.repeats)
        row(
            name,
            found.seconds,
            found.seconds / ours.seconds,
            found.result.get("seconds", ""),
            megabytes(found.peak),
        )
    print(
        "\nStages:",
        ", ".join(f"{name} {s['seconds']:.1f}" for name, s in ours.result["stages"].items()),
    )


def options(bench: Bench) -> None:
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
    build = partial(bench.build, server=bench.prefect_url)

    def on_s3() -> Run:
        return build(sources=[source], store=bench.new_prefix())

    table(
        "Options, on a running server",
        "build",
        "process, s",
        "stages, s",
        "stages, times plain",
        "peak memory",
    )
    plain = median(build, bench.repeats)
    wanted = digest(shard_urls(plain))

    def compare(name: str, measure: partial[Run], same_tokens: bool = True) -> None:
        found = median(measure, bench.repeats)
        assert not same_tokens or digest(shard_urls(found)) == wanted, f"{name} gives other tokens"
        row(
            name,
            found.seconds,
            stage_seconds(found),
            stage_seconds(found) / stage_seconds(plain),
            megabytes(found.peak),
        )

    row("plain", plain.seconds, stage_seconds(plain), 1.0, megabytes(plain.peak))
    compare("a repeat with nothing new", partial(build, again=True))
    for arguments in (
        ["--help"],
        ["inspect", plain.result["manifest"], "--document", "7", "--json"],
    ):
        found = median(partial(run, [sys.executable, "-m", "tokenmill", *arguments]), 5)
        row(f"tokenmill {arguments[0]}", found.seconds, "", "", megabytes(found.peak))
    compare("JSON Lines", partial(build, sources=[str(lines)]))
    compare("--executor processes", partial(build, "--executor", "processes"))
    compare("dedup", partial(build, dedup=True), False)
    compare(
        "decontaminate", partial(build, decontaminate={"sources": [str(exam)], "action": "count"})
    )
    compare("a trained tokenizer", partial(build, tokenizer={}), False)
    source = bench.new_prefix()
    for path in files(bench.corpus):
        storage.write(f"{source}/{path.name}", path.read_bytes())
    compare("from S3 to S3", partial(on_s3))
