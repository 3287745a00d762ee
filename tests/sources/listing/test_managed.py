"""A folder that another tool manages is read as that tool reads it, or refused by name."""

import json

import pytest

from support.building import build, extracted
from support.corpora import arrow, jsonl, parquet, tar, write
from tokenmill import InputError, storage


def saved(folder, *rows):
    names = [f"data-{n:05}-of-{len(rows):05}.arrow" for n in range(len(rows))]
    files = {name: arrow([row]) for name, row in zip(names, rows, strict=True)}
    files["state.json"] = json.dumps({"_data_files": [{"filename": name} for name in names]})
    files |= {"dataset_info.json": "{}", "cache-0a1b2c3d4e5f6a7b.arrow": arrow(["mapped"])}
    return {folder + name: content for name, content in files.items()}


@pytest.mark.parametrize("path", ["", "/**/*.arrow"])
def test_a_saved_dataset_gives_its_own_files_and_splits(any_store, path):
    files = saved("train/", "a", "b") | saved("exam/", "c") | saved("stale/", "d")
    files["dataset_dict.json"] = json.dumps({"splits": ["train", "exam"]})
    built = build(any_store, write(f"{any_store}-in", files) + path, holdout=None)
    assert {split: built.texts(split) for split in built.manifest["splits"]} == {
        "train": ["a", "b"],
        "exam": ["c"],
    }
    assert extracted(any_store, f"{any_store}-in/exam") == ["c"]


def test_a_saved_dataset_that_lacks_a_file_or_its_state_is_refused(store, data):
    write(data, saved("", "a", "b"))
    (data / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match=r'lists "data-00001-of-00002\.arrow", which it lacks'):
        extracted(store, data)
    with pytest.raises(InputError, match=r"state\.json is damaged"):
        extracted(store, write(data, {"state.json": "{"}))


def commit(number, *actions):
    return {f"_delta_log/{number:020}.json": jsonl(actions)}


DELTA = {
    "l=en/old one.parquet": parquet(["kept", "deleted"]),
    "l=en/new.parquet": parquet(["kept"]),
    "l=de/a b.parquet": parquet(["behalten"]),
    "l=de/uncommitted.parquet": parquet(["never"]),
    "_change_data/l=en/c.parquet": parquet(["deleted"]),
    **commit(
        0, {"add": {"path": "l=en/old%20one.parquet"}}, {"add": {"path": "l=de/a%20b.parquet"}}
    ),
    **commit(
        1, {"add": {"path": "l=en/new.parquet"}}, {"remove": {"path": "l=en/old%20one.parquet"}}
    ),
}


@pytest.mark.parametrize(
    ("path", "documents"),
    [("", ["behalten", "kept"]), ("/t/*/*.parquet", ["behalten", "kept"]), ("/t/l=en", ["kept"])],
)
def test_a_delta_table_gives_its_current_rows(any_store, path, documents):
    write(f"{any_store}-in/t", DELTA)
    assert extracted(any_store, f"{any_store}-in{path}") == documents


def test_a_delta_table_that_lacks_a_current_file_is_refused(store, data):
    storage.remove(f"{write(data, DELTA)}/l=en/new.parquet")
    with pytest.raises(
        InputError, match=r"new\.parquet is in its Delta table's log, and is missing"
    ):
        extracted(store, data)


ROW, TABLE = arrow(["a"]), parquet(["a"])
ICEBERG = {"data/l=en/0.parquet": TABLE, "metadata/00001-a.metadata.json": "{}"}
MAPPING = {"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        (DELTA | commit(3), "", "Delta table with a log that has been trimmed"),
        (DELTA | commit(2, MAPPING), "", "Delta table with column mapping"),
        (
            DELTA | commit(2, {"add": {"path": "l=en/new.parquet", "deletionVector": {"n": 1}}}),
            "",
            "deletion vectors",
        ),
        (ICEBERG, "", "an Iceberg table"),
        (ICEBERG, "/data", "an Iceberg table"),
        (ICEBERG, "/data/*/*.parquet", "an Iceberg table"),
        ({"0.parquet": TABLE, ".hoodie/hoodie.properties": ""}, "", "a Hudi table"),
        (
            {"dataset_info.json": "{}", "s-train.arrow": ROW, "s-test.arrow": ROW},
            "",
            "cache of `datasets`",
        ),
        (
            {"dataset_info.json": "{}", "s-train.arrow": ROW, "cache-0a.arrow": ROW},
            "",
            "cache of `datasets`",
        ),
        (
            {f"{c * 16}/{n}": ROW for c in "ab" for n in ("s-train.arrow", "dataset_info.json")},
            "",
            "cache of `datasets`",
        ),
        (
            {f"blobs/{'a' * 64}": TABLE, "snapshots/b/a.parquet": TABLE},
            "",
            "cache of the Hugging Face Hub",
        ),
        (
            {"a.tar": tar({f"t/{name}": content for name, content in DELTA.items()})},
            "",
            "holds a Delta table",
        ),
    ],
)
def test_what_cannot_be_read_as_its_tool_reads_it_is_refused_by_name(
    store, data, files, path, message
):
    with pytest.raises(InputError, match=message):
        extracted(store, write(data, files) + path)


def test_a_file_that_is_named_directly_is_read(store, data):
    assert extracted(store, f"{write(data, ICEBERG)}/data/l=en/0.parquet") == ["a"]


def test_dolmas_attributes_are_passed_over_with_a_warning(warned):
    files = {"v1/documents/0.jsonl": jsonl(["a"]), "v1/attributes/q/0.jsonl": jsonl([{"id": "1"}])}
    texts, warnings = warned(files)
    assert (texts, "attributes/ are neither read nor applied" in warnings) == (["a"], True)


@pytest.mark.parametrize("container", [parquet, jsonl, lambda rows: f"text\n{rows[0]}", "".join])
def test_hive_partitions_are_fields(store, data, container):
    folders = ["lang=en%2FGB/year=2024", "lang=en%2FGB/year=999", "lang=de/year=2024"]
    folders.append("lang=__HIVE_DEFAULT_PARTITION__/year=2024")
    name = "0.txt" if container == "".join else "0.csv"
    write(data, {f"{folder}/{name}": container(["same"]) for folder in folders})
    where = [
        {"field": "lang", "op": "!=", "value": "de"},
        {"field": "year", "op": ">", "value": 2000},
    ]
    built = build(store, {"path": str(data), "where": where})
    assert built.open()["train"].origin(0).file == f"{folders[0]}/{name}"
    assert built.source["dropped"] == {"filtered": 3}


def test_a_files_own_column_wins_over_its_partition(store, data):
    write(data, {"day=2024-01/0.parquet": parquet([{"text": "a", "day": "2024-01-31"}])})
    source = {"path": str(data), "where": [{"field": "day", "value": "2024-01-31"}]}
    assert extracted(store, source) == ["a"]
