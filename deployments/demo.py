"""Writes a demo corpus, which is Python's standard library, and a recipe for it.

Run it as `python -m tokenmill.deployments.demo LOCATION`. LOCATION is a folder or an S3 bucket,
which is created if need be. Running it again changes nothing.
"""

import json
import sys
import sysconfig
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenmill import storage
from tokenmill.storage import urls

RECIPE = """\
name: demo
sources:
  - name: stdlib
    path: ../corpora/stdlib.jsonl
    id_field: id
    steps:
      - code_quality
      - redact: [email]
tokenizer:
  train: {vocab_size: 8192}
holdout: {validation: 0.02}
shard_size: 4MB
dedup: {near: 0.8}
"""
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def stdlib_modules() -> Iterator[tuple[str, str]]:
    """Yields the path and the source code of each module that can be decoded."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if _LEFT_OUT.isdisjoint(name.parts):
            with suppress(SyntaxError, UnicodeDecodeError), tokenize.open(path) as file:
                yield name.as_posix(), file.read()


def write_demo(location: str) -> str:
    """Writes the corpus and the recipe, and returns the recipe's URL."""
    root = urls.absolute(location)
    storage.create_bucket(root)
    lines = (json.dumps({"id": name, "text": text}) + "\n" for name, text in stdlib_modules())
    recipe_url = urls.join(root, "recipes/demo.yaml")
    _write_if_changed(urls.join(root, "corpora/stdlib.jsonl"), "".join(lines).encode())
    _write_if_changed(recipe_url, RECIPE.encode())
    return recipe_url


def _write_if_changed(url: str, data: bytes) -> None:
    """Leaves an equal file alone, since a build would take a rewritten one for new."""
    if storage.read_if_present(url) != data:
        storage.write(url, data)


if __name__ == "__main__":
    print(write_demo(sys.argv[1]))
