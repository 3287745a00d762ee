"""`--version` picks one of a dataset's versions by its first characters."""

import json

import pytest

from support.building import build
from support.corpora import write


@pytest.fixture
def two(store, data):
    """An old version, and the one that replaced it."""
    return [build(store, write(data, {"a.txt": text})) for text in ("the old text", "a new text")]


def test_the_commands_that_read_show_that_version(cli, two, tmp_path):
    old, new = two
    dataset = [old.folder, "--version", old.version[:8]]
    assert cli("verify", *dataset, "--json").json["version"] == old.version
    shown = cli("inspect", *dataset, "--document", 0, "--json").json["shown"]
    assert shown[0]["text"].startswith("the old text")
    cli("report", *dataset, "--output", "page.html")
    assert old.version[:12] in (tmp_path / "page.html").read_text()
    cli("export", *dataset, "--format", "flat", "--output", "out")
    assert json.loads((tmp_path / "out" / "train.json").read_text())["version"] == old.version
    listed = cli("versions", *dataset, "--json").json
    assert ([e["version"] for e in listed["log"]], listed["current"]) == (
        [old.version],
        new.version,
    )


def test_the_commands_of_history_take_it_in_place_of_their_argument(cli, two):
    old, new = two
    dataset = [old.folder, "--version", old.version[:8], "--json"]
    assert cli("diff", *dataset).json["version"] == {"old": old.version, "new": new.version}
    assert cli("pin", *dataset).json["pinned"] == [old.version]
    assert cli("rollback", *dataset).json["version"] == old.version


def test_a_whole_version_needs_no_log(cli, two, site):
    old = two[0]
    site.files[f"/a/versions/{old.version}.json"] = old.read(f"versions/{old.version}.json")
    ran = cli("inspect", f"{site.url}/a", "--version", old.version, "--json")
    assert ran.json["version"] == old.version


def test_an_unknown_a_missing_or_a_second_version_is_refused(cli, two):
    old, new = two
    assert "not a version" in cli("verify", old.folder, "--version", "zzzzzz", code=2).err
    assert "Name the version" in cli("pin", old.folder, code=2).err
    assert "only once" in cli("pin", old.folder, old.version, "--version", new.version, code=2).err
    manifest = f"{old.folder}/versions/{old.version}.json"
    assert "only once" in cli("inspect", manifest, "--version", new.version, code=2).err
