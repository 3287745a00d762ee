"""Writes a demo corpus, Python's standard library, and its recipe: `python -m ... PLACE`.

PLACE is a folder or an S3 bucket, which is created if need be. Running it again changes nothing.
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
tokenizer:
  train: {vocab_size: 8192}
holdout: {validation: 0.02}
shard_size: 4MB
dedup: true
"""
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def modules() -> Iterator[tuple[str, str]]:
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if _LEFT_OUT.isdisjoint(name.parts):
            with suppress(SyntaxError, UnicodeDecodeError), tokenize.open(path) as file:
                yield name.as_posix(), file.read()


def write_demo(place: str) -> str:
    """Returns the recipe's location."""
    place = urls.absolute(place)
    storage.create_bucket(place)
    corpus = "".join(json.dumps({"id": name, "text": text}) + "\n" for name, text in modules())
    for path, text in {"corpora/stdlib.jsonl": corpus, "recipes/demo.yaml": RECIPE}.items():
        if storage.read_if_present(url := urls.join(place, path)) != text.encode():
            storage.write(url, text.encode())
    return url


if __name__ == "__main__":
    print(write_demo(sys.argv[1]))
