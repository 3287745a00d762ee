"""Each kind of web archive is read, or refused by its name."""

import gzip
import io
import json
import struct
from email.message import EmailMessage

import pytest
from warcio.archiveiterator import ArchiveIterator
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from support.building import build
from support.cleaning import article, page, response, warc_record
from support.corpora import jsonl, write, zipped
from tokenmill import InputError
from tokenmill.sources.formats.archives import zstd

TEXTS = [article(seed, 1) for seed in range(2)]
PAGES = [page(text).encode() for text in TEXTS]
CRAWL = b"".join(map(response, PAGES))


def arc(version=1):
    more = " 200 - - 0 a.arc" * (version == 2)
    about = f"{version} 0 Tests\nURL IP-address Archive-date Content-type Archive-length\n"
    contents = {"filedesc://a.arc": about.encode(), "dns:a.test": b"a.test. 60 IN A 192.0.2.1"}
    for number, content in enumerate(PAGES):
        contents[f"http://a.test/a {number}"] = b"HTTP/1.0 200 OK\r\n\r\n" + content
    return [
        f"{url} 192.0.2.1 20080430204825 text/html{more} {len(content)}\n".encode()
        + content
        + b"\n"
        for url, content in contents.items()
    ]


@pytest.mark.parametrize("version", [1, 2])
def test_an_arc_file_gives_its_pages(store, data, version):
    write(data, {"crawl": b"".join(map(gzip.compress, arc(version)))})
    built = build(store, {"path": str(data), "id_field": "date"})
    assert (built.texts(), built.source["dropped"]) == (TEXTS, {"not_a_page": 2})
    origin = built.open()["train"].origin(1)
    assert (origin.member, origin.id) == ("http://a.test/a 1", "2008-04-30T20:48:25Z")


def test_warcio_finds_the_same_pages_in_that_arc_file():
    records = ArchiveIterator(io.BytesIO(b"".join(arc())))
    assert [record.content_stream().read() for record in records][2:] == PAGES


def test_an_arc_file_that_is_cut_off_is_an_error(read):
    *first, last = arc()
    for size in range(1, len(last) - 1, 17):
        with pytest.raises(InputError, match="this ARC file is cut off or damaged"):
            read("a.arc", b"".join(first) + last[:size], max_bad_records=9)


def test_what_warcio_wrote_is_read(read):
    writer = WARCWriter(sink := io.BytesIO())
    for content in PAGES:
        headers = StatusAndHeaders("200", [("content-type", "text/html")], "HTTP/2")
        parts = {"payload": io.BytesIO(content), "length": len(content), "http_headers": headers}
        writer.write_record(writer.create_warc_record("https://a.test/", "response", **parts))
    assert read("a.warc.gz", sink.getvalue()) == TEXTS


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_a_wacz_file_gives_only_its_pages(store, data, is_unpacked):
    files = {
        "datapackage.json": b'{"profile": "data-package"}',
        "datapackage-digest.json": b'{"path": "datapackage.json"}',
        "archive/data.warc.gz": gzip.compress(CRAWL),
        "indexes/index.idx": b"test,a)/ 20240101000000 {}",
        "pages/pages.jsonl": jsonl([{"url": "https://a.test/", "text": "A second copy."}]),
    }
    write(data, files if is_unpacked else {"a.wacz": zipped(files)})
    assert build(store, data).texts() == TEXTS


def test_the_indexes_beside_a_crawl_are_skipped(store, data):
    write(data, {"a.warc": CRAWL, "a.cdx": " CDX N b a\n", "a.os.cdx.gz": gzip.compress(b"x")})
    assert build(store, data).texts() == TEXTS


@pytest.mark.parametrize("packed", [bytes, zstd.compress])
def test_a_zstd_file_is_read_with_the_dictionary_that_it_carries(read, packed):
    samples = [response(page(article(seed, 3)).encode()) for seed in range(150)]
    dictionary = zstd.train_dict(samples, 2048)
    frames = b"".join(zstd.compress(response(content), zstd_dict=dictionary) for content in PAGES)
    carried = packed(dictionary.dict_content)
    first = struct.pack("<II", 0x184D2A5D, len(carried)) + carried
    assert read("a.warc.zst", first + frames) == TEXTS
    with pytest.raises(InputError, match="needs a dictionary that it does not carry"):
        read("a.warc.zst", frames)
    with pytest.raises(InputError, match="cut off or damaged"):
        read("a.warc.zst", first[:-9])


def mhtml():
    message = EmailMessage()
    message["Subject"] = "A page"
    message.set_content(page("a"), subtype="html")
    message.make_related()
    return message.as_bytes()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (warc_record("metadata", b'{"Container":{}}', content_type="application/json"), "a WAT"),
        (mhtml(), "an MHTML"),
        (json.dumps({"log": {"version": "1.2", "creator": {}, "entries": []}}, indent=2), "a HAR"),
        (b"ZIM\x04\x06\0\x01\0" + bytes(99), "a ZIM"),
        (b"bplist00\xd1\x01\x02_\x10\x0fWebMainResource\xd5", "a Safari"),
        (" CDX N b a m s k\n", "a CDX"),
        ('test,a)/ 20240101000000 {"url": "https://a.test/"}\n', "a CDX"),
        ('<mediawiki xmlns="a">\n<page></page>', "a MediaWiki"),
        ('<?xml version="1.0"?>\n<feed></feed>', "XML"),
        (r"{\rtf1\ansi Words}", "an RTF"),
        (zipped({"mimetype": b"a", "META-INF/container.xml": b"a"}), "an EPUB"),
        (zipped({"mimetype": b"a", "content.xml": b"a"}), "an Office"),
    ],
    ids=range(12),
)
def test_a_format_that_is_not_read_is_named(read, content, name):
    with pytest.raises(InputError, match=f"this is {name}"):
        read("saved", content, max_bad_records=9)


def test_markup_is_kept_if_the_format_says_so(read):
    assert read("a.xml", "<?xml ?><a/>", format="text") == ["<?xml ?><a/>"]


@pytest.mark.parametrize("kind", ["response", "conversion", "request"])
@pytest.mark.parametrize("length", [10**4, 10**11])
def test_a_false_length_hides_no_records(read, kind, length):
    false = warc_record(kind, b"abc").replace(b"Length: 3", b"Length: %d" % length)
    with pytest.raises(InputError, match=r"cut off or damaged \(it ends inside record 3"):
        read("a.warc", CRAWL + false + CRAWL, max_bad_records=9)


@pytest.mark.parametrize("more", [f"X-Note: {'a' * 10**6}\r\n", "X-Note: a\r\n" * 5000], ids=len)
def test_an_oversized_header_is_one_bad_record(read, more):
    content = response(PAGES[0]) + warc_record("resource", b"a", more=more) + response(PAGES[1])
    with pytest.raises(InputError, match=r"record 2: its header is larger.*max_bad_records"):
        read("a.warc", content)
    assert read("a.warc", content, max_bad_records=1) == TEXTS


def test_a_response_past_the_limit_is_counted_as_what_it_is(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.formats.warc.MAX_PAGE_BYTES", 1000)
    monkeypatch.setattr("tokenmill.sources.formats.html.MAX_PAGE_BYTES", 1000)
    film = response(bytes(9000), headers="Content-Type: video/mp4\r\n")
    built = build(store, write(data, {"a.warc": film + response(b"a" * 9000) + CRAWL}))
    assert built.texts() == TEXTS
    assert built.source["dropped"] == {"not_a_page": 1, "page_too_large": 1}
