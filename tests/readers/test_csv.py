"""A CSV file's rows are read as they were written, or its fault is named."""

import pytest

from support.building import build
from support.corpora import write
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
