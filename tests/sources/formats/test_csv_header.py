"""A CSV file's delimiter and header are found, or the doubt is named."""

import pytest

from tokenmill import InputError


@pytest.mark.parametrize(
    "content",
    [
        "id;text\n1;a, b\n2;c\n",
        "id|text|\n1|a, b|\n2|c\n",
        'Export of 2024, final\n\nid,text\n1,"a, b"\n,\n2,c\n',
        'Text\nid,text\n1,"a, b"\n2,c\n',
        "sep=;\nid;Text\n1;a, b\n2;c\n",
        'id, text\n1, "a, b"\n2, c\n',
        'id,text\n1,"a, b"\nid,text\n2,c\n',
        "text\na, b\nc\n",
        'id,text\n1,"a, b"\n  \n2,c\n',
        'Story,,\r\nid,author,text\r\n1,Ann,"a, b"\r\n2,Bob,c\r\n',
        'Text,,\nA second line,,\n,,\nid,author,text\n1,Ann,"a, b"\n2,Bob,c\n',
        'Type:,Story\nid,text\n1,"a, b"\n2,c\n',
        'Type:,Story,\nSaved,2024-01-01,\nid,author,text\n1,Ann,"a, b"\n2,Bob,c\n',
        'Meta,,Content,\nid,age,title,text\n1,20,x,"a, b"\n2,30,y,c\n',
        'Type,Story,\nid,label,text\n1,x,"a, b"\n2,y,c\n',
        'Survey export,,2024-01-01\nid,text,label\n1,"a, b",x\n2,c,y\n',
        'text,\n"a, b",good\nc,bad\n',
        'Note:,text\nx,"a, b"\ny,c\n',
        ',,text\n0,story,"a, b"\n1,body,c\n',
        '2020,text\nstory,"a, b"\nbody,c\n',
        ',text\nstory,"a, b"\nbody,c\n',
        'id,kind,text\n1,story,"a, b"\n2,text,c\n',
        "My notes\ntext\na, b\nc\n",
        '# columns: id,text,label\nid,text,label\n1,"a, b",x\n2,c,y\n',
        '# columns: id, text, label\n# saved in May\nid,text,label\n1,"a, b",x\n2,c,y\n',
        '# id,text,kind\n1,"a, b",text\n2,c,story\n',
        '#,kind,text\n1,story,"a, b"\n2,body,c\n',
        '\ufeff"id","text"\n1,"a, b"\n\ufeff"id","text"\n2,c\n',
        "\ufefftext\na, b\n\ufefftext\nc\n",
    ],
)
def test_the_delimiter_and_the_header_are_found(read, content):
    assert read("a.csv", content) == ["a, b", "c"]


@pytest.mark.parametrize(
    "content",
    [
        "id,type,title\n1,job,a\n2,story,b\n",
        "type,title\nstory,a\nbody,b\n",
        "2020,title\nstory,a\nbody,b\n",
        "Story,,\nid,type,title\n1,job,a\n2,job,b\n",
        "Text\nid,type,title\n1,job,a\n2,job,b\n",
        "title\na\nstory\nb\n",
    ],
)
def test_a_value_or_a_title_is_not_taken_for_the_header(read, content):
    with pytest.raises(InputError, match=r'no field "text" \(it has .*"title"\).*If line \d is'):
        read("a.csv", content)
    assert {"a", "b"} <= set(read("a.csv", content, text_field="title"))


def test_a_header_that_looks_like_a_title_can_be_named(read):
    assert read("a.csv", "Name:,Story\nAl,a\nBo,b\n", text_field="Story") == ["a", "b"]
    assert read("a.csv", "Story\na=1;b\nc;d\n", text_field="Story") == ["a=1;b", "c;d"]
    assert read("a.tsv", "text\n1,000\n2,000\n") == ["1,000", "2,000"]


def test_a_spreadsheet_saved_as_unicode_text(read):
    content = "Doc ID\tText\tScore\r\n1\té\t3\r\n2\tb\t4\r\n"
    assert read("a.txt", content.encode("utf-16")) == ["é", "b"]


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=repr)
def test_without_a_header_columns_have_numbers_and_no_row_is_lost(read, delimiter, end):
    rows = [(1, "story", '"One, two."'), (2, "job", "three"), (1, "story", '"One, two."')]
    content = "".join(delimiter.join(map(str, row)) + end for row in rows)
    with pytest.raises(InputError, match="`header: false`"):
        read("a.csv", content)
    assert read("a.csv", content, header=False, text_field=3) == ["One, two.", "three", "One, two."]
    where = [{"field": "1", "value": 2}]
    assert read("a.txt", content, header=False, text_field="3", where=where) == ["three"]


def test_a_doubtful_delimiter_or_column_is_named(read):
    with pytest.raises(InputError, match=r'any of ",", ";". Set `delimiter`'):
        read("a.csv", "1,a;b\n2,c;d\n", header=False, text_field=2)
    with pytest.raises(InputError, match="`documents: line`"):
        read("a.csv", "One, two\nthree\n", header=False)
    with pytest.raises(InputError, match=r'it has "1", "2"'):
        read("a.csv", "1,a\n2,b\n", header=False)


def test_a_title_that_is_passed_over_is_warned_of_until_the_header_is_confirmed(warned):
    files = {"a.csv": "Notes\nid,text\n1,a\n"}
    assert "passes over 1 row above it" in warned(files)[1]
    assert warned(files, header=True) == (["a"], "")


@pytest.mark.parametrize(
    ("content", "source"), [("7,text,x\n8,a,y\n", {}), ("7,b\n8,a\n", {"text_field": "b"})]
)
def test_a_header_that_looks_like_data_must_be_confirmed(read, content, source):
    with pytest.raises(InputError, match=r"looks like the rows below it.*`header: true`"):
        read("a.csv", content, **source)
    assert read("a.csv", content, header=True, **source) == ["a"]
