"""The guards between a build and its commit cannot be walked past."""

import hashlib
import shutil

import pytest

from support.building import build, contents, flip, one_by_one
from support.corpora import jsonl, texts, write
from tokenmill import InputError, StorageError, UsageError


def test_a_wrong_pin_is_refused_though_another_source_names_the_file(store, data):
    write(data, {"a.txt": "a"})
    right, wrong = (
        {"path": str(data), "sha256": h} for h in (hashlib.sha256(b"a").hexdigest(), "0" * 64)
    )
    for sources in ([data, wrong], [wrong, right], [right, wrong]):
        with pytest.raises(InputError, match="has the SHA-256 ca978112"):
            build(store, sources)
        build(store, data)


@pytest.mark.parametrize("lines", [["{0} {1}", "{0} {2}"], ["{0} {1}"]])
def test_two_pins_that_disagree_are_refused(store, data, lines):
    right = hashlib.sha256(b"a").hexdigest()
    write(data, {"a.txt": "a", "urls": "\n".join(lines).format("a.txt", "0" * 64, right)})
    with pytest.raises(InputError, match=r"two different hashes|but its listing gives"):
        build(store, {"url_list": str(data / "urls"), "sha256": right})


@pytest.mark.parametrize("pattern", ["", "/*.jsonl"])
def test_a_moved_project_that_lacks_most_of_its_files_is_refused(store, data, tmp_path, pattern):
    build(store, write(data, {f"{n}.jsonl": jsonl(texts(5, n)) for n in range(10)}) + pattern)
    (tmp_path / "clone").mkdir()
    shutil.copy(data / "3.jsonl", tmp_path / "clone")
    with pytest.raises(InputError, match=r"had 50 records.*now has 5.*--allow-shrink"):
        build(store, f"{tmp_path / 'clone'}{pattern}")


@pytest.mark.parametrize("left", [["long " * 99], ["a"] * 10], ids=["records", "text"])
def test_losing_half_of_either_records_or_text_is_refused(store, data, left):
    build(store, write(data, {"a.jsonl": jsonl(["long " * 99, *["a"] * 9])}))
    with pytest.raises(InputError, match="has lost more than half"):
        build(store, write(data, {"a.jsonl": jsonl(left)}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"where": [{"field": "n", "op": "<", "value": 2}]},
            "gives 2 documents, where the last version had 200",
        ),
        ({"name": "other", "max_bytes": 100}, 'had 200. Source "source-1" is gone or was renamed'),
    ],
)
def test_a_change_that_leaves_few_documents_is_warned_of(store, data, change, message):
    write(data, {"a.jsonl": jsonl({"text": f"Text {n}", "n": n} for n in range(200))})
    build(store, data)
    assert message in str(build(store, {"path": str(data)} | change).result.warnings)


def test_a_bad_record_names_its_source_and_where_its_file_lies(store, data, site):
    site.files["/part-0.jsonl"] = jsonl(texts(3)) + b"{"
    sources = [
        {"name": "good", "path": write(data, {"part-0.jsonl": jsonl(texts(3))})},
        {"name": "broken", "path": f"{site.url}/part-0.jsonl?signature=s3cret"},
    ]
    where = f'line 4: .* The file is {site.url}/part-0.jsonl, in source "broken"'
    for allowed in (0, "1%"):
        with pytest.raises(InputError, match=where):
            build(store, sources, max_bad_records=allowed)


def test_a_fault_that_returns_stops_the_build_at_once(store, data):
    stages = []

    def bad_disk(stage, place, jobs):
        stages.append(stage)
        results = one_by_one(stage, place, jobs)
        if stage == "extract":
            flip(place.url_of(results[0].blocks[0].block.layers[0].blob.path))
        return results

    with pytest.raises(
        StorageError, match=r"same fault again: .*/work/blobs/\w+ is missing or dam"
    ):
        build(store, write(data, {"a.txt": "a"}), execute=bad_disk)
    assert stages.count("extract") == 2


def test_a_split_on_an_evaluation_source_is_refused(store, data):
    with pytest.raises(UsageError, match=r"decontaminate\.sources: .*takes no split"):
        build(store, data, decontaminate={"sources": [{"path": "a", "split": "test"}]})


def test_a_source_of_which_nothing_is_left_is_refused(store, data):
    write(data, {"a.jsonl": jsonl(texts(9)), "b.jsonl": jsonl([{"text": "a", "n": 1}])})
    nothing = {"path": str(data / "b.jsonl"), "where": [{"field": "n", "value": 2}]}
    with pytest.raises(InputError, match=r"gives no documents.*1 filtered.*--allow-shrink"):
        build(store, [data / "a.jsonl", nothing])
    assert len(build(store, [data / "a.jsonl", nothing], allow_shrink=True).texts()) == 9


def test_a_filter_that_leaves_half_of_what_it_did_is_refused(store, data):
    def run(passing):
        rows = [{"text": text, "n": n < passing} for n, text in enumerate(texts(20))]
        path = write(data, {"a.jsonl": jsonl(rows)})
        return build(store, {"path": path, "where": [{"field": "n", "value": True}]})

    run(20)
    with pytest.raises(InputError, match=r"has lost more than half.*--allow-shrink"):
        run(9)


def test_a_size_that_may_be_a_billion_is_refused(store, data):
    with pytest.raises(UsageError, match=r"shard_size.*may mean bytes or billions"):
        build(store, data, shard_size="1B")


def test_settings_that_spell_out_removed_text_are_published_as_hashes(store, data):
    rows = [{"text": f"{text} Ann Lee", "user": f"user-{n}"} for n, text in enumerate(texts(9))]
    source = {
        "path": write(data, {"a.jsonl": jsonl(rows)}),
        "where": [{"field": "user", "op": "not in", "value": ["user-3"]}],
        "steps": [{"replace": {"pattern": "Ann Lee", "with": "NAME"}}],
    }
    published = b"".join(contents(build(store, source).folder).values())
    assert b"NAME" in published and b"Ann Lee" not in published and b"user-3" not in published
