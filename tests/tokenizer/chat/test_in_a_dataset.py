"""Chats pass through a build like other documents, and their masks are stored and read."""

import gzip
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenmill
from support.building import build, contents, flip
from support.chats import build_chats, chat, chats, trained_texts, whole_mask
from support.corpora import jsonl, texts, write
from tokenmill import storage
from tokenmill.dataset.manifest import decode_manifest, encode_manifest, with_version


def test_steps_judge_a_chat_and_edit_only_what_was_said(tmp_path):
    records = [chat("Write to ann@example.org", "The user agrees."), chat("Buy pills", "No.")]
    steps = [
        {"drop_matching": {"pattern": "pills"}},
        {"replace": {"pattern": "user", "with": "reader"}},
        "redact",
    ]
    dataset = build_chats(tmp_path, records, source={"steps": steps}).open()
    assert dataset["train"].document_count == 1
    assert dataset["train"].text(0).startswith("<|im_start|>user\nWrite to ")
    assert "ann@" not in dataset["train"].text(0)
    assert trained_texts(dataset) == ["The reader agrees.<|im_end|>"]


def test_chats_are_deduplicated_decontaminated_and_held_out(tmp_path):
    records = chats(200, words=30)
    leaked = " ".join(f"word{number}" for number in range(30))
    write(tmp_path, {"test.jsonl": jsonl([leaked])})
    as_pair = {"prompt": "Same?", "completion": "Same."}
    built = build_chats(
        tmp_path,
        [*records, chat("Same?", "Same."), as_pair, chat("Recite it.", leaked)],
        dedup=True,
        decontaminate={"sources": [str(tmp_path / "test.jsonl")]},
        holdout={"validation": 0.2},
    )
    assert built.source["dropped"] == {"duplicate": 1, "contaminated": 1}
    assert 20 < len(built.documents("validation")) < 60
    assert all("mask" in shard for shard in built.shards("validation"))
    vocabulary = built.reference().get_vocab()
    assert "assistant" in vocabulary
    assert not any("âĲŀ" in token for token in vocabulary)  # The mark of a heading.


def test_the_format_and_its_counts(mixed, shared):
    assert shared.manifest["format"] == "tokenmill-v1"
    assert mixed.manifest["format"] == "tokenmill-v2"
    dataset, (web, of_chats) = mixed.open(), mixed.manifest["sources"]
    assert whole_mask(dataset["train"].source("web")).all()
    assert "control_token_ids" not in web
    trained = sum(whole_mask(split.source("chats")).sum() for split in dataset.values())
    assert of_chats["trained_token_count"] == trained
    stored = [
        np.unpackbits(np.frombuffer(mixed.read(s["mask"]["path"]), np.uint8), bitorder="little")[
            : s["token_count"]
        ]
        for s in mixed.shards()
        if s["source"] == "chats"
    ]
    assert len(stored) > 1
    assert np.array_equal(np.concatenate(stored), whole_mask(dataset["train"].source("chats")))


@pytest.fixture(params=["folder", "s3"])
def anywhere(request, mixed, tmp_path):
    if request.param == "folder":
        return mixed.open()
    url = write(request.getfixturevalue("s3"), contents(mixed.folder))
    return tokenmill.open_dataset(f"{url}/manifest.json", cache_dir=tmp_path)


def test_windows_and_evaluation_ignore_the_targets_that_are_not_trained_on(anywhere, mixed):
    train = anywhere["train"]
    ids = np.concatenate(mixed.documents())
    labels = np.where(whole_mask(mixed.open()["train"]), ids, -100)
    targets = np.concatenate(
        [batch.targets.ravel() for batch in train.evaluation(100, 16, packing=False)]
    )
    assert np.array_equal(targets[: len(ids) - 1], labels[1:])
    starts = {ids[at : at + 100].tobytes(): at for at in range(0, len(ids), 100)}
    for batch in train.loader(100, 16, epochs=1, packing=False):
        for row in np.flatnonzero(batch.lengths):
            at = starts[batch.inputs[row].tobytes()]
            assert np.array_equal(batch.targets[row], labels[at + 1 : at + 101])
            assert np.array_equal(batch.as_hf()["labels"][row], labels[at : at + 100])


def test_packed_rows_hold_whole_chats_with_their_masks(anywhere):
    split = anywhere["train"].source("chats")
    masks = {
        split.document(n).astype(np.int64).tobytes(): split.loss_mask(n)
        for n in range(split.document_count)
    }
    for batch in split.loader(1024, 4, epochs=1, packing=True, boundaries=True):
        arrays = (batch.inputs, batch.targets, batch.as_hf()["labels"])
        parts = (np.split(array.ravel(), batch.cu_seqlens[1:-1]) for array in arrays)
        for inputs, targets, labels in zip(*parts, strict=True):
            wanted = np.where(masks.pop(inputs.tobytes()) if inputs.any() else False, inputs, -100)
            assert targets.tolist() == [*wanted[1:], -100]
            assert labels.tolist() == wanted.tolist()
    assert not masks


def test_packing_counts_the_chats_that_do_not_fit(mixed):
    train = mixed.open()["train"]
    split = train.source("chats")
    count = sum(len(split.document(n)) > 150 for n in range(split.document_count))
    assert train.count_long_chats(150) == count > 1
    with pytest.raises(tokenmill.UsageError, match=f"150 tokens is too short for {count} chats"):
        train.loader(150, 4, packing=True)


