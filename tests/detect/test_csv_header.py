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
