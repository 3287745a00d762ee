"""The report and inspect show the data as it is, and show it only as text."""

import json
import re
from datetime import datetime
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.building import build, contents
from support.chats import build_chats, chat
from support.corpora import jsonl, texts, write
from support.crowded import ARABIC, build_crowded
from tokenmill import storage
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage.work_files import read_examples
from tokenmill.web import figures
from tokenmill.web.report import report_renderer

HOSTILE = "</pre><script>alert(1)</script> {{ 7*7 }} [bold]\x1b[2J\x9b\u202e\x07"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def hostile(store, data):
    write(data, {"<img src=x>\x1b.jsonl": jsonl([HOSTILE, HOSTILE]) + b"bad"})
    return build(store, data, dedup=True, max_bad_records=1)


def test_each_build_publishes_the_report_that_the_command_draws(cli, shared, tmp_path):
    cli("report", shared.folder, "--output", "report.html")
    assert (tmp_path / "report.html").read_bytes() == storage.read(shared.result.report)
    text = Page((tmp_path / "report.html").read_text()).text
    assert f"{shared.manifest['splits']['train']['token_count']:,}" in text
    assert all(
        words in text
        for words in ("books, validation", "web, held-out text", "Text 0-", "web.jsonl, record")
    )


def test_the_figures_are_those_of_the_tokens(shared):
    manifest, documents = read_manifest(shared.result.manifest), shared.documents()
    totals = figures.train_totals(shared.folder, manifest)
    assert (
        totals.token_counts.tolist()
        == np.bincount(np.concatenate(documents), minlength=400).tolist()
    )
    for context, share in figures.share_within_contexts(totals.length_counts).items():
        assert share == pytest.approx(np.mean([len(ids) <= context for ids in documents]))
    held = [text for text in shared.texts("validation") if text.startswith("Text 0-")]
    tokens = sum(map(len, shared.reference().encode_batch(held)))
    assert figures.compression(manifest)[0] == ("web", len("".join(held).encode()) / tokens, True)


def test_corpus_text_stays_text_in_the_report_and_warnings_come_first(hostile):
    page = Page(storage.read(hostile.result.report).decode())
    assert page.tags.isdisjoint({"script", "img", "link", "a", "iframe"})
    assert page.attributes.isdisjoint({"src", "href"})
    assert page.text.count(r"<script>alert(1)</script> {{ 7*7 }} [bold]\x1b[2J\x9b\u202e\x07") == 2
    assert page.text.index("1 bad record") < page.text.index("Tokens by source")


@pytest.mark.parametrize("terminal", [False, True])
def test_control_characters_do_not_reach_the_terminal(cli, hostile, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    shown = cli("inspect", hostile.folder, "--document", 0).out
    colours = set(re.findall(r"\x1b\[[0-9;]+m", shown))
    plain = re.sub(r"\x1b\[[0-9;]+m", "", shown)
    assert len(colours) == 4 * terminal  # two for tokens, one for special tokens, and the reset
    assert plain.replace("\n", "").isprintable()
    assert r"[bold]\x1b[2J\x9b\u202e\x07⟦<|tm7c41e9b05d:eos|>⟧" in plain
    assert json.loads(cli("inspect", hostile.folder, "--document", 0, "--json").out)["shown"][0][
        "text"
    ].startswith(HOSTILE)


def test_inspect_leads_from_a_token_or_a_step_to_the_records(cli, shared):
    train = shared.open()["train"]
    line = texts(900).index(shared.texts()[50]) + 1
    assert (
        f"from web: web.jsonl, record {line} (document 50)"
        in cli("inspect", shared.folder, "--token", train.document_span(50)[0] + 2).out
    )
    assert shared.texts()[50] in cli("inspect", shared.folder, "--document", 50).out

    batch = next(iter(train.loader(64, 4, seed=3, start=41_200 * 4)))
    shown = cli(
        "inspect",
        shared.folder,
        "--step",
        41_200,
        "--global-batch-size",
        4,
        "--seq-len",
        64,
        "--seed",
        3,
        "--json",
    ).json["shown"]
    assert [row["ids"] for row in shown] == batch.inputs.tolist()
    assert all(row["origins"] for row in shown)
    assert "--seq-len" in cli("inspect", shared.folder, "--sample", 1, code=2).err
    assert f"{train.token_count:,}" in cli("inspect", shared.folder).out


def report_text(built):
    return Page(storage.read(built.result.report).decode()).text


def token_count(built):
    return sum(map(len, built.documents()))


def test_the_first_sentences_give_the_size_and_the_change_and_stay_the_same(cli, store, data):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(30))}))
    assert f"has {token_count(first):,} tokens in 30 documents" in report_text(first)
    assert "No earlier version" in report_text(first)
    assert "It has no warnings. No record was lost." in report_text(first)

    second = build(store, write(data, {"b.jsonl": jsonl(texts(9, 1))}))
    gain = token_count(second) - token_count(first)
    assert (
        f"Compared with version {first.version[:12]}, it has {gain:,} tokens more "
        f"({gain / token_count(first):.1%}) and the same tokenizer."
    ) in report_text(second)

    published = storage.read(second.result.report)
    third = build(store, data, retrain=True)
    assert "another tokenizer" in report_text(third)
    cli("gc", store, "--keep", 2, "--grace-days", 0, "--delete")
    assert not storage.stat(first.result.report)
    cli("rollback", second.folder, second.version[:12])
    manifest = read_manifest(second.result.manifest)
    examples = read_examples(second.folder, manifest)
    assert report_renderer(second.folder, manifest)(examples).encode() == published


