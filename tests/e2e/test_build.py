"""A build publishes what the recipe and the inputs say, and reuses what it can."""

import hashlib
import json
import os
import shutil

import pytest

import tokenmill
from support.building import build, contents, flip, one_by_one
from support.corpora import jsonl, parquet, texts, write
from tokenmill import DatasetError, InputError, storage


def test_documents_have_the_ids_of_tokenizers_in_their_order(any_store):
    first, second, third = texts(200), texts(100, 1), texts(50, 2)
    inputs = write(
        f"{any_store}-in",
        {"z/b.parquet": parquet(second), "z/a.jsonl": jsonl(first), "a.jsonl": jsonl(third)},
    )
    built = build(any_store, [f"{inputs}/z", f"{inputs}/a.jsonl"], shard_size="20kB")
    encodings = built.reference().encode_batch(first + second + third)
    assert built.documents() == [[*encoding.ids, 3] for encoding in encodings]
    assert len(built.shards()) > 5
    assert tokenmill.open_dataset(built.folder)["train"].document(201).tolist() == [
        *encodings[201].ids,
        3,
    ]


def test_the_manifest_names_its_files_by_their_hashes(shared):
    manifest = json.loads(shared.read("manifest.json"))
    assert manifest == shared.manifest
    assert manifest["format"] == "tokenmill-v1"
    assert manifest["special_token_ids"] == {"pad": 0, "unk": 1, "bos": 2, "eos": 3, "mask": 4}
    digest = hashlib.sha256(shared.read(manifest["tokenizer_path"])).hexdigest()
    assert (manifest["tokenizer_sha256"], manifest["tokenizer_path"]) == (
        digest,
        f"tokenizers/{digest}/tokenizer.json",
    )
    for shard in shared.shards():
        assert hashlib.sha256(shared.read(shard["path"])).hexdigest() == shard["sha256"]
        assert hashlib.sha256(shared.read(shard["index_path"])).hexdigest() == shard["index_sha256"]
    rest = {name: value for name, value in manifest.items() if name != "version"}
    assert (
        manifest["version"]
        == hashlib.sha256(
            json.dumps(rest, sort_keys=True, separators=(",", ":")).encode()
        ).hexdigest()
    )


@pytest.mark.parametrize(
    ("framing", "before", "after"),
    [("eos", [], [3]), ("bos", [2], []), ("bos+eos", [2], [3]), ("none", [], [])],
)
def test_each_framing(store, data, framing, before, after):
    documents = ["a", "<|tm7c41e9b05d:eos|> is only text", *texts(20)]
    built = build(store, write(data, {"a.jsonl": jsonl(documents)}), framing=framing)
    ids = [encoding.ids for encoding in built.reference().encode_batch(documents)]
    assert built.documents() == [before + inner + after for inner in ids]
    assert min(map(min, ids)) > 4


@pytest.mark.parametrize(("largest", "dtype"), [(65535, "uint16"), (65536, "uint32")])
def test_the_largest_id_decides_the_width(store, data, tmp_path, small_tokenizer, largest, dtype):
    spec = json.loads(storage.read(f"{small_tokenizer['load']}/tokenizer.json"))
    spec["model"]["vocab"]["~"] = largest
    write(tmp_path, {"wide.json": json.dumps(spec)})
    built = build(
        store,
        write(data, {"a.jsonl": jsonl(["~"])}),
        tokenizer={"load": str(tmp_path / "wide.json")},
    )
    assert (built.manifest["dtype"], built.documents()) == (dtype, [[largest, 3]])
    assert built.open()["train"].document(0).tolist() == [largest, 3]


def test_a_repeat_runs_nothing_and_publishes_nothing(any_store, data):
    write(data, {"a.jsonl": jsonl(texts(200)), "b.jsonl": jsonl(texts(200, 1))})
    first = build(any_store, data, shard_size="30kB", holdout={"validation": 0.1})
    before = storage.walk(first.folder)
    second = build(any_store, data, shard_size="30kB", holdout={"validation": 0.1})
    assert (second.ran, second.result.status, second.version) == ({}, "unchanged", first.version)
    assert all(figures["reused"] for figures in second.result.stages.values())
    assert storage.walk(first.folder) == before


def test_the_version_does_not_depend_on_any_location_or_on_the_order_of_jobs(tmp_path, s3):
    files = {f"{n}.jsonl": jsonl(texts(100, n)) for n in range(3)}

    def backwards(stage, store, jobs):
        return one_by_one(stage, store, jobs[::-1])[::-1]

    here = build(tmp_path / "store", write(tmp_path / "in", files), shard_size="30kB")
    there = build(
        f"{s3}/store", write(f"{s3}/elsewhere", files), shard_size="30kB", execute=backwards
    )
    assert here.version == there.version
    assert contents(here.folder, "/shards") == contents(there.folder, "/shards")


