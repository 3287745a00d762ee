"""Taking a document down: find, exclude, build and gc."""

import hashlib

import numpy as np
import pytest

from support.building import build, contents
from support.chats import build_chats, chat
from support.corpora import jsonl, texts, write
from support.shapes import SPECIAL, merges_across_words, shaped
from tokenmill import InputError, storage

SECRET = "The door's code is 4711, in 東京."
HASH = hashlib.sha256(SECRET.encode()).hexdigest()


def corpus(*secrets):
    documents = texts(150)
    for place, secret in zip((20, 120), secrets, strict=False):
        documents.insert(place, secret)
    return jsonl({"id": f"n{number}", "text": text} for number, text in enumerate(documents))


@pytest.fixture
def source(data):
    write(data, {"a.jsonl": corpus(SECRET, SECRET)})
    return {"name": "web", "path": str(data), "id_field": "id"}


def test_the_whole_way(any_store, source, data, tmp_path, cli):
    settings = {"shard_size": "20kB", "exclude": str(tmp_path / "exclude.txt")}
    first = build(any_store, source, shard_size="20kB")
    lines = cli("find", first.folder, "--text", "code is 4711").out
    assert [line[:64] for line in lines.splitlines()] == [HASH] * 2
    (tmp_path / "exclude.txt").write_text(f"# Asked for in May.\n{lines}")

    second = build(any_store, source, **settings)
    assert second.source["dropped"] == {"excluded": 2}
    assert second.texts() == texts(150)
    assert "extract" not in second.ran
    assert cli("find", first.folder, "--text", "4711", "--json").json == {"matches": []}
    everywhere = ["find", first.folder, "--text", "4711", "--all-versions", "--json"]
    assert [match["version"] for match in cli(*everywhere).json["matches"]] == [first.version] * 2

    as_tokens = np.array(first.reference().encode(SECRET).ids, "<u2").tobytes()

    def holders():
        files = contents(any_store).items()
        return {
            name.split("/")[0] for name, held in files if b"is 4711" in held or as_tokens in held
        }

    assert {"datasets", "raw"} <= holders()
    collect = ["gc", any_store, "--keep", 1, "--grace-days", 0, "--delete"]
    cli(*collect)
    assert cli(*everywhere).json == {"matches": []}
    assert "datasets" not in holders()
    assert "raw" in holders()

    write(data, {"a.jsonl": corpus()})
    third = build(any_store, source, refresh=True, **settings)
    assert any("No document matches 1 line" in warning for warning in third.result.warnings)
    cli(*collect)
    assert holders() == set()


def test_a_match_has_its_place_and_origin(store, source, cli):
    built = build(store, source, shard_size="20kB")
    assert cli("find", built.folder, "--id", "n120", "--json").json["matches"] == [
        {
            "version": built.version,
            "split": "train",
            "document": 120,
            "sha256": HASH,
            "source": "web",
            "file": "a.jsonl",
            "member": None,
            "record": 121,
            "id": "n120",
        }
    ]


@pytest.mark.parametrize("wanted", ["東", "'s", " 42 ", "\n\n ", "<eos>", "Text 0-7:", ".Text"])
def test_find_agrees_with_a_search_of_the_texts(shared, cli, wanted):
    matches = cli("find", shared.folder, "--text", wanted, "--json").json["matches"]
    assert {(match["split"], match["document"]) for match in matches} == {
        (split, number)
        for split in ("train", "validation")
        for number, text in enumerate(shared.texts(split))
        if wanted in text
    }


@pytest.mark.parametrize("kind", ["chat", "fim", "qwen-3", "llama-2"])
def test_the_hash_excludes_a_document_whose_tokens_are_not_its_text(tmp_path, cli, kind):
    documents = ["Cafe\u0301▁ " + "4711 " * 9, *texts(20)]
    source = {"path": write(tmp_path / "data", {"a.jsonl": jsonl(documents)})}
    settings = {}
    if kind == "fim":
        source["steps"] = [{"fim": {"rate": 1}}]
    elif kind != "chat":
        file = shaped(kind, merges_across_words(documents, 400, kind == "qwen-3"))
        folder = write(tmp_path / "model", {"tokenizer.json": file})
        settings["tokenizer"] = {"load": folder, "special_tokens": {"eos": SPECIAL}}

    def built(**more):
        if kind == "chat":
            return build_chats(tmp_path, [chat("Say it.", text) for text in documents], **more)
        return build(tmp_path / "store", source, **settings, **more)

    write(tmp_path, {"exclude.txt": cli("find", built().folder, "--text", "4711 " * 9).out})
    assert built(exclude=str(tmp_path / "exclude.txt")).source["dropped"] == {"excluded": 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_is_read_however_it_was_saved(store, source, tmp_path, encoding):
    storage.write(f"{tmp_path}/list", f"\r\n {HASH.upper()} \r\n".encode(encoding))
    assert build(store, source, exclude=f"{tmp_path}/list").source["dropped"] == {"excluded": 2}


def test_bad_input_is_refused(store, source, tmp_path, cli, shared):
    for cut in (HASH[:12], f"{HASH[:40]}..."):
        write(tmp_path, {"list": f"{HASH}\n{cut}\n"})
        with pytest.raises(InputError, match=r"line 2.*does not start with a SHA-256"):
            build(store, source, exclude=f"{tmp_path}/list")
    write(tmp_path, {"list": HASH[:40]})
    assert build(store, source, exclude=f"{tmp_path}/list").source["dropped"] == {"excluded": 2}
    for options in ([], ["--text", ""], ["--text", "a", "--id", "b"]):
        assert "either --text or --id" in cli("find", shared.folder, *options, code=2).err
    assert "id_field" in cli("find", shared.folder, "--id", "n1").err


def test_find_prints_an_id_with_its_query_string(store, data, cli):
    rows = [{"text": f"Page {n}", "url": f"https://a.test/?id={n}"} for n in (1, 2)]
    built = build(store, {"path": write(data, {"a.jsonl": jsonl(rows)}), "id_field": "url"})
    printed = cli("find", built.folder, "--text", "Page").out
    assert all(row["url"] in printed for row in rows)
