"""The report and inspect show the data as it is, and show it only as text."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import storage
from tokenmill.report import figures
from tokenmill.store.datasets import read_manifest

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
