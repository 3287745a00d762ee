"""What the names of files suggest is warned of, and never acted on in silence."""

import gzip

import pytest

from support.corpora import jsonl, parquet, tar

ROW = jsonl(["a"])


@pytest.mark.parametrize(
    ("files", "path", "named"),
    [
        ({"train.jsonl": ROW, "test.jsonl": ROW}, "", "test.jsonl"),
        ({"a.txt": "a", "dev/b.txt": "b"}, "", "dev/b.txt"),
        (
            {"validation-00000-of-00001.parquet": parquet(["a"])},
            "",
            "validation-00000-of-00001.parquet",
        ),
        ({"test/0.jsonl": ROW}, "test", "0.jsonl"),
        ({"a.tar": tar({"wiki.train.raw": b"a", "wiki.test.raw": b"b"})}, "", "wiki.test.raw"),
    ],
)
def test_a_held_out_file_that_goes_into_train_is_warned_of(warned, files, path, named):
    assert f'puts "{named}" into train' in warned(files, path)[1]
    assert warned(files, path, split="test")[1] == ""


@pytest.mark.parametrize(
    ("files", "path", "source"),
    [
        ({"test-cricket.txt": "a", "training-dogs.txt": "b", "contest.jsonl": ROW}, "", {}),
        ({"dev/a.jsonl": ROW}, "dev/a.jsonl", {}),
        ({"a.py": "a", "test/test_a.py": "b"}, "", {"format": "code"}),
    ],
)
def test_other_uses_of_those_words_are_not(warned, files, path, source):
    assert warned(files, path, **source)[1] == ""


def test_a_language_code_that_is_also_a_programming_language_is_warned_of(warned):
    files = {"europarl.pl": "a\nb", "europarl.cs": "c\nd"}
    assert (
        'is read as source code, one document for each file, because of names such as "euro'
        in warned(files)[1]
    )
    assert warned(files, documents="line") == (["c", "d", "a", "b"], "")


@pytest.mark.parametrize(
    ("twin", "content"),
    [("a.jsonl.gz", gzip.compress(ROW, mtime=0)), ("a.parquet", parquet(["a"]))],
)
def test_data_that_is_stored_twice_is_warned_of(warned, twin, content):
    assert f'reads both "a.jsonl", "{twin}"' in warned({"a.jsonl": ROW, twin: content})[1]


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({"a": ROW}, {"delimiter": ";"}, 'holds json, on which "delimiter" has no effect'),
        ({"a": parquet(["a"])}, {"documents": "line"}, 'on which "documents" has no effect'),
        ({"a": parquet(["a"])}, {"format": "json"}, 'has the format json, but holds "parquet"'),
        ({"a": ROW}, {"profile": "mine"}, "`profile` and `endpoint` have no effect"),
    ],
)
def test_a_key_that_acts_on_no_file_is_warned_of(warned, files, source, message):
    assert message in warned(files, **source)[1]
