"""Where names or contents leave a doubt, the build stops, and the key that it names settles it."""

import gzip
import json

import pytest

from support.building import build
from support.cleaning import page, response, wet
from support.corpora import jsonl, parquet, tar, write
from tokenmill import InputError

ROW = jsonl(["a"])
LINES = ["The tide is out.", "A gull calls, twice.", "Nobody comes."]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"train.jsonl": ROW, "test.jsonl": ROW}, "test.jsonl"),
        ({"a.txt": "a", "valid/b.txt": "a"}, "valid/b.txt"),
        ({"train/a.md": "a", "test/b.md": "a"}, "test/b.md"),
        ({"val-00000-of-00001.parquet": parquet(["a"]), "x_test.jsonl": ROW}, "val-0"),
    ],
)
def test_a_held_out_file_goes_into_train_only_if_the_recipe_says_so(store, data, files, named):
    write(data, files)
    for sources in (data, [data / name for name in files]):
        with pytest.raises(InputError, match=f'puts "({named}|b.).* into train.*`split: train`'):
            build(store, sources)
    built = build(store, {"path": str(data), "split": "train"})
    assert (built.texts(), "held out" in str(built.result.warnings)) == (["a", "a"], False)


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": ROW, "a.jsonl.gz": gzip.compress(ROW)},
        {"a.csv": "text\na", "a.snappy.parquet": parquet(["a"])},
        {"a.txt": "a", "a.txt.gz": gzip.compress(b"a")},
        {"a/b.txt": "a", "a.tar.gz": gzip.compress(tar({"b.txt": b"a"}))},
        {"a.warc": response(page("a").encode()), "a.warc.wet.gz": wet(["a"])},
    ],
    ids=lambda files: " ".join(files),
)
def test_data_that_is_stored_twice_stops_the_build(store, data, files):
    with pytest.raises(InputError, match=f'would read both "{next(iter(files))}".*Narrow its path'):
        build(store, write(data, files))
    assert build(store, [data / name for name in files]).texts() == ["a", "a"]


@pytest.mark.parametrize("mark", ["<|endoftext|>", "</s>", "<eos>"])
def test_a_separator_in_one_document_stops_the_build(read, mark):
    content = f"\n{mark}\n".join(LINES)
    with pytest.raises(InputError, match=r"may be many documents. Set `documents: \{separator"):
        read("a.txt", content, max_bad_records=9)
    assert read("a.txt", content, documents={"separator": mark}, strip=True) == LINES
    assert read("a.txt", content, documents="file") == [content]


@pytest.mark.parametrize("name", ["a.txt", "a.pl"])
def test_a_file_longer_than_a_book_stops_the_build(store, data, name):
    write(data, {name: f"{LINES[0]}\n" * 130_000, "b.txt": "b"})
    with pytest.raises(InputError, match=r"2\.21 MB of text.*Set `documents`"):
        build(store, data)


@pytest.mark.parametrize(
    ("header", "row", "source"),
    [
        ("label\tsentence\n", "pos\t{text}", {"text_field": "sentence"}),
        ("", "{n}\t{text}", {"header": False, "text_field": 2}),
        ("id,review\n", '{n},"{text}"', {"text_field": "review"}),
        ("", "{n}|{text}", {"header": False, "text_field": 2}),
    ],
)
def test_a_table_in_a_text_file_is_not_one_document(read, header, row, source):
    content = header + "".join(row.format(n=n, text=t) + "\n" for n, t in enumerate(LINES))
    with pytest.raises(InputError, match=r"rows of a table. Set `format: csv` and text_field"):
        read("a.txt", content)
    assert read("a.txt", content, format="csv", **source) == LINES
    assert read("a.txt", content, format="text") == [content]


def test_a_usual_name_makes_a_text_file_a_table_only_above_text(read):
    assert read("a.txt", "id\tcontent\n1\tA b.\n") == ["A b."]
    with pytest.raises(InputError, match="`format: text`"):
        read("a.txt", "mind,body,spirit\na,b,c\n")


@pytest.mark.parametrize(
    "text",
    [
        "\tOne.\n\tTwo.\n\tThree.",
        "Well, yes\nNo, never\nOh, why",
        "| a | b |\n|---|---|\n| 1 | 2 |",
        "1,000 men came.\nThey left.\nNone stayed.",
        "It costs <s>5</s> <s>4</s> 3.",
        "An <html> tag starts a page.",
    ],
)
def test_prose_raises_no_doubt(warned, text):
    assert warned({"a.txt": text}) == ([text], "")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"news.pl": "a\nb", "news.cs": "c\nd"}, "may mean code or a language"),
        ({"a.py": "a" * 9, "b.py": "b" * 9, "c.jsonl": ROW}, 'code, but also has "c.jsonl"'),
        ({"a.html": "<p>a", "a_files/b.js": "b", "a_files/c.css": "c"}, 'also has "a.html"'),
    ],
)
def test_a_folder_that_may_not_be_code_stops_the_build(warned, files, message):
    with pytest.raises(InputError, match=f"{message}.*`format: code`"):
        warned(files)
    documents, warnings = warned(files, format="code")
    assert (len(documents), warnings) == (len(files), "")


def test_documents_does_not_make_plain_text_of_the_records_beside_it(warned):
    with pytest.raises(InputError, match=r'would read "b\.jsonl" as plain text too'):
        warned({"a.txt": "a", "b.jsonl": ROW}, documents="file")


@pytest.mark.parametrize("container", [jsonl, parquet])
def test_a_list_of_words_needs_its_separator(read, container):
    content = container([{"text": ["The", "tide", "is", "out", "."]}])
    with pytest.raises(InputError, match=r"lists of words or tokens.*Set `list_separator`"):
        read("a", content)
    assert read("a", content, list_separator=" ") == ["The tide is out ."]
    verses = ["床前明月光", "疑是地上霜", "举头望明月", "低头思故乡"]
    assert read("a", container([{"text": verses}])) == ["\n".join(verses)]


def test_text_beside_a_wrappers_list_is_not_passed_over(read):
    thread = json.dumps({"post": "A long post. " * 20, "replies": [{"body": "Yes, so. " * 50}]})
    with pytest.raises(InputError, match=r'"post" holds text too. Set `records: "replies"`'):
        read("a.json", thread)
    assert read("a.json", thread, records="replies") == ["Yes, so. " * 50]


def test_a_nested_usual_name_does_not_hide_the_text(read):
    with pytest.raises(InputError, match=r'"licence\.text" is named like the text, but "abstract"'):
        read("a.jsonl", jsonl([{"abstract": LINES[0], "licence": {"text": "CC-BY"}}]))