def test_a_damaged_mask_is_found_refused_and_repaired(tmp_path, cli):
    built = build_chats(tmp_path, chats(40))
    path = built.shards()[0]["mask"]["path"]
    whole = built.read(path)
    flip(f"{built.folder}/{path}")
    found = cli("verify", built.folder, "--json", code=1).json
    assert [damage["path"] for damage in found["damaged"]] == [path]
    with pytest.raises(tokenmill.DatasetError, match=r"\.mask"):
        next(iter(built.open()["train"].loader(1024, 4)))
    assert build_chats(tmp_path, chats(40), repair=True).version == built.version
    assert built.read(path) == whole


def test_diff_and_gc_know_the_masks(tmp_path, cli):
    old = build_chats(tmp_path, chats(40))
    new = build_chats(tmp_path, chats(40), {"train_on": "last"})
    masks = [built.shards()[0]["mask"]["path"] for built in (old, new)]
    assert masks[0] != masks[1]
    assert "trained" in cli("diff", new.folder).out
    cli("gc", tmp_path / "store", "--keep", 1, "--grace-days", 0, "--delete")
    assert [bool(storage.stat(f"{new.folder}/{path}")) for path in masks] == [False, True]
    cli("verify", new.folder)


def test_validation_refuses_a_control_token_in_a_source_that_allows_none(mixed, tmp_path, cli):
    folder = shutil.copytree(mixed.folder, tmp_path / "copy")
    manifest = decode_manifest(mixed.read("manifest.json"), "the manifest")
    manifest.sources[1].control_token_ids.pop()
    (folder / "changed.json").write_bytes(encode_manifest(with_version(manifest)))
    assert "special token" in cli("verify", folder / "changed.json", code=1).out


def test_the_exports_carry_the_masks_or_refuse(mixed, cli, tmp_path):
    ids, mask = np.concatenate(mixed.documents()), whole_mask(mixed.open()["train"])
    for format in ("hf", "olmo"):
        cli("export", mixed.folder, "--format", format, "--output", format, "--no-mixture")
    labels = pq.read_table(next(tmp_path.glob("hf/data/train-*")))["labels"].combine_chunks()
    train = mixed.open()["train"]
    is_label = mask.copy()  # Nothing comes before a document's first token to predict it from.
    is_label[[train.document_span(n)[0] for n in range(train.document_count)]] = False
    assert sorted(n for row in labels.to_pylist() for n in row[1:] if n >= 0) == sorted(
        ids[is_label]
    )
    olmo_mask = np.fromfile(tmp_path / "olmo/train/labels_mask-00000.npy", bool)
    olmo_ids = np.fromfile(tmp_path / "olmo/train/part-00000.npy", "<u2")
    assert np.array_equal(olmo_ids[olmo_mask], ids[mask])
    for format in ("nanogpt", "flat", "llmc", "datatrove", "megatron"):
        command = ["export", mixed.folder, "--format", format, "--output", format, "--no-mixture"]
        assert "--without-masks" in cli(*command, code=2).err
        cli(*command, "--without-masks")


def test_a_shuffled_export_keeps_each_mask_with_its_chat(mixed, cli, tmp_path):
    cli(
        "export",
        mixed.folder,
        "--format",
        "olmo",
        "--output",
        "out",
        "--shuffle-seed",
        1,
        "--no-mixture",
    )
    ids = np.fromfile(tmp_path / "out/train/part-00000.npy", "<u2")
    mask = np.fromfile(tmp_path / "out/train/labels_mask-00000.npy", bool)
    lines = gzip.decompress((tmp_path / "out/train/part-00000.csv.gz").read_bytes()).split()
    spans = [slice(*map(int, line.split(b",")[:2])) for line in lines]
    train = mixed.open()["train"]
    # A chat is followed by an eos that is not trained on.
    spans = [slice(span.start, span.stop - (not mask[span.stop - 1])) for span in spans]
    assert {ids[span].tobytes(): mask[span].tolist() for span in spans} == {
        train.document(n).tobytes(): train.loss_mask(n).tolist()
        for n in range(train.document_count)
    }


def test_inspect_and_the_report_show_what_is_trained_on(tmp_path, cli):
    built = build_chats(tmp_path, [chat("Hi <b>", "Hello")])
    assert "assistant\n«Hello⟦<|im_end|>⟧»\n" in cli("inspect", built.folder, "--document", 0).out
    [shown] = cli("inspect", built.folder, "--document", 0, "--json").json["shown"]
    assert shown["loss_mask"] == built.open()["train"].loss_mask(0).tolist()
    report = built.read(f"reports/{built.version}.html").decode()
    assert "untrained" in report
    assert "Hi <b>" not in report


def test_adding_chats_encodes_no_plain_text_again(tmp_path, store):
    write(tmp_path, {"a.jsonl": jsonl(texts(50)), "b.jsonl": jsonl(chats(20))})
    tokenizer = {
        "train": {"vocab_size": 400},
        "extra_special_tokens": ["<|im_start|>", "<|im_end|>"],
    }
    web = {"name": "web", "path": str(tmp_path / "a.jsonl")}
    before = build(store, web, tokenizer=tokenizer)
    of_chats = {"name": "chats", "path": str(tmp_path / "b.jsonl"), "chat": True}
    after = build(store, [web, of_chats], tokenizer=tokenizer)
    assert after.shards()[0] == before.shards()[0]
    assert after.ran["encode"] == 1
    assert json.loads(after.read("manifest.json"))["format"] == "tokenmill-v2"
