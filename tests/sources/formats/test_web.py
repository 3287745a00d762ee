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


@pytest.mark.parametrize("extractor", [None, "article", "trafilatura"])
def test_pages_become_text_and_other_records_are_counted(store, data, extractor):
    records = [
        warc_record("request", b"GET / HTTP/1.1\r\n\r\n"),
        response(HTML),
        response(HTML, status=404),
        response(b"GIF89a", headers="Content-Type: image/gif\r\n"),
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
        ("Content-Type: text/html; charset=ISO-8859-1", b"\xef\xbb\xbf" + HTML),
        ("Content-Type: text/html; charset=no-such", HTML),
        ("Content-Type: text/html", page(TEXT).encode("cp1252")),
        ("Content-Type: text/html; charset=utf-8", b"<!-- \xa9 -->" + HTML),
        ("Content-Type: text/html;charset=utf-8", page(TEXT, "<meta charset=gbk>").encode()),
        ("Content-Encoding: x-gzip", gzip.compress(HTML, mtime=0) + b"\r\n"),
        ("Transfer-Encoding: Chunked", b"%x;a=b\r\n%s\r\n0\r\nEtag: 1\r\n\r\n" % (len(HTML), HTML)),
        ("Content-Type: text/html", page(TEXT, '<meta charset="latin1">').encode("cp1252")),
        ("Content-Type: text/html", page(TEXT).encode("utf-16")),
    ],
    ids=range(15),
)
def test_a_page_gives_the_same_text_however_it_was_sent(store, data, headers, body):
    built = build(store, write(data, {"a.warc": response(body, headers=f"{headers}\r\n")}))
    assert (lines(built.texts()), built.source["counted"]) == (lines([TEXT]), {})


@pytest.mark.parametrize(
    ("label", "codec", "text"),
    [
        ("iso-8859-1", "cp1252", "It costs 5 € – “a lot”."),
        ("gb2312", "gbk", "朱镕基在北京讲话。"),
        ("shift_jis", "cp932", "①東京の髙い空。"),
        ("ks_c_5601-1987", "cp949", "똠방각하의 하루."),
    ],
)
def test_a_label_means_what_it_does_to_a_browser(read, label, codec, text):
    assert read("a.html", page(text, f"<meta charset={label}>").encode(codec)) == [text]


def test_a_bad_byte_is_replaced_and_spoils_nothing_else(read):
    content = page("Grüße # Köln", "<meta charset=utf-8>").encode().replace(b"#", b"\xe0")
    assert read("a.warc", response(content)) == ["Grüße \ufffd Köln"]


def test_the_sources_encoding_overrides_a_pages_own(read):
    content = page("Grüße", "<meta charset=utf-8>").encode("cp437")
    assert read("a.html", content, encoding="cp437") == ["Grüße"]


@pytest.mark.parametrize(
    "head",
    [
        "HTTP/2 200\r\n\r\n",
        "HTTP/3 200 \ncontent-type:text/html\n\n",
        "\r\nhttp/1.1  200 OK\r\n\r\n",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\nHTTP/1.1 200 OK\r\n\r\n",
        "HTTP/1.1 200 OK\r\n" + "Set-Cookie: a=1\r\n" * 500 + "\r\n",
        "HTTP/1.1 200 OK\r\nPolicy: " + "a" * 70_000 + "\r\n\r\n",
        "HTTP/1.1 200 OK\r\nbare\r\nX: é\r\nContent-Type : text/html;\r\n charset=utf-8\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n",
        "",
    ],
    ids=range(9),
)
def test_a_response_need_not_be_strict_http(read, head):
    assert lines(read("a.warc", warc_record("response", head.encode() + HTML))) == lines([TEXT])


def test_a_body_that_the_crawler_cut_off_gives_its_start(store, data):
    start = b"HTTP/1.1 200 OK\r\n"
    chunked = start + b"Transfer-Encoding: chunked\r\n\r\nffff\r\n" + HTML[:-9]
    packed = start + b"\r\n" + gzip.compress(HTML)[:-8]
    crawl = warc_record("response", chunked)
    crawl += warc_record("response", packed, more="WARC-Truncated: length\r\n")
    built = build(store, write(data, {"a.warc": crawl}))
    assert lines(built.texts()) == lines([TEXT, TEXT])
    assert built.source["counted"]["truncated_pages"] == 2


def test_the_sizes_of_damaged_chunks_never_become_text(store, data):
    body = b"5\r\n%s\r\n0\r\n\r\n" % HTML
    crawl = response(body, headers="Transfer-Encoding: chunked\r\n") + response(HTML)
    built = build(store, write(data, {"a.warc": crawl}))
    assert built.source["dropped"] == {"unreadable_page": 1}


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


@pytest.mark.parametrize("name", ["a.html", "a.HTM", "index.html?page=2", "about", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_page_in_a_file_gives_its_text_whatever_its_name(warned, name, encoding):
    files = {name: f"<!-- saved -->\n{page(TEXT)}".encode(encoding), "z.txt": "<b>"}
    documents, warnings = warned(files, documents="file")
    assert (lines(documents), warnings) == (lines([TEXT, "<b>"]), "")


@pytest.mark.parametrize("format", ["text", "code"])
def test_a_page_keeps_its_markup_if_the_format_says_so(warned, format):
    assert warned({"a.html": HTML}, format=format) == ([HTML.decode()], "")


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
