"""A dataset's folder holds nothing that the build dropped or replaced. The operator sees more."""

import html
import json
import shutil

import pytest

from support.building import build, contents
from support.cleaning import article, page, response
from support.corpora import jsonl, write
from tokenmill import storage

REDACT = {"redact": ["email", "ip"]}


def held_by(folder, *needles):
    return {
        (name, needle)
        for name, content in contents(folder).items()
        for needle in needles
        if needle.encode() in content or needle in name
    }


def text_of(url):
    return html.unescape(storage.read(str(url)).decode()).replace("<wbr>", "")


@pytest.fixture
def records(any_store, data, small_tokenizer):
    rows = [
        {"id": "from ida@kept.example", "owner": "all", "text": article(0)},
        {"id": "2", "owner": "all", "text": "DIAGNOSIS of ole@patient.example, called Ole Brandt"},
        {"id": "3", "owner": "OWNER una@owner.example", "text": article(1)},
        {"id": "4", "owner": ["TYPED"], "text": article(2)},
        {"id": "5", "owner": "all", "text": "TINY"},
        {"id": "6", "owner": "all", "text": "DIAGNOSIS " + "x " * 108 + "cutoff@patient.example"},
    ]
    write(data, {"eve@sender.example/a.jsonl": jsonl(rows)})
    source = {
        "path": str(data),
        "id_field": "id",
        "where": [{"field": "owner", "value": "all"}],
        "min_length": 10,
        "steps": [
            {"drop_matching": {"pattern": "DIAGNOS[I]S"}},
            {"replace": {"pattern": "Ole B[a-z]+", "with": "NAME"}},
            REDACT,
        ],
    }
    return build(any_store, source, tokenizer=small_tokenizer, max_bad_records=1)


PERSONAL = ("ida@", "ole@", "una@", "eve@", "cutoff@", "Brandt")
DROPPED = ("DIAGNOSIS", "OWNER", "TYPED", "TINY")


def test_neither_the_folder_nor_a_copy_holds_dropped_or_replaced_text(records, cli, tmp_path):
    cli("copy", records.folder, "copied")
    cli("report", "copied", "--output", "copied/drawn.html")
    assert records.texts() == [article(0)]
    for folder in (records.folder, tmp_path / "copied"):
        assert held_by(folder, *PERSONAL, *DROPPED) == set()
    assert records.open()["train"].origin(0).id == "from email@example.com"
    (reject,) = map(json.loads, records.read(records.manifest["rejects_path"]).splitlines())
    assert (reject["line"], reject["cause"]) == (4, "not_comparable")


def test_the_operator_gets_redacted_examples(records, cli, tmp_path):
    cli("report", records.folder, "--output", "report.html")
    report = text_of(records.result.report)
    assert text_of(tmp_path / "report.html") == report
    assert "DIAGNOSIS of email@example.com, called NAME" in report
    assert all(word in report for word in DROPPED)
    assert not any(word in report for word in PERSONAL)


def test_the_examples_last_as_long_as_their_version(records, any_store, cli):
    cli("gc", any_store, "--keep", 1, "--grace-days", 0, "--delete")
    assert "DIAGNOSIS" in text_of(records.result.report)


def test_urls_are_redacted_and_those_of_dropped_pages_are_left_out(store, data, small_tokenizer):
    pages = {
        "https://a.test/u?to=ida%40kept.example": article(0),
        "http://93.184.216.34/": article(1),
        "https://a.test/DROPPED-PAGE": "Too short to keep, in any case.",
    }
    write(
        data,
        {"a.warc": b"".join(response(page(text).encode(), url) for url, text in pages.items())},
    )
    source = {"path": str(data), "id_field": "url", "steps": ["gopher_quality", REDACT]}
    built = build(store, source, tokenizer=small_tokenizer)
    origins = [built.open()["train"].origin(n) for n in range(2)]
    urls = ["https://a.test/u?to=email@example.com", "http://192.0.2.1/"]
    assert [origin.member for origin in origins] == [origin.id for origin in origins] == urls
    assert held_by(built.folder, "kept.example", "93.184", "DROPPED", "Too short to") == set()
    assert "DROPPED-PAGE" in text_of(built.result.report)


def test_without_the_private_side_a_report_gives_positions_and_a_build_restores_it(
    store, data, cli, tmp_path
):
    source = {"path": write(data, {"a.jsonl": jsonl([article(0), "TINY"])}), "min_length": 10}
    built = build(store, source)
    shutil.rmtree(f"{store}/work/reports")
    cli("report", built.folder, "--output", "report.html")
    report = text_of(tmp_path / "report.html")
    assert report == text_of(f"{built.folder}/reports/{built.version}.html")
    assert "It has fewer bytes than min_length, which is 10." in report
    assert "TINY" in text_of(build(store, source).result.report)
