"""The dataset card."""

import re

from markdown_it import MarkdownIt

from support.building import build
from support.corpora import jsonl, texts, write


def test_a_card_describes_the_dataset_and_its_code_runs(mixed, cli, tmp_path):
    card = cli("card", mixed.folder).out
    assert cli("card", mixed.folder, "--json").json == {"version": mixed.version, "card": card}
    headings = ["Splits", "Sources", "Tokenizer", "Mixture", "Loading", "Settings"]
    assert set(headings) <= set(re.findall("^## (.*)", card, re.MULTILINE))
    assert mixed.manifest["tokenizer_sha256"] in card
    assert f"{mixed.manifest['splits']['train']['token_count']:,}" in card
    names = {}
    assert mixed.folder not in card
    code = re.search("(?s)```python\n(.*?)```", card)[1]
    exec(code.replace("path/of/the/dataset", mixed.folder), names)
    assert names["dataset"] == mixed.open()
    cli("export", mixed.folder, "--format", "hf", "--output", "out", "--no-mixture")
    assert card.partition("## Loading")[0] in (tmp_path / "out" / "README.md").read_text()


def test_steps_and_drops_are_listed_and_text_stays_text(store, data, cli):
    odd = "<img src=x> | ![a](b)\n```\n# Title"
    write(data, {"a.jsonl": jsonl([*texts(20), "pills"])})
    source = {"path": str(data), "steps": [{"drop_matching": {"pattern": "pills|```\n<img"}}]}
    tokenizer = {"train": {"vocab_size": 400}, "special_tokens": {"eos": odd}}
    card = cli("card", build(store, source, tokenizer=tokenizer).folder).out
    assert re.search(r"\| drop\\?_matching \| 21 \| 20 \| 0 \|", card)
    page = MarkdownIt().enable("table").render(card)
    assert "<img" not in page
    assert page.count("<h1>") == 1
