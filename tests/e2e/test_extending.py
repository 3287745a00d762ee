"""The examples of docs/architecture.md work, each as one file and one entry in a list."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, write
from tokenmill.corpus.selection import BlockChanges, change_blocks
from tokenmill.corpus.store import Store
from tokenmill.corpus.texts import texts_of
from tokenmill.steps.corpus_step import ChangeJob
from tokenmill.steps.length import Length

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
EXAMPLE = re.compile(r"```python\n(# (\S+)/(\w+)\.py, listed in (\S+) as (.*?)\n.*?)```", re.S)
SCRIPT = """
import json, sys
from support.building import build_recipe
from tokenmill.steps.capitals import Capitals

measured, measure = [], Capitals.measure
Capitals.measure = lambda step, rows, file: measured.append(len(rows)) or measure(step, rows, file)
for recipe in sys.argv[2:]:
    built = build_recipe(sys.argv[1], json.loads(recipe), allow_shrink=True)
    print(json.dumps([built.texts(), built.source["dropped"], sum(measured), built.version]))
"""


def install_examples(package):
    """Writes each example's file, and adds its one entry to a list."""
    examples = EXAMPLE.findall(PAGE.read_text())
    assert [module for _, _, module, _, _ in examples] == ["capitals", "limit", "fortune"]
    for code, folder, module, listing, entry in examples:
        (package / folder / f"{module}.py").write_text(code)
        imported = f"from tokenmill.{folder.replace('/', '.')} import {module}\n"
        text = re.sub(
            r"^(?=from tokenmill)", imported, (package / listing).read_text(), count=1, flags=re.M
        )
        end = re.search(r",\n(?=[)}]\n)", text[text.index(" = ") :]).end() + text.index(" = ")
        (package / listing).write_text(f"{text[:end]}    {entry},\n{text[end:]}")


def test_the_examples_build_and_a_new_limit_does_not_score_again(tmp_path, data, store):
    package = tmp_path / "site" / "tokenmill"
    install_examples(shutil.copytree(Path(tokenmill.__file__).parent, package))
    write(data, {"sayings": "one\n%\nTWO\n%\nThree\n%\nfour"})

    def sayings(limit):
        steps = [{"capitals": {"max_share": limit}}]
        return recipe_of({"path": str(data), "format": "fortune", "steps": steps}, max_documents=2)

    recipes = sayings(0.5), sayings(0.1), recipe_of(data, name="plain")
    printed = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, store, *map(json.dumps, recipes)],
        env=os.environ | {"PYTHONPATH": f"{package.parent}:{os.environ['PYTHONPATH']}"},
    )
    first, second, plain = map(json.loads, printed.splitlines())
    assert first[:3] == [["one", "Three"], {"capitals:shouting": 1, "over_limit": 1}, 4]
    assert second[:3] == [["one", "four"], {"capitals:shouting": 2}, 4]
    assert plain[3] == build(tmp_path / "without", data, name="plain").version


class ShoutJob(ChangeJob, frozen=True):
    kind = "shout"

    def run(self, store) -> BlockChanges:
        def change(block):
            texts = block.block.read_texts(store).to_pylist()
            block.edit([1], texts_of([texts[1].upper() + b"!"]))
            block.write({"rank": pa.array(range(block.block.rows))})

        return change_blocks(store, self.blocks, change)


def test_a_corpus_step_can_edit_text_and_write_columns(store, data, monkeypatch):
    selections = []

    def shout(step, selection):
        selection.change(lambda group: ShoutJob(selection.blocks[group]))
        selections.append(selection)

    monkeypatch.setattr(Length, "run", shout)
    built = build(store, write(data, {"a.jsonl": jsonl(["ONE!", "one", "two"])}), dedup=True)
    assert (built.texts(), built.source["dropped"]) == (["ONE!", "two"], {"duplicate": 1})
    columns = selections[0].blocks[0].block.read(Store(store), "rank", "hash", "identity")
    assert columns["rank"].to_pylist() == [0, 1, 2]
    assert columns["hash"][1] == columns["identity"][0] != columns["identity"][1]
