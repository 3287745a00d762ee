"""PDF files, and pages in a field."""

import gzip
import sys

import pyarrow as pa
import pytest

import tokenmill
from support.building import build, extracted
from support.cleaning import article, page, pdf, response
from support.corpora import delimited, jsonl, parquet, write, zipped
from support.scoring import column
from tokenmill.sources import reading
from tokenmill.sources.formats import pdf as reader

PAPER = pdf(["A first line.", "A second one."], [], ["The last page."])
TEXT = "A first line.\nA second one.\n\nThe last page."
AS_PDF = "Content-Type: application/pdf\r\n"


def test_a_file_is_a_document_and_one_without_text_is_counted(store, data):
    files = {"a.pdf": PAPER, "b.zip": zipped({"c": PAPER}), "scan.pdf": pdf([]), "z.txt": "plain"}
    built = build(store, write(data, files))
    assert built.texts() == [TEXT, TEXT, "plain"]
    assert built.source["dropped"] == {"no_text_layer": 1}
    assert any("need OCR" in warning for warning in built.result.warnings)


def test_a_crawl_gives_its_pdf_files_unless_they_are_turned_off(store, data):
    records = [
        response(page(article(0)).encode()),
        response(gzip.compress(PAPER), headers=AS_PDF + "Content-Encoding: gzip\r\n"),
        response(pdf([]), headers=AS_PDF),
        response(PAPER[:30], headers=AS_PDF),
    ]
    built = build(store, write(data, {"a.warc": b"".join(records)}))
    assert (built.texts()[1:], built.source["dropped"]) == (
        [TEXT],
        {"no_text_layer": 1, "unreadable_page": 1},
    )
    assert build(store, {"path": str(data), "pdf": False}).source["dropped"] == {"not_a_page": 3}


def test_a_damaged_file_is_a_bad_record(store, data):
    write(data, {"a.pdf": PAPER, "b.pdf": PAPER[:30]})
    with pytest.raises(tokenmill.InputError, match=r"b\.pdf.*damaged, or needs a password"):
        build(store, data)
    assert build(store, data, max_bad_records=1).texts() == [TEXT]


def test_a_file_past_a_limit_is_stopped_and_the_next_is_read(store, data, monkeypatch):
    monkeypatch.setattr(reader, "MAX_SECONDS", 0.2)
    monkeypatch.setattr(reader, "MAX_PDF_BYTES", 30 << 20)
    monkeypatch.setattr(reader._thread, "process", None, raising=False)
    slow, large = pdf(["Slow."], drawing=b"0 0 m 9 9 l S " * 2_000_000), PAPER + b" " * (30 << 20)
    write(data, {"a.pdf": slow, "b.pdf": large, "c.pdf": PAPER})
    with pytest.raises(tokenmill.InputError, match=r"a\.pdf.*takes over 0\.2 s"):
        build(store, data)
    built = build(store, data, max_bad_records=2)
    assert built.texts() == [TEXT]
    assert built.read(built.manifest["rejects_path"]).count(b"too_large") == 2


def test_without_the_extra_it_names_both_remedies(store, data, monkeypatch):
    monkeypatch.delitem(sys.modules, "pypdfium2", raising=False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(tokenmill.UsageError, match=r"\[pdf\].*`pdf: false`"):
        extracted(store, write(data, {"a.pdf": PAPER}))


@pytest.mark.parametrize("html", ["article", "resiliparse", "trafilatura"])
@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", jsonl), ("a.parquet", parquet), ("a.csv", delimited)]
)
def test_a_field_gives_what_a_file_would(store, data, name, form, html):
    pages = [page(f"Café {article(n)}", '<meta charset="latin-1">' * n) for n in range(2)]
    write(data, {name: form([*pages, "<html></html>"]), "one.html": pages[0]})
    (wanted,) = extracted(store, {"path": str(data / "one.html"), "html": html})
    built = build(store, {"path": str(data / name), "html": html})
    assert built.texts()[0] == wanted and built.texts()[1].startswith("Café The")
    assert built.source["dropped"] == {"empty": 1}
    assert not [warning for warning in built.result.warnings if "no effect" in warning]


def test_a_binary_column_is_decoded_as_a_browser_would(store, data):
    content = page(f"Café {article(0)}", '<meta charset="latin-1">').encode("latin-1")
    write(data, {"a.parquet": parquet(pa.table({"page": [content, None]}))})
    source = {"path": str(data), "text_field": "page", "html": "resiliparse"}
    assert [text[:8] for text in extracted(store, source)] == ["Café The"]


def test_another_field_extracts_no_page_again(store, data, monkeypatch):
    rows = [{"text": page(article(n)), "n": n} for n in range(3)]
    source = {"path": write(data, {"a.parquet": parquet(rows)}), "html": "resiliparse"}
    first = build(store, source).texts()
    monkeypatch.setattr(reading, "page_record", None)
    built = build(store, source | {"attributes": ["n"]})
    assert (built.texts(), column(built.open()["train"], "n")) == (first, [0, 1, 2])
