"""The examples of docs/architecture.md work, each as one file and one entry in a list."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import tokenmill
from support.building import build, recipe_of
from support.corpora import write

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
EXAMPLE = re.compile(r"```python\n(# (\w+)/(\w+)\.py, listed in \w+ as (.*?)\n.*?)```", re.S)
SCRIPT = """
import json, sys
from support.building import build_recipe
built, plain = (build_recipe(sys.argv[1], json.loads(recipe)) for recipe in sys.argv[2:])
print(json.dumps([built.texts(), built.source["dropped"], plain.version]))
"""


def install_examples(package):
    examples = EXAMPLE.findall(PAGE.read_text())
    assert [folder for _, folder, _, _ in examples] == ["readers", "steps", "selectors"]
    for code, folder, module, entry in examples:
        (package / folder / f"{module}.py").write_text(code)
        listing = package / folder / "__init__.py"
        text = listing.read_text().replace(f".{folder} import ", f".{folder} import {module}, ")
        listing.write_text(re.sub(r"^([)}])$", rf"    {entry},\n\1", text, count=1, flags=re.M))


def test_a_new_reader_step_and_selector_build_and_change_no_other_version(tmp_path, data, store):
    package = tmp_path / "site" / "tokenmill"
    install_examples(shutil.copytree(Path(tokenmill.__file__).parent, package))
    write(data, {"sayings": "a\nb\n%\nshort\n%\nc\nd\n%\ne\nf"})
    source = {"path": str(data), "format": "fortune", "min_lines": 2}
    recipes = recipe_of(source, most_documents=2), recipe_of(data, name="plain")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, store, *map(json.dumps, recipes)],
        env=os.environ | {"PYTHONPATH": f"{package.parent}:{os.environ['PYTHONPATH']}"},
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(done.stdout) == [
        ["a\nb", "c\nd"],
        {"over_limit": 1, "too_few_lines": 1},
        build(tmp_path / "without", data, name="plain").version,
    ]
