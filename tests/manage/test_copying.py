"""A copy of a version is checked, can be resumed, and appears only when it is whole."""

import shutil

import pytest

import tokenmill
from support.building import build, contents, flip
from support.corpora import jsonl, texts, write
from tokenmill import storage


def test_a_copy_is_the_same_version_and_a_second_one_moves_nothing(mixed, any_store, cli, tmp_path):
    target = f"{any_store}/copy"
    first = cli("copy", mixed.folder, target, "--json").json
    assert (first["version"], first["reused"]) == (mixed.version, 0)
    assert tokenmill.open_dataset(target) == mixed.open()
    cli("verify", target)
    again = cli("copy", mixed.folder, target, "--json").json
    assert (again["copied"], again["reused"]) == (0, first["copied"])
    assert len(cli("versions", target, "--json").json["log"]) == 1
    cli("copy", target, "back")
    back, original = contents(tmp_path / "back"), contents(mixed.folder)
    assert all(back[name] == original[name] for name in back if not name.startswith("log/"))


def test_an_interrupted_copy_is_invisible_and_resumes(mixed, s3, proxy, cli):
    last = max(shard["path"] for shard in mixed.shards())
    proxy.choose = lambda request: (
        "403" if request.command == "PUT" and last in request.path else None
    )
    cli("copy", mixed.folder, s3, code=1)
    with pytest.raises(tokenmill.TokenmillError):
        tokenmill.open_dataset(s3)
    proxy.choose = lambda request: None
    flip(f"{s3}/{min(shard['path'] for shard in mixed.shards())}")
    result = cli("copy", mixed.folder, s3, "--json").json
    assert result["reused"] > result["copied"] >= 2
    cli("verify", s3)


def test_damage_is_not_handed_on(mixed, cli, tmp_path):
    damaged = shutil.copytree(mixed.folder, tmp_path / "damaged")
    flip(f"{damaged}/{mixed.shards()[0]['path']}")
    assert "is missing or damaged" in cli("copy", damaged, "copy", code=1).err
    assert not storage.stat(f"{tmp_path}/copy/manifest.json")
    assert not storage.stat(f"{tmp_path}/copy/{mixed.shards()[0]['path']}")


def test_versions_follow_each_other_and_other_places_are_refused(store, data, cli, tmp_path):
    old = build(store, write(data, {"a.jsonl": jsonl(texts(20))}))
    new = build(store, write(data, {"b.jsonl": jsonl(texts(20, 1))}))
    cli("copy", new.folder, "copy", "--version", old.version[:8])
    cli("copy", new.folder, "copy")
    log = cli("versions", "copy", "--json").json["log"]
    assert [entry["version"] for entry in log] == [old.version, new.version]
    other = build(store, data, name="other")
    places = {new.folder: "already", store: "is a store", other.folder: "holds the dataset"}
    for place, message in (places | {data / "a.jsonl": "is a file"}).items():
        assert message in cli("copy", new.folder, place, code=2).err
