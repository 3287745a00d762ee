"""Sources on disk, on S3 and on the web."""

import gzip
import hashlib
import os

import fsspec
import pytest

from support.building import build, contents, extracted
from support.corpora import jsonl, parquet, texts, write, zipped
from tokenmill import InputError, StorageError


def names(built):
    return [file["path"] for file in built.source["files"]]


def test_system_files_are_passed_over(any_store):
    litter = [
        ".DS_Store",
        "._a.jsonl",
        "_SUCCESS",
        "a.jsonl.sha256",
        "MD5SUMS",
        ".cache/x.jsonl",
        "README.md",
        "a.jsonl~",
        "a.jsonl.bak",
        "a.jsonl.orig",
        "#a.jsonl#",
        "dataset_info.json",
        "state.json",
    ]
    clean = build(any_store, write(f"{any_store}-clean", {"a.jsonl": jsonl(["a"])}))
    littered = write(f"{any_store}-in", dict.fromkeys(litter, "litter") | {"a.jsonl": jsonl(["a"])})
    assert build(any_store, littered).version == clean.version


@pytest.mark.parametrize(
    "files",
    [
        {"county.json": jsonl(["a"]), "state.json": jsonl(["b"])},
        {"Notice.txt": "a", "Rules.txt": "b" * 99, "Zoo.txt.gz": gzip.compress(b"c")},
        {"README.md": "a", "a.py": "b" * 99, "b.csv": "text\nc"},
    ],
    ids=["state", "articles", "repository"],
)
def test_data_with_the_name_of_metadata_files_is_read(store, data, files):
    assert names(build(store, write(data, files))) == list(files)


@pytest.mark.parametrize("container", [jsonl, parquet])
def test_scripts_beside_records_are_passed_over_with_a_warning(store, data, container):
    write(data, {"train.pq": container(texts(9)), "get.sh": "curl", "prepare.py": "import json"})
    built = build(store, data)
    assert built.texts() == texts(9)
    assert 'code is passed over: "get.sh", "prepare.py"' in built.result.warnings[0]


def test_records_among_code_are_warned_of_unless_the_format_is_set(store, data):
    write(data, {"test.jsonl": jsonl(["a"]), "a.py": "a" * 50, "b.py": "b" * 50})
    assert 'no records are read out of "test.jsonl"' in build(store, data).result.warnings[0]
    assert "test.jsonl" not in str(build(store, {"path": str(data), "format": "code"}).result)


@pytest.mark.parametrize(
    "name",
    [
        "a b.txt",
        "[1].txt",
        "50%25.txt",
        "what?.txt",
        "#1 +{x}.txt",
        "naïve 東京.txt",
        "-rf",
        "a*.txt",
        "a::b.txt",
    ],
)
def test_any_file_name_works(any_store, name):
    folder = write(f"{any_store}-in [x]", {name: "it", "a1.txt": "other"})
    assert names(build(any_store, folder)) == sorted([name, "a1.txt"])
    assert extracted(any_store, f"{folder}/{name}") == ["it"]


def test_a_glob_below_a_folder_whose_name_looks_like_one(any_store):
    folder = write(f"{any_store}-in", {"v[1]/a.txt": "it", "v1/a.txt": "other", "v2/a.txt": "two"})
    assert extracted(any_store, f"{folder}/v[1]/*.txt") == ["it"]
    assert extracted(any_store, f"{folder}/v[12]/*.txt") == ["other", "two"]


def test_a_file_name_that_is_not_utf8(store, data):
    write(data, {os.fsdecode(b"caf\xe9\n.txt"): "it"})
    built = build(store, data)
    assert (built.texts(), built.open()["train"].origin(0).file) == (["it"], "caf\\xe9\n.txt")


@pytest.mark.parametrize(
    ("patterns", "found"),
    [
        (["*.txt"], ["a.txt"]),
        (["**/*.txt"], ["a.txt", "d/b.txt", "d/e/c.txt"]),
        (["d/*"], ["b.txt", "e/c.txt", "e/f.md"]),
        (["*/?/[cx].txt"], ["d/e/c.txt"]),
        (["d/e/f.md", "d/b.txt", "d/*.txt"], ["b.txt", "e/f.md"]),
    ],
)
def test_globs_and_lists(any_store, patterns, found):
    folder = write(
        f"{any_store}-in",
        {name: name for name in ["a.txt", "d/b.txt", "d/e/c.txt", "d/e/f.md", ".h/g.txt"]},
    )
    assert (
        names(build(any_store, {"path": [f"{folder}/{pattern}" for pattern in patterns]})) == found
    )