@pytest.mark.parametrize("change", ["add at the front", "edit", "remove"])
def test_a_changed_file_re_encodes_only_its_neighbourhood(store, data, change):
    write(data, {f"{n}.jsonl": jsonl(texts(300, n)) for n in range(1, 7)})
    first = build(store, data, shard_size="30kB")
    if change == "remove":
        (data / "3.jsonl").unlink()
    elif change == "edit":
        write(data, {"3.jsonl": jsonl([*texts(300, 3)[:150], "An edit.", *texts(300, 3)[151:]])})
    else:
        write(data, {"0.jsonl": jsonl(texts(10, 9))})
    second = build(store, data, shard_size="30kB")
    assert len(first.shards()) > 30
    assert 1 <= second.ran["encode"] == second.ran["validate"] <= 3
    assert "train" not in second.ran
    assert second.manifest["tokenizer_sha256"] == first.manifest["tokenizer_sha256"]


def test_a_renamed_file_makes_a_new_version_from_the_same_shards(store, data):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(50))}))
    (data / "a.jsonl").rename(data / "b.jsonl")
    second = build(store, data)
    assert second.version != first.version
    assert second.ran.keys() == {"fetch", "publish"}


def test_an_edit_that_keeps_size_and_mtime_is_noticed(store, data):
    build(store, write(data, {"a.jsonl": jsonl(["one"])}))
    info = (data / "a.jsonl").stat()
    (data / "a.jsonl").write_bytes(jsonl(["two"]))
    os.utime(data / "a.jsonl", ns=(info.st_atime_ns, info.st_mtime_ns))
    assert build(store, data).texts() == ["two"]


def test_the_tokenizer_changes_only_with_its_settings_or_on_request(store, data):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(50))})).manifest["tokenizer_sha256"]
    write(data, {"b.jsonl": jsonl(["entirely other words " * 500])})
    shutil.rmtree(f"{store}/work")
    assert build(store, data).manifest["tokenizer_sha256"] == first
    retrained = build(store, data, retrain=True)
    assert retrained.manifest["tokenizer_sha256"] != first
    assert "The tokenizer has changed" in retrained.result.warnings[0]
    assert build(store, data).version == retrained.version
    assert (
        build(store, data, tokenizer={"train": {"vocab_size": 300}}).manifest["vocab_size"] == 300
    )


def test_a_lost_tokenizer_is_never_replaced_by_another_in_silence(store, data):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(50))}))
    write(data, {"b.jsonl": jsonl(["entirely other words " * 500])})
    shutil.rmtree(f"{first.folder}/tokenizers")
    assert build(store, data).manifest["tokenizer_sha256"] == first.manifest["tokenizer_sha256"]
    shutil.rmtree(f"{first.folder}/tokenizers")
    shutil.rmtree(f"{store}/work")
    with pytest.raises(DatasetError, match=r"gives other ids.*--retrain"):
        build(store, data)


def test_the_tokenizer_learns_from_the_train_split_alone(store, data):
    write(data, {"train.jsonl": jsonl(texts(50)), "held.jsonl": jsonl(["qqqq " * 5000])})
    built = build(
        store, [data / "train.jsonl", {"path": str(data / "held.jsonl"), "split": "test"}]
    )
    assert "qq" not in built.reference().get_vocab()
    assert built.texts("test") == ["qqqq " * 5000]


def test_the_sample_is_even_and_follows_the_seed(tmp_path, data):
    write(
        data,
        {
            "a.jsonl": jsonl(texts(300)),
            "z.jsonl": jsonl([f"qqqq qqqq {n} " * 30 for n in range(300)]),
        },
    )
    settings = [
        {"train": {"vocab_size": 400, "sample_bytes": "20kB", "seed": seed}} for seed in (0, 0, 1)
    ]
    vocabularies = [
        build(tmp_path / str(n), data, tokenizer=s).reference().get_vocab()
        for n, s in enumerate(settings)
    ]
    assert vocabularies[0] == vocabularies[1] != vocabularies[2]
    assert {"qq", "an"} <= vocabularies[0].keys()


def test_a_document_larger_than_a_shard_gets_its_own(store, data):
    built = build(
        store, write(data, {"a.jsonl": jsonl(["small", "large " * 1000, "tiny"])}), shard_size="1kB"
    )
    assert [shard["text_bytes"] for shard in built.shards()] == [5, 6000, 4]


