"""WARC, WET and HTML."""

import gzip
import io
import sys
import zlib

import brotli
import pytest

from support.building import build
from support.cleaning import article, page, response, warc_record, wet
from support.corpora import write
from tokenmill import InputError, UsageError

TEXT = "Grüße from the garden. " + article(0, 6)
HTML = page(TEXT).encode()


def lines(documents):
    return [list(filter(None, text.splitlines())) for text in documents]


def test_wet_is_found_by_content_and_its_urls_are_the_origins(store, data):
    source = {"path": write(data, {"crawl": wet(["one", "", "three"])}), "id_field": "url"}
    built = build(store, source)
    assert (built.texts(), built.source["dropped"]) == (
        ["one", "three"],
        {"empty": 1, "not_a_page": 1},
    )
    origin = built.open()["train"].origin(1)
    assert (origin.member, origin.id, origin.record) == ("https://a.test/2", "https://a.test/2", 4)


@pytest.mark.parametrize("extractor", [None, "trafilatura"])
def test_pages_become_text_and_other_records_are_counted(store, data, extractor):
    records = [
        warc_record("request", b"GET / HTTP/1.1\r\n\r\n"),
        response(HTML),
        response(HTML, status=404),
        response(b"%PDF-1.4", headers="Content-Type: application/pdf\r\n"),
        response(gzip.compress(HTML)[:-20]),
        warc_record("metadata", b"a: b"),
    ]
    built = build(store, {"path": write(data, {"a.warc": b"".join(records)}), "html": extractor})
    assert lines(built.texts()) == lines([TEXT])
    assert built.source["dropped"] == {"not_a_page": 4, "unreadable_page": 1}


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (
            "Transfer-Encoding: chunked",
            b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (HTML[:5], len(HTML) - 5, HTML[5:]),
        ),
        ("Transfer-Encoding: chunked\r\nContent-Encoding: gzip", HTML),
        ("Content-Encoding: gzip", gzip.compress(HTML, mtime=0)),
        ("Content-Encoding: deflate", zlib.compress(HTML)),
        ("Content-Encoding: br", brotli.compress(HTML)),
        ("Content-Type: TEXT/HTML; charset=ISO-8859-1", page(TEXT).encode("cp1252")),
        ("Content-Type: text/html; charset=ISO-8859-1", HTML),
        ("Content-Type: text/html", page(TEXT, '<meta charset="latin1">').encode("cp1252")),
        ("Content-Type: text/html", page(TEXT).encode("utf-16")),
    ],
    ids=range(9),
)
def test_a_page_gives_the_same_text_however_it_was_sent(store, data, headers, body):
    built = build(store, write(data, {"a.warc": response(body, headers=f"{headers}\r\n")}))
    assert (lines(built.texts()), built.source["counted"]) == (lines([TEXT]), {})


def test_a_guessed_encoding_is_a_warning(store, data):
    built = build(store, write(data, {"a.warc": response(page(TEXT).encode("cp1252"))}))
    assert "1 page in an encoding that was not declared" in " ".join(built.result.warnings)


def test_what_another_writer_wrote_is_read(read):
    from fastwarc.warc import ArchiveIterator

    sink = io.BytesIO()
    for record in ArchiveIterator(io.BytesIO(response(HTML) * 2), parse_http=False):
        record.write(sink, checksum_data=True)
    assert lines(read("a.warc", sink.getvalue())) == lines([TEXT] * 2)


def test_a_file_that_is_cut_anywhere_inside_a_record_is_an_error(read):
    first, second = (warc_record("conversion", text) for text in (b"one", b"two\r\n\r\nmore"))
    for size in range(1, len(second), 3):
        with pytest.raises(InputError, match="this WARC file is cut off or damaged"):
            read("a.wet", first + second[:size], max_bad_records=9)
    with pytest.raises(InputError, match="this gzip file is cut off"):
        read("a.wet.gz", wet([article(n, 400) for n in range(9)])[:-9])
    with pytest.raises(InputError, match="this is not WARC"):
        read("a.warc", b"<html>Please slow down</html>")


def test_html_files_keep_their_markup_with_a_warning_until_html_is_set(warned):
    documents, warnings = warned({"a.html": HTML})
    assert (documents, "Set `html`" in warnings) == ([HTML.decode()], True)
    documents, warnings = warned({"a.html": HTML, "b.txt": "<b>"}, html="resiliparse")
    assert (lines(documents), warnings) == (lines([TEXT, "<b>"]), "")


def test_a_missing_extra_gives_the_line_that_installs_it(read, monkeypatch):
    monkeypatch.delitem(sys.modules, "fastwarc", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install '\.\[web\]'"):
        read("a.wet.gz", wet(["one"]))


def test_a_compressed_list_of_paths_with_a_base_url(store, data, site):
    site.files = {f"/crawl-data/{n}.warc.wet.gz": wet([f"page {n}"]) for n in range(2)}
    write(data, {"wet.paths.gz": gzip.compress("\n".join(p[1:] for p in site.files).encode())})
    source = {"url_list": f"{data}/wet.paths.gz", "base_url": f"{site.url}/"}
    assert build(store, source).texts() == ["page 0", "page 1"]