def test_a_report_is_drawn_from_a_web_server(cli, shared, site, tmp_path):
    site.files = {f"/d/{name}": data for name, data in contents(shared.folder).items()}
    cli("report", f"{site.url}/d", "--output", "report.html")
    assert (tmp_path / "report.html").read_bytes() == storage.read(shared.result.report)


def test_a_source_that_loses_most_of_its_records_is_pointed_out(store, data):
    write(data, {"a.jsonl": jsonl([*texts(2), "", "", ""])})
    text = report_text(build(store, {"name": "web", "path": str(data)}))
    assert 'dropped 3 of 5 records (60.0%), most often as "empty". Source "web" lost more' in text


def test_each_reason_has_its_key_and_each_example_says_why(store, data):
    built = build_crowded(store, data, 2)
    text = report_text(built)
    for key in ("max_bad_records", "dedup", "text_field", "where", "min_length", "max_length"):
        assert f"Controlled by {key}." in text
    assert "too short: 2 records" in text
    assert "It has 4 bytes, and min_length is 10." in text
    assert f"It has {200 * len(ARABIC.encode()):,} bytes, and max_length is 10,000." in text
    assert 'Its language is "de", which fails == "en".' in text
    assert f"{(ARABIC * 3).encode()[:240].decode(errors='ignore')} […]" in text
    assert "tiny […]" not in text
    shards = built.shards()
    own = sum(shard["token_count"] for shard in shards if shard["source"] == built.source["name"])
    assert f"{own:,} tokens, {own / token_count(built):.1%}" in text


def test_overlap_that_is_only_counted_is_not_called_a_drop(store, data, tmp_path):
    write(tmp_path / "evals", {"q.jsonl": jsonl(["which river turns the wheel"])})
    write(data, {"a.jsonl": jsonl([*texts(5), "So, which river turns the wheel?"])})
    evaluation = {"sources": [str(tmp_path / "evals")], "words": 5, "action": "count"}
    text = report_text(build(store, data, decontaminate=evaluation))
    assert "contaminated: 1 record, counted and kept" in text
    assert 'It shares 5 words in a row with "q.jsonl"' in text


