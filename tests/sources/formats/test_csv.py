"""A CSV file's rows are read as they were written, or its fault is named."""

import pytest

from support.building import build
from support.corpora import delimited, write
from tokenmill import InputError


def test_a_single_column_keeps_its_commas_and_counts_its_empty_cells(store, data):
    built = build(store, write(data, {"a.csv": 'text\na\npoem,story,song\n""\n\nb\nc\n'}))
    assert built.texts() == ["a", "poem,story,song", "b", "c"]
    assert built.source["dropped"] == {"empty": 1}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"], ids=repr)
@pytest.mark.parametrize("inner", ["\n", "\r\n"], ids=repr)
def test_a_cells_line_breaks_may_differ_from_the_rows(read, end, inner):
    rows = ["A title", f'"row{inner}number",text', f'1,"a{inner}b"', "2,c", ""]
    assert read("a.csv", end.join(rows)) == ["a\nb", "c"]
    assert read("a.csv", end.join(rows), keep_crlf=True) == [f"a{inner}b", "c"]


def test_csv_faults_name_their_line(read):
    with pytest.raises(InputError, match="line 4: the row has 3 columns, but the header has 2"):
        read("a.csv", 'id,text\n1,"a\nb"\n2,c,d\n')
    with pytest.raises(InputError, match=r"line 3: .*a quote is never closed"):
        read("a.csv", 'id,text\n1,a\n2,"cut', max_bad_records=9)
    with pytest.raises(InputError, match=r"line 2: .*`quoting: false`"):
        read("a.tsv", 'id\ttext\n1\t"Hi," he said\n')
    assert read("a.tsv", 'id\ttext\n1\t"Hi," he said\n', quoting=False) == ['"Hi," he said']


STRAY = ['"Stop, he said.', "Nobody did.", 'It was over."', "The end."]


@pytest.mark.parametrize("row", ["{n}\t{text}", "{text}\t{n}", "pos\t{text}\t{n}"])
def test_rows_that_stray_quotes_would_join_are_refused(read, row):
    header = row.format(n="id", text="text").replace("pos", "label")
    content = "\n".join([header, *(row.format(n=n, text=t) for n, t in enumerate(STRAY))])
    with pytest.raises(InputError, match=r"line 2: a quote joins 3 lines.*`quoting: false`"):
        read("a.tsv", content, max_bad_records=9)
    assert read("a.tsv", content, quoting=False) == STRAY
    assert len(read("a.tsv", content, quoting=True)) == 2


@pytest.mark.parametrize("text", ["Hello\nworld, again", "def f():\n\treturn 1", "a\n\nb", 'a "b"'])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_quoted_text_of_several_lines_raises_no_doubt(warned, text, delimiter):
    assert warned({"a.csv": delimited([text, "z"], delimiter)}) == ([text, "z"], "")


def test_quotes_that_are_used_in_two_ways_are_refused(read):
    content = 'text\nShe said "no" twice\n"Yes\nor no."\n'
    with pytest.raises(InputError, match=r"line 3: .*quotes may be lost and rows joined"):
        read("a.tsv", content)
    assert read("a.tsv", content, quoting=True) == ['She said "no" twice', "Yes\nor no."]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r'"a \"b\" c"', 'a "b" c'),
        (r'"a \"b\""', 'a "b"'),
        (r'"a \", b"', 'a ", b'),
        (r'"C:\\new \"x\" \d"', r'C:\new "x" \d'),
    ],
)
def test_backslash_escapes_are_named_and_then_read(read, written, text):
    content = f"id,text\n1,{written}\n2,z\n"
    with pytest.raises(InputError, match=r"line 2: .*`escape: backslash`"):
        read("a.csv", content, max_bad_records=9)
    assert read("a.csv", content, escape="backslash") == [text, "z"]


def test_backslashes_outside_quotes(warned):
    files = {"a.csv": 'id,text\n1,G\\"odel\n'}
    with pytest.raises(InputError, match=r"`escape: backslash`.*set `quoting`"):
        warned(files)
    assert warned(files, quoting=True) == (['G\\"odel'], "")
    assert warned({"a.csv": 'id,text\n1,"C:\\"\n2,"a\\""b"\n'}) == (["C:\\", 'a\\"b'], "")
    dump = {"a.tsv": 'id\ttext\n1\ta\\nb\\t"c"\\\\\n2\td\\\ne\n'}
    assert warned(dump, escape="backslash", quoting=False)[0] == ['a\nb\t"c"\\', "d\ne"]
