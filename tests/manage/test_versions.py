"""versions, diff, rollback, pin and repair, through the command line."""

import json

import pytest

import tokenmill
from support.building import build, flip
from support.corpora import jsonl, texts, write
from tokenmill import storage
from tokenmill.dataset.hashing import canonical, sha256


@pytest.fixture
def three(any_store, data):
    """Three versions: a file is added, then one is edited and the framing changes."""
    first = build(any_store, write(data, {"a.jsonl": jsonl(texts(20))}))
    second = build(any_store, write(data, {"b.jsonl": jsonl(["b"])}))
    return (
        first,
        second,
        build(any_store, write(data, {"b.jsonl": jsonl(["B"])}), framing="bos+eos"),
    )


def current(built):
    return tokenmill.open_dataset(built.folder).version


def test_versions_and_diff(cli, three):
    first, second, third = three
    log = cli("versions", first.folder, "--json").json["log"]
    assert [(e["number"], e["version"], e["tokens"]) for e in log] == [
        (n, b.version, b.manifest["splits"]["train"]["token_count"]) for n, b in enumerate(three, 1)
    ]
    assert cli("versions", first.folder).out.splitlines()[-1].endswith("current")

    found = cli("diff", first.folder, "--json").json
    assert found["settings"] == {"framing": {"old": "eos", "new": "bos+eos"}}
    assert (found["sources"]["source-1"]["changed"], found["tokenizer"]) == (["b.jsonl"], None)
    shown = cli("diff", first.folder, second.version[:6], first.version[:6]).out
    assert "removed  b.jsonl" in shown
    assert "tokens (-2)" in shown
    assert "is not a version" in cli("diff", third.folder, "fffffff", code=2).err


def test_rollback_goes_back_step_by_step_and_a_build_comes_forward(cli, three, any_store, data):
    first, second, third = three
    for earlier in (second, first):
        assert (
            cli("rollback", first.folder, "--json").json["version"]
            == earlier.version
            == current(first)
        )
    assert "No version was published before" in cli("rollback", first.folder, code=2).err
    again = build(any_store, data, framing="bos+eos")
    assert (again.result.status, again.ran, current(first)) == ("published", {}, third.version)


def test_a_hold_stands_against_builds_until_it_is_released(cli, three, any_store, data):
    first = three[0]
    cli("rollback", first.folder, first.version[:8], "--hold")
    held = build(any_store, write(data, {"c.jsonl": jsonl(["c"])}))
    assert (held.result.status, held.version, current(first)) == (
        "held",
        first.version,
        first.version,
    )
    assert "--release" in held.result.warnings[0]
    cli("rollback", first.folder, "--release")
    assert build(any_store, data).version == current(first) != first.version


def test_rollback_refuses_a_damaged_version(cli, three):
    first, _, third = three
    flip(f"{first.folder}/{first.shards()[0]['path']}")
    assert first.shards()[0]["path"] in cli("rollback", first.folder, first.version, code=1).err
    assert current(first) == third.version


@pytest.mark.parametrize("harm", ["behind", "damaged", "missing"])
def test_any_later_run_repairs_manifest_json(three, any_store, data, harm):
    first, _, third = three
    url = f"{first.folder}/manifest.json"
    storage.remove(url)
    if harm != "missing":
        storage.write(
            url, b"{" if harm == "damaged" else first.read(f"versions/{first.version}.json")
        )
    assert build(any_store, data, framing="bos+eos").result.status == "unchanged"
    assert current(first) == third.version


def test_rollback_does_not_return_to_a_version_that_was_rolled_back_from(
    cli, three, any_store, data
):
    _, second, _ = three
    cli("rollback", second.folder)
    build(any_store, write(data, {"c.jsonl": jsonl(["c"])}))
    assert second.version[:12] in cli("diff", second.folder).out
    assert cli("rollback", second.folder, "--json").json["version"] == second.version


def test_a_damaged_old_entry_is_named_and_stops_no_build(cli, three, any_store, data):
    folder = three[0].folder
    storage.write(f"{folder}/log/1.json", b"")
    latest = build(any_store, write(data, {"c.jsonl": jsonl(["c"])}))
    assert current(latest) == latest.version
    (damage,) = cli("verify", folder, "--json", code=1).json["damaged"]
    assert damage["path"] == "log/1.json"
    assert "log/1.json is damaged. Restore it, or delete it" in cli("rollback", folder, code=1).err
    storage.remove(f"{folder}/log/1.json")
    assert cli("rollback", folder, "--json").json["version"] == three[2].version


def test_a_manifest_keeps_the_fields_of_a_later_release(cli, store, data):
    built = build(store, write(data, {"a.txt": "a"}))
    fields = {name: value for name, value in built.manifest.items() if name != "version"}
    version = sha256(canonical(fields | {"licence": "MIT"}))
    later = json.dumps(fields | {"licence": "MIT", "version": version})
    entry = json.loads(built.read("log/1.json")) | {"number": 2, "version": version}
    write(built.folder, {f"versions/{version}.json": later, "log/2.json": json.dumps(entry)})
    cli("pin", built.folder, version)
    assert (current(built), built.read("manifest.json").decode()) == (version, f"{later}\n")


@pytest.mark.parametrize("held", [False, True])
def test_a_repair_fixes_the_earlier_version_that_it_builds(cli, any_store, data, held):
    first = build(any_store, write(data, {"a.jsonl": jsonl(texts(20))}))
    second = build(any_store, data, framing="bos+eos")
    if held:
        cli("rollback", second.folder, second.version, "--hold")
    for path in (first.shards()[0]["path"], f"versions/{first.version}.json"):
        flip(f"{first.folder}/{path}")
    repaired = build(any_store, data, repair=True)
    assert "1 damaged object to make again" in repaired.result.warnings[0]
    assert current(first) == (second if held else first).version
    assert "is intact" in cli("verify", f"{first.folder}/versions/{first.version}.json").out


def test_a_repair_says_what_it_could_not_fix(cli, store, data):
    first = build(store, write(data, {"a.txt": "a"}))
    cli("rollback", first.folder, first.version, "--hold")
    flip(f"{first.folder}/{first.shards()[0]['path']}", 0)
    left = f"Version {first.version[:12]} still has 1 damaged object"
    with pytest.raises(tokenmill.DatasetError, match=f"{left}.*It is the current version"):
        build(store, write(data, {"a.txt": "b"}), repair=True)
    cli("rollback", first.folder, "--release")
    assert left in str(build(store, data, repair=True).result.warnings)