def test_a_duplicate_names_the_copy_that_was_kept(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.corpus.selection.GROUP_DOCUMENTS", 4)
    some = texts(9)
    write(data, {"a/1.jsonl": jsonl(some[:4]), "a/2.jsonl": jsonl(some[4:8])})
    write(
        data, {"b.jsonl": jsonl([some[6], some[1], some[7], some[0]]), "c.jsonl": jsonl(some[3:4])}
    )
    sources = [
        {"name": "a", "path": str(data / "a")},
        {"name": "b", "path": str(data / "b.jsonl")},
        {"name": "c", "path": str(data / "c.jsonl"), "split": "test"},
    ]
    text = report_text(build(store, sources, dedup=True))
    assert re.findall(r"(.*)\nIt is a duplicate of (.*?, record \d+)", text) == [
        ("a, 1.jsonl, record 4", "c, c.jsonl, record 1"),
        ("b, b.jsonl, record 1", "a, 2.jsonl, record 3"),
        ("b, b.jsonl, record 2", "a, 1.jsonl, record 2"),
        ("b, b.jsonl, record 3", "a, 2.jsonl, record 4"),
    ]


def test_a_date_that_fails_a_test_is_shown_as_a_date(store, data):
    days = [datetime(2023, 5, 6, 7), None, datetime(2025, 1, 1)]
    data.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": texts(3), "day": days}), data / "a.parquet")
    where = [{"field": "day", "op": ">", "value": "2024-01-01"}]
    text = report_text(build(store, {"path": str(data), "where": where}))
    assert 'Its day is 2023-05-06T07:00:00Z, which fails > "2024-01-01".' in text
    assert "Its day is null, which fails" in text


def test_the_examples_are_not_needed_return_with_the_report_and_go_with_their_version(
    cli, store, data, tmp_path
):
    built = build_crowded(store, data, 2)
    before = contents(store, "/work/reports")
    storage.write(built.result.report.replace(".html", ".json"), b"[{")
    cli("report", built.folder, "--output", "report.html")
    text = Page((tmp_path / "report.html").read_text()).text
    assert "It has more bytes than max_length, which is 10,000." in text
    assert 'It fails the test language == "en".' in text

    storage.remove(built.result.report)
    assert build_crowded(store, data, 2).version == built.version
    assert contents(store, "/work/reports") == before

    write(data, {"new.jsonl": jsonl(texts(200, 5))})
    newer = build(store, data / "new.jsonl", allow_shrink=True, retrain=True)
    cli("gc", store, "--keep", 1, "--grace-days", 0, "--delete")
    assert list(contents(built.folder, "/reports")) == [f"{newer.version}.html"]
    assert all(newer.version in name for name in contents(store, "/work/reports"))


def test_steps_of_one_kind_stay_apart_and_a_warning_of_the_build_is_there(explored):
    text = report_text(explored.last)
    assert "drop_matching: 1 record" in text
    assert "drop_matching#2: 2 records" in text
    assert explored.last.result.warnings
    assert all(warning in text for warning in explored.last.result.warnings)
    published = explored.last.read(f"reports/{explored.last.version}.html").decode()
    assert "never" not in published.partition("<main>")[2].partition("Tokens by source")[0]


def test_trained_on_counts_only_train(mixed):
    chats = mixed.open()["train"].source("chats")
    trained = sum(int(chats.loss_mask(n).sum()) for n in range(chats.document_count))
    share = trained / chats.token_count
    assert (
        f"chats, train{trained:,} tokens, {share:.1%}"
        in report_text(mixed).partition("Trained on")[2]
    )


def test_the_largest_loss_is_a_step_with_all_its_rules_and_each_rule_has_its_sentence(store, data):
    lines = [f"line {n} of the page\n" * 9 for n in range(2)]
    pairs = [f"mill {n} " * 30 for n in range(2)]
    write(data, {"a.jsonl": jsonl([*texts(9, words=600)[:1], *lines, *pairs, "", "", ""])})
    text = report_text(build(store, {"path": str(data), "steps": ["gopher_repetition"]}))
    assert 'most often as "gopher_repetition"' in text
    assert "Its share of repeated lines is above the limit." in text
    assert "Its share of text in the commonest run of 2 words is above the limit." in text
    assert "Controlled by gopher_repetition.max_repeated_lines." in text
    assert "Its share of repeated lines is 0.8, and max_repeated_lines is 0.3." in text


def test_a_long_chats_sample_shows_where_its_mask_changes(tmp_path):
    said = [f"{word} {'so ' * 300}ends{word}" for word in ("Ask", "Tell", "Then", "Last")]
    page = storage.read(build_chats(tmp_path, [chat(*said)]).result.report).decode()
    sample = re.sub(r"<[^>]*>", "", page.partition("Decoded samples")[2])
    assert re.findall(r"ends(\w+)", sample) == ["Ask", "Tell", "Then", "Last"]
    assert sample.count("left out") == 4
