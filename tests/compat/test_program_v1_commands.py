"""A script that looks after a dataset with the commands of release 0.1.0. It must keep working."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenmill

FIRST = "54b005acce2f89546541d2c2601599429d3118381ccf2262da3f778216bff19a"
CURRENT = "1cb5fbdcc5005524dfa571bfb8b51136ca271dd7067b5d45803e2410ddc80095"
TOKENIZER = "46fdf03c67d624918eba8ba7b99e4c5a18d1b70c879ed8363c47a8c4b40ba605"
ENTRY = {
    "number": 2,
    "action": "publish",
    "version": CURRENT,
    "time": str,
    "run": object,
    "tokens": 3517,
    "tokenizer_sha256": TOKENIZER,
    "held": False,
    "pinned": [],
    "returns": 0,
}
EXPORTED = {
    "name": "stories",
    "version": CURRENT,
    "dtype": "uint16",
    "framing": "eos",
    "vocab_size": 300,
    "special_token_ids": {"pad": 0, "unk": 1, "bos": 2, "eos": 3, "mask": 4},
    "tokenizer_sha256": TOKENIZER,
    "shuffle_seed": None,
}


@pytest.fixture
def export(cli, stories, tmp_path):
    def run(format, *flags):
        cli("export", stories, "--format", format, "--output", "out", *flags)
        assert tokenmill.load_tokenizer(tmp_path / "out" / "tokenizer").sha256 == TOKENIZER
        return tmp_path / "out"

    return run


@pytest.mark.parametrize(
    "command",
    [[Path(sys.executable).with_name("tokenmill")], [sys.executable, "-m", "tokenmill"]],
    ids=["script", "module"],
)
def test_the_command_prints_results_to_standard_output(stories, command):
    done = subprocess.run(
        [*command, "versions", stories, "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["current"] == CURRENT


def test_a_wrong_call_exits_with_2_and_speaks_only_on_standard_error(cli, stories):
    for arguments in (["--no-such-flag"], ["--document", 69], ["--split", "none", "--token", 0]):
        ran = cli("inspect", stories, *arguments, code=2)
        assert (ran.out, bool(ran.err)) == ("", True)


@pytest.mark.parametrize("command", ["inspect", "verify", "versions", "diff", "gc"])
def test_a_result_for_people_names_the_version(cli, stories, command):
    assert CURRENT[:12] in cli(command, stories).out


def test_verify_names_damage_and_exits_with_1(cli, stories, assert_holds):
    whole = {"version": CURRENT, "quick": False, "objects": 18, "damaged": []}
    assert_holds(cli("verify", stories, "--json").json, whole)
    path = tokenmill.open_dataset(stories).manifest["splits"]["train"]["shards"][0]["path"]
    (stories / path).write_bytes(b"\x09\x00" + (stories / path).read_bytes()[2:])
    assert_holds(cli("verify", stories, "--quick", "--json").json, whole | {"quick": True})
    damaged = whole | {"damaged": [{"path": path, "problem": str}]}
    assert_holds(cli("verify", stories, "--json", code=1).json, damaged)


@pytest.mark.parametrize("name", ["formats", "stories"])
def test_inspect_prints_every_field_of_the_manifest(cli, frozen, assert_holds, name):
    folder = frozen / "datasets" / name
    released = json.loads((folder / "manifest.json").read_bytes())
    assert_holds(cli("inspect", folder, "--json").json, released)
    assert_holds(json.loads(json.dumps(tokenmill.open_dataset(folder).manifest)), released)


def test_inspect_shows_a_token_or_a_document_with_its_origin(cli, stories, assert_holds):
    origin = {"source": "web", "file": "first.jsonl", "member": None, "record": 5, "document": 4}
    shown = {"title": str, "origins": [origin], "ids": [225, 86, 77, 90], "text": " riv"}
    found = cli("inspect", stories, "--token", 100, "--limit", 4, "--json").json
    assert_holds(found, {"version": CURRENT, "shown": [shown]})
    held_out = cli("inspect", stories, "--split", "validation", "--document", 1).out
    assert "Story 1-11: bread a bread grinds by the bread a slow." in held_out


@pytest.mark.parametrize("packing", [False, True])
def test_inspect_shows_the_rows_that_a_loader_gives(cli, stories, packing):
    loader = tokenmill.open_dataset(tokenmill.open_dataset(stories).url)["train"].loader(
        64, 2, seed=5, start=6, packing=packing
    )
    batch = next(iter(loader))
    rows = [row[:length].tolist() for row, length in zip(batch.inputs, batch.lengths, strict=True)]
    flags = ["--seq-len", 64, "--seed", 5, "--json", *["--packing"] * packing]
    step = cli("inspect", stories, "--step", 3, "--global-batch-size", 2, *flags).json
    assert [row["ids"] for row in step["shown"]] == rows
    assert cli("inspect", stories, "--sample", 7, *flags).json["shown"][0]["ids"] == rows[1]


def test_report_draws_a_page_with_no_scripts(cli, stories, tmp_path):
    cli("report", stories, "--output", "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert CURRENT[:12] in page
    assert "<script" not in page


def test_versions_lists_the_log(cli, stories, assert_holds):
    log = [ENTRY | {"number": 1, "version": FIRST, "tokens": 1146}, ENTRY]
    state = {"current": CURRENT, "held": False, "pinned": [], "removed": [], "log": log}
    assert_holds(cli("versions", stories, "--json").json, state)


def test_diff_compares_two_versions_and_by_default_the_last_two(cli, stories, assert_holds):
    web = {"added": ["more.jsonl"], "removed": ["draft.jsonl"], "changed": []}
    released = {
        "version": {"old": FIRST, "new": CURRENT},
        "tokenizer": None,
        "settings": {},
        "sources": {"web": web | {"tokens": {"old": 982, "new": 3353}}},
        "splits": {"train": {"old": 868, "new": 3252}, "validation": {"old": 278, "new": 265}},
        "shared_shards": 1,
        "new_shards": 2,
    }
    assert_holds(cli("diff", stories, "--json").json, released)
    backwards = cli("diff", stories, CURRENT[:4], FIRST[:4], "--json").json
    assert_holds(backwards, {"version": {"old": CURRENT, "new": FIRST}})


def test_rollback_moves_holds_and_releases(cli, stories, assert_holds):
    back = ENTRY | {"action": "rollback", "version": FIRST, "tokens": 1146, "returns": 1}
    held = cli("rollback", stories, "--hold", "--json").json
    assert_holds(held, back | {"number": 3, "held": True})
    assert tokenmill.open_dataset(stories).version == FIRST
    released = cli("rollback", stories, "--release", "--json").json
    assert_holds(released, back | {"number": 4, "action": "release"})
    cli("rollback", stories, CURRENT[:4], "--quick")
    assert tokenmill.open_dataset(stories).version == CURRENT


def test_gc_spares_a_pinned_version_until_the_pin_is_removed(cli, stories, assert_holds):
    gc = ["gc", stories, "--keep", 1, "--grace-days", 0, "--delete", "--json"]
    pinned = cli("pin", stories, FIRST[:4], "--json").json
    assert_holds(pinned, ENTRY | {"number": 3, "action": "pin", "pinned": [FIRST]})
    assert cli(*gc).json["kept"]["stories"].keys() == {FIRST, CURRENT}
    assert cli("pin", stories, FIRST, "--remove", "--json").json["pinned"] == []
    assert cli(*gc).json["removed"] is True
    assert cli("versions", stories, "--json").json["removed"] == [FIRST]


def test_gc_only_shows_garbage_unless_told_to_delete(cli, frozen, assert_holds):
    assert cli("gc", frozen, "--grace-days", 0, "--json").json["garbage"] == []
    assert cli("gc", frozen, "--keep", 1, "--json").json["garbage"] == []
    sweep = cli("gc", frozen, "--keep", 1, "--grace-days", 0, "--json").json
    kept = {"formats": dict, "stories": {CURRENT: str}}
    assert_holds(
        sweep, {"store": str(frozen), "removed": False, "kept": kept, "busy": [], "uploads": []}
    )
    sizes = {item["path"]: item["size"] for item in sweep["garbage"]}
    assert sizes[f"datasets/stories/versions/{FIRST}.json"] == 6514
    assert all((frozen / path).exists() for path in sizes)


@pytest.mark.parametrize(
    ("format", "train", "header", "others"),
    [
        ("nanogpt", "train.bin", 0, ["val.bin", "meta.json"]),
        ("flat", "train.bin", 0, ["train.json", "validation.bin", "validation.json"]),
        ("llmc", "stories_train_000000.bin", 1024, ["stories_val_000000.bin"]),
        ("datatrove", "train/00000.ds", 0, ["train/00000.ds.index", "train/00000.ds.metadata"]),
        ("olmo", "train/part-00000.npy", 0, ["validation/part-00000.npy", "meta.json"]),
    ],
)
def test_an_export_has_its_files_and_every_token(export, train_ids, format, train, header, others):
    out = export(format)
    assert np.fromfile(out / train, "<u2", offset=header).tolist() == train_ids
    assert [name for name in others if not (out / name).is_file()] == []


def test_a_nanogpt_export_describes_itself(export, assert_holds):
    meta = json.loads((export("nanogpt") / "meta.json").read_bytes())
    assert_holds(meta, EXPORTED | {"token_counts": {"train": 3252, "val": 265}})


def test_a_shuffled_flat_export_has_the_released_order_and_describes_itself(export, assert_holds):
    out = export("flat", "--shuffle-seed", 0)
    assert hashlib.sha256((out / "train.bin").read_bytes()).hexdigest()[:16] == "08b3847398da6b4a"
    file = {"source": "web", "path": "first.jsonl", "size": 2782, "sha256": str}
    counts = {"split": "train", "token_count": 3252, "document_count": 69}
    released = EXPORTED | counts | {"shuffle_seed": 0, "source_files": [file, dict, dict]}
    assert_holds(json.loads((out / "train.json").read_bytes()), released)


def test_an_hf_export_has_blocks_of_the_given_length(export, train_ids):
    (file,) = export("hf", "--seq-len", 100).glob("data/train-*.parquet")
    rows = pq.read_table(file).to_pylist()
    block = train_ids[:100]
    assert len(rows) == 33
    assert rows[0] == {"input_ids": block, "attention_mask": [1] * 100, "labels": block}


def test_a_megatron_export_lists_weights_and_prefixes(export, train_ids):
    words = (export("megatron") / "train.txt").read_text().split()
    assert words[::2] == ["3088", "164"]
    shards = [np.fromfile(f"{prefix}.bin", "<u2") for prefix in words[1::2]]
    assert np.concatenate(shards).tolist() == train_ids