def test_shards_lie_between_a_quarter_of_the_size_and_all_of_it(shared):
    sizes = [shard["text_bytes"] for shard in shared.shards() if shard["source"] == "web"]
    assert max(sizes) <= 100_000
    assert min(sizes[:-1]) >= 25_000


@pytest.mark.parametrize(
    "folder", ["raw", "work/blobs", "work/encode", "datasets/test/shards", "datasets/test/details"]
)
@pytest.mark.parametrize("harm", ["remove", "cut"])
def test_a_missing_or_short_object_is_made_again(store, data, folder, harm):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(100))}), shard_size="20kB")
    before = contents(first.folder)
    for file in storage.walk(f"{store}/{folder}").values():
        os.remove(file.url) if harm == "remove" else os.truncate(file.url, file.size - 1)
    assert build(store, data, shard_size="20kB").version == first.version
    assert contents(first.folder) == before


@pytest.mark.parametrize("folder", ["raw", "work/blobs"])
def test_damaged_work_is_made_again_rather_than_read(store, data, small_tokenizer, folder):
    build(store, write(data, {"a.jsonl": jsonl(texts(100))}), tokenizer=small_tokenizer)
    for file in storage.walk(f"{store}/{folder}").values():
        flip(file.url, file.size // 2)
    built = build(
        store,
        {"path": str(data), "strip": folder == "raw"},
        tokenizer=small_tokenizer,
        framing="bos",
    )
    assert built.texts() == texts(100)
    assert any("damaged" in warning for warning in built.result.warnings)


def test_bad_input_leaves_the_last_version_untouched(store, data):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(20))}))
    before = contents(first.folder)
    write(data, {"b.jsonl": b'{"text": "fine"}\n{"text": 7}\n'})
    with pytest.raises(InputError, match=r'b.jsonl, line 2: "text" is a number, not text'):
        build(store, data)
    assert contents(first.folder) == before


def test_bad_records_are_skipped_listed_and_counted_anew_on_every_run(store, data):
    write(data, {"a.jsonl": jsonl(texts(98)) + b'{"text": \n{"other": 1}\n'})
    built = build(store, data, max_bad_records="2%")
    rejects = [json.loads(line) for line in built.read(built.manifest["rejects_path"]).splitlines()]
    assert [(row["file"], row["line"]) for row in rejects] == [("a.jsonl", 99), ("a.jsonl", 100)]
    assert rejects[0]["cause"] == "invalid_json"
    assert (built.source["records_read"], built.source["dropped"]) == (100, {"bad": 2})
    for allowed in (1, "1.9%", 0):
        with pytest.raises(InputError, match=r"a.jsonl, line 99"):
            build(store, data, max_bad_records=allowed)


def test_a_source_that_lost_half_is_refused(store, data):
    build(store, write(data, {f"{n}.jsonl": jsonl(texts(20, n)) for n in range(3)}))
    (data / "0.jsonl").unlink()
    (data / "1.jsonl").unlink()
    with pytest.raises(InputError, match=r"had 60 records.*now has 20.*--allow-shrink"):
        build(store, data)
    assert build(store, data, allow_shrink=True).source["records_read"] == 20


@pytest.mark.parametrize("smaller", [{"max_bytes": 2000}, {"path": "0.jsonl"}])
def test_a_source_may_shrink_with_its_settings(store, data, smaller):
    build(store, write(data, {f"{n}.jsonl": jsonl(texts(20, n)) for n in range(3)}))
    source = smaller | {"path": str(data / smaller.get("path", ""))}
    result = build(store, source).result
    assert result.status == "published"
    assert "where the last version had 60" in result.warnings[0]


def test_a_source_that_grows_during_the_build_is_not_published(store, data):
    def uploading(stage, place, jobs):
        if stage == "encode":
            write(data, {"late.jsonl": jsonl(["late"])})
        return one_by_one(stage, place, jobs)

    with pytest.raises(InputError, match=r'changed during the build: "late.jsonl"'):
        build(store, write(data, {"a.jsonl": jsonl(["early"])}), execute=uploading)
    assert not os.path.exists(f"{store}/datasets/test/manifest.json")


def test_a_copied_folder_opens_by_itself(shared, tmp_path):
    copy = shutil.copytree(shared.folder, tmp_path / "copy")
    assert (
        tokenmill.open_dataset(copy)["validation"].document(0).tolist()
        == shared.documents("validation")[0]
    )
