"""A glob on S3 lists only what it needs, and finds what it would find in a folder."""

import json

import pytest

from support.corpora import write
from tokenmill import InputError, storage
from tokenmill.sources.listing import list_source
from tokenmill.sources.settings import Source


def found(path):
    """Gives the names and splits of a path's files, or the error without its folder."""
    try:
        files = list_source(Source(name="a", path=path), "/store").files
    except InputError as error:
        return str(error).partition("/in")[2] or str(error)
    return [(file.name, file.split) for file in files]


TREE = [
    *("a.txt", "b.txt", "2023/a.txt", "2024-01/a.txt", "2024-01/deep/b.txt", "2024-02/c d+é.txt"),
    *(".hidden/a.txt", "odd[1]/a.txt", "odd1/b.txt", "x[1].txt", "x1.txt"),
]
GLOBS = [
    *("*.txt", "*", "a*", "2024-*", "2024-*/*.txt", "*/a.txt", "*/deep/*", "**/b.txt", "20*/**"),
    *(".h*/*", "odd[1]/*", "odd[12]/*", "x[1].txt", "[ab].txt", "202?/*", "none*", "z**"),
]


def test_a_glob_finds_on_s3_what_it_finds_in_a_folder(s3, data):
    for root in (s3, data):
        write(f"{root}/in", dict.fromkeys(TREE, "text"))
    assert found(f"{s3}/in/2024-*/*.txt") == [("2024-01/a.txt", None), ("2024-02/c d+é.txt", None)]
    assert [found(f"{s3}/in/{glob}") for glob in GLOBS] == [
        found(f"{data}/in/{glob}") for glob in GLOBS
    ]


@pytest.mark.parametrize(
    ("glob", "listings"),
    [
        ("*.txt", {("", True)}),
        ("a*.txt", {("a", True)}),
        ("2024-*/*.txt", {("2024-", True), ("2024-01/", True), ("2024-02/", True)}),
        ("2023*/**", {("2023", True), ("2023/", False)}),
    ],
)
def test_a_listing_goes_no_deeper_and_no_wider_than_its_glob(s3, aws, glob, listings):
    write(s3, dict.fromkeys(TREE, "text"))
    aws.requests.clear()
    assert found(f"{s3}/{glob}")[0][0].endswith("a.txt")
    asked = {(prefix.partition("/")[2], shallow) for prefix, shallow in aws.listings()}
    assert asked == listings | {(glob[: glob.index("*") + 1], False)}  # The star may be a name.
    assert len(aws.requests) == len(asked)


def test_a_listing_is_followed_over_its_pages(s3, aws):
    write(s3, dict.fromkeys(TREE, "text"))
    aws.page_size = 2
    assert sorted(storage.walk(s3)) == sorted(TREE)
    files, folders = storage.list_s3_folder(s3, storage.DEFAULT_LOGIN)
    assert sorted([*files, *folders]) == sorted({name.partition("/")[0] for name in TREE})
    assert len(aws.listings()) >= 10


def test_a_name_with_a_wildcard_is_read_without_the_right_to_list(s3, aws):
    write(s3, {"x[1].txt": "text"})
    aws.choose = lambda request: "403" if "list-type" in request.path else None
    assert found(f"{s3}/x[1].txt") == [("x[1].txt", None)]


DELTA = {
    "t/part-0.parquet": "old",
    "t/part-1.parquet": "new",
    f"t/_delta_log/{0:020}.json": json.dumps({"add": {"path": "part-1.parquet"}}),
}
ICEBERG = {"data/0.parquet": "a", "metadata/1.metadata.json": "a"}
SAVED = {
    "dataset_dict.json": json.dumps({"splits": ["test"]}),
    "test/state.json": json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}),
    "test/dataset_info.json": "{}",
    "test/data-0.arrow": "rows",
    "test/data-9.arrow": "stale",
}


@pytest.mark.parametrize(
    ("files", "glob", "expected"),
    [
        (DELTA, "t/*.parquet", [("part-1.parquet", None)]),
        (DELTA, "t/part-*", [("part-1.parquet", None)]),
        (DELTA, "*/part-*", [("t/part-1.parquet", None)]),
        (SAVED, "te*/data-*", [("test/data-0.arrow", "test")]),
        (SAVED, "*/*.arrow", [("test/data-0.arrow", "test")]),
        ({"p0.parquet": "a", ".hoodie/hoodie.properties": "a"}, "p*", "a Hudi table"),
        (ICEBERG, "d*/*", "an Iceberg table"),
        (ICEBERG, "*/0*", "an Iceberg table"),
        ({f"c/blobs/{'a' * 40}": "a", "c/snapshots/1/a": "a"}, "*/blobs/*", "a cache of the Hug"),
    ],
)
def test_a_narrow_listing_still_sees_the_files_that_manage_a_folder(s3, files, glob, expected):
    result = found(f"{write(f'{s3}/in', files)}/{glob}")
    assert expected in result if isinstance(expected, str) else result == expected