@pytest.mark.parametrize("path", ["*.none", "missing.txt", "."])
def test_a_path_that_matches_nothing_is_an_error(store, data, path):
    with pytest.raises(InputError, match=r'no file found. Check the path of source "source-1"'):
        build(store, data / path)


def test_a_corpus_with_no_documents_is_an_error(store, data):
    with pytest.raises(InputError, match="no documents: 2 records read, 2 empty"):
        build(store, write(data, {"a.jsonl": jsonl(["", None])}))


def test_a_store_inside_the_source_is_not_read(data):
    first = build(data / "out", write(data, {"a.txt": "a"}))
    assert build(data / "out", data).version == first.version


def test_any_fsspec_url(store, data):
    fsspec.filesystem("memory").pipe(
        {"/corpus/a.jsonl": jsonl(["a"]), "/corpus/d/b.jsonl": jsonl(["b"])}
    )
    assert extracted(store, "memory://corpus") == ["a", "b"]
    write(data, {"z.zip": zipped({"in/c.jsonl": jsonl(["c"]), "in/d.txt": b"d"})})
    assert extracted(store, f"zip://in/*.jsonl::file://{data}/z.zip") == ["c"]


def test_a_list_of_urls_with_hashes(store, data, site):
    site.files = {"/v1/a b.jsonl": jsonl(["a"]), "/v1/more/b.jsonl": jsonl(["b"])}
    digest = hashlib.sha256(jsonl(["b"])).hexdigest()
    write(
        data,
        {
            "urls": f"\ufeff# Our files\r\n{site.url}/v1/more/b.jsonl  {digest}\r\n"
            f"\r\n{site.url}/v1/a b.jsonl\r\n"
        },
    )
    built = build(store, {"url_list": str(data / "urls")})
    assert (names(built), built.texts()) == (["a b.jsonl", "more/b.jsonl"], ["a", "b"])
    site.files["/v1/more/b.jsonl"] = jsonl(["changed"])
    with pytest.raises(InputError, match=f"b.jsonl has the SHA-256 [0-9a-f]+, not {digest}"):
        build(store, {"url_list": str(data / "urls")})


def test_a_comment_in_a_list_of_urls_hides_no_hash(store, site, tmp_path):
    site.files["/a.txt"] = b"a"
    write(tmp_path, {"urls": f"{site.url}/a.txt?x=1 {'0' * 64}  # the first part"})
    with pytest.raises(InputError, match="has the SHA-256"):
        build(store, {"url_list": str(tmp_path / "urls")})


def test_a_signed_url_reaches_neither_the_store_nor_a_message(store, site):
    site.files["/a.jsonl"] = jsonl(["a"])
    url = site.url.replace("//", "//me:s3cret@") + "/a.jsonl?X-Amz-Signature=s3cret"
    assert names(build(store, url)) == ["a.jsonl"]
    assert not any(b"s3cret" in data for data in contents(store).values())
    site.script = [(403, {})]
    with pytest.raises(StorageError) as error:
        build(store, url, refresh=True)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("limit", [999, 1000, 3500, 12_000, 14_999])
def test_max_bytes_ends_at_a_document_and_fetches_no_more(store, site, limit):
    documents = [f"{n:03}" + "x" * 497 for n in range(60)]
    site.files = {f"/{n}.jsonl": jsonl(documents[10 * n : 10 * n + 10]) for n in range(6)}
    built = build(store, {"path": [site.url + path for path in site.files], "max_bytes": limit})
    assert built.texts() == documents[: limit // 500]
    assert (
        site.downloads()
        == [f"/{name}" for name in names(built)]
        == list(site.files)[: -(-limit // 5000)]
    )


def test_max_bytes_is_exact_when_one_wave_overruns(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.corpus.JOB_BYTES", 1)
    monkeypatch.setattr("tokenmill.sources.corpus._first_expansion_guess", lambda name: 0.001)
    write(
        data, {f"{n}.parquet": parquet([f"{n}{row}" * 5000 for row in range(3)]) for n in range(5)}
    )
    assert [text[:2] for text in extracted(store, {"path": str(data), "max_bytes": 75_000})] == [
        "00",
        "01",
        "02",
        "10",
        "11",
        "12",
        "20",
    ]


def test_a_source_can_have_its_own_endpoint_and_profile(
    store, s3, s3_server, tmp_path, monkeypatch
):
    write(s3, {"a.txt": "a"})
    write(
        tmp_path, {"keys": "[other]\naws_access_key_id=dummy\naws_secret_access_key=dummy-secret\n"}
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    built = build(store, {"path": s3, "endpoint": s3_server.url, "profile": "other"})
    assert built.texts() == ["a"]
    assert "other" not in str(built.manifest["recipe"])
