"""WikiExtractor's articles are read without their tags."""

import pytest

from support.building import build
from support.corpora import write
from tokenmill import InputError

DUMP = (
    '<doc id="12" url="https://example.org/?curid=12" title="A "big" pond &amp; more">\n'
    "A pond\n\nIt is wet.\n\n</doc>\n"
    '<doc id="13" url="u" title="Empty">\n</doc>\n'
    '<doc id="14" url="u" title="Frog">\nA <doc> frog\n</doc>\n'
)
ARTICLES = ["A pond\n\nIt is wet.", "A <doc> frog"]


@pytest.mark.parametrize(
    "saved", [DUMP, DUMP.replace("\n", "\r\n"), f"\ufeff{DUMP}", DUMP.rstrip()]
)
def test_articles_are_found_by_content_and_numbered_by_line(store, data, saved):
    built = build(store, write(data, {"AA/wiki_00": saved}))
    assert (built.texts(), built.source["dropped"]) == (ARTICLES, {"empty": 1})
    assert built.open()["train"].origin(1).record == 9


def test_the_tags_attributes_are_fields(read):
    where = [
        {"field": "title", "value": 'A "big" pond & more'},
        {"field": "id", "op": "<", "value": 13},
    ]
    assert read("wiki_00", DUMP, where=where) == ARTICLES[:1]


@pytest.mark.parametrize("content", [DUMP[:-4], DUMP[:100], DUMP.replace("</doc>\n", "", 1)])
def test_an_article_that_is_not_closed_is_an_error(read, content):
    with pytest.raises(InputError, match="<doc>"):
        read("wiki_00", content, max_bad_records=9)


def test_only_format_has_it_read_as_plain_text(read):
    assert read("wiki_00", DUMP, documents={"separator": "</doc>"}) == ARTICLES
    assert read("wiki_00", DUMP, format="text", documents="file") == [DUMP]


def test_unusual_line_ends_never_turn_the_tags_into_text(read):
    assert read("wiki_00", DUMP.replace(">\n", "> \n")) == ARTICLES
    with pytest.raises(InputError, match="its lines end in a lone CR"):
        read("wiki_01", DUMP.replace("\n", "\r"))
