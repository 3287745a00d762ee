"""What the names of files suggest where no data is at stake is warned of."""

import pytest

from support.corpora import jsonl, parquet

ROW = jsonl(["a"])


@pytest.mark.parametrize(
    ("files", "path", "named"),
    [
        (
            {"validation-00000-of-00001.parquet": parquet(["a"])},
            "",
            "validation-00000-of-00001.parquet",
        ),
        ({"test/0.jsonl": ROW}, "test", "0.jsonl"),
    ],
)
def test_held_out_files_that_are_all_of_train_are_warned_of(warned, files, path, named):
    assert f'puts "{named}" into train' in warned(files, path)[1]
    assert warned(files, path, split="test")[1] == ""


@pytest.mark.parametrize(
    ("files", "path", "source"),
    [
        ({"test-cricket.txt": "a", "training-dogs.txt": "b", "contest.jsonl": ROW}, "", {}),
        ({"testing.md": "a", "dev/setup.md": "b", "training.md": "c"}, "", {}),
        ({"a.cs": "a", "b.cs": "b", "c.ts": "c"}, "", {}),
        ({"dev/a.jsonl": ROW}, "dev/a.jsonl", {}),
        ({"a.py": "a", "test/test_a.py": "b"}, "", {"format": "code"}),
    ],
)
def test_other_uses_of_those_words_are_not(warned, files, path, source):
    assert warned(files, path, **source)[1] == ""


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
