"""The layout's templates describe every file that a build writes, and nothing that is near one."""

import pytest

from support.building import build, extracted
from support.chats import chats
from support.corpora import jsonl, texts, write
from tokenmill import storage
from tokenmill.dataset import layout
from tokenmill.manage import leases

HASH, TOKEN = "0123456789abcdef" * 4, "0123456789abcdef" * 2
TEMPLATES = {
    name: value for name, value in vars(layout).items() if isinstance(value, layout.PathTemplate)
}


def matching(path):
    return [name for name, template in TEMPLATES.items() if template.parse(path)]


def test_every_file_of_a_store_matches_exactly_one_template(store, data, tmp_path, site, clock):
    site.files["/a.txt"], site.script = b"a", [(503, {})]
    extracted(store, f"{site.url}/a.txt")
    write(data, {"a.jsonl": jsonl([*texts(30), *texts(1)]) + b"bad\n"})
    build(store, data, max_bad_records=1)
    write(tmp_path, {"chats.jsonl": jsonl(chats(20))})
    sources = [str(data), {"path": str(tmp_path / "chats.jsonl"), "chat": True}]
    tokenizer = {"train": {"vocab_size": 400}, "model_max_length": 128}
    listed = {"exclude": write(tmp_path, {"list": HASH}) + "/list"}
    built = build(store, sources, max_bad_records=1, dedup=True, tokenizer=tokenizer, **listed)
    with leases.lease(store, "test"), leases.lease(store, None):
        paths = [path.removeprefix("datasets/test/") for path in storage.walk(store)]
    assert built.manifest["rejects_path"] in paths

    matches = {path: matching(path) for path in paths}
    assert {path: names for path, names in matches.items() if len(names) != 1} == {
        "manifest.json": []
    }
    # DATASET names a folder, and REPORT_NOTES a file that only older stores have.
    in_use = TEMPLATES.keys() - {"DATASET", "REPORT_NOTES"}
    assert {name for names in matches.values() for name in names} == in_use


@pytest.mark.parametrize(
    ("path", "near_miss"),
    [
        (f"raw/{HASH}", f"raw/{HASH[1:]}"),
        (f"raw/{HASH}", f"raw/{HASH}0"),
        (f"raw/{HASH}", f"raw/{HASH.upper()}"),
        (f"raw/{HASH}", f"raw/{HASH}.jsonl"),
        (f"raw/{HASH}", f"raw/{HASH}\n"),
        (f"raw/{HASH}", f"mine/raw/{HASH}"),
        (f"work/blobs/{HASH}", f"work/blobs/mine/{HASH}"),
        (f"work/encode/{HASH}.json", f"work/notes/{HASH}.json"),
        (f"work/fetch/{HASH}/{HASH}.json", f"work/encode/{HASH}/{HASH}.json"),
        (f"work/uses/a/{HASH}.json", f"work/uses/a/b/{HASH}.json"),
        (f"leases/gc-{TOKEN}.lease", "leases/gc-mine.lease"),
        (f"leases/write-a-{TOKEN}.lease", f"leases/write-{TOKEN}.lease"),
        ("log/1.json", "log/0.json"),
        ("log/1.json", "log/01.json"),
        (f"versions/{HASH}.json", f"versions/{HASH}.json.bak"),
        (f"reports/{HASH}.html", f"reports/{HASH}.json"),
        (f"shards/{HASH}.bin", f"shards/{HASH}_bin"),
        (f"shards/{HASH}.idx", f"{HASH}.idx"),
        (f"details/{HASH}.origins.json", f"details/{HASH}.notes.json"),
        (f"details/{HASH}.rejects.jsonl", f"details/{HASH}.rejects.json"),
        (f"tokenizers/{HASH}/tokenizer.json", f"tokenizers/{HASH}/vocab.json"),
        (f"tokenizers/{HASH}/{HASH[:16]}/tokenizer.json", f"tokenizers/{HASH}/a/tokenizer.json"),
    ],
)
def test_a_name_that_is_nearly_right_matches_no_template(path, near_miss):
    assert len(matching(path)) == 1
    assert matching(near_miss) == []
