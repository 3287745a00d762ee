"""The docs' links, recipes, examples and named tests are real."""

import re
from pathlib import Path

import pytest

from tokenmill.recipe import Recipe
from tokenmill.recipe.files import load_recipe, parse

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
TEXT = "\n".join(page.read_text() for page in PAGES)


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_named_tests_exist():
    for file, name in re.findall(r"`((?:\w+/)*test_\w+\.py)(?:::(\w+))?`", TEXT):
        assert f"def {name}" in (ROOT / "tests" / file).read_text()


def test_the_recipes_are_valid_and_every_key_is_documented():
    for block in blocks(TEXT, "yaml"):
        fields = parse(block.encode(), "")
        if "trigger" not in fields:
            fields = {"sources": [fields]} if "hub" in fields else fields
            load_recipe({"name": "a", "sources": ["a"]} | fields)
    schema = Recipe.model_json_schema()
    models = (schema, *schema["$defs"].values())
    keys = {key for model in models for key in model.get("properties", ())}
    assert {key for key in keys if not re.search(rf"[`.]{key}`|\b{key}: ", TEXT)} == set()


def test_the_tokenizer_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks((ROOT / "docs" / "tokenizers.md").read_text(), "python")[0], names := {})
    assert names["tokenizer"].decode(names["ids"], skip_special_tokens=True) == "some text"
