"""Writes a demo corpus, which is Python's standard library and chats about it, and a recipe.

Run it as `python -m tokenmill.deployments.demo LOCATION`. LOCATION is a folder or an S3 bucket,
which is created if need be. Running it again changes nothing.
"""

import ast
import json
import sys
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator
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
    attributes: [package, explained]  # the share of a module that is comments and docstrings
    min_length: 200
    steps:
      - code_quality
      - where: [{field: explained, op: ">=", value: 0.05}]
      - redact: [email]
    buckets: {explained: 3}
  - name: questions
    path: ../corpora/questions.jsonl
    id_field: id
    chat: {field: messages}
    max_length: 4000
    steps:
      - redact: [email]
tokenizer:
  train: {vocab_size: 8192}
holdout: {validation: 0.02}
shard_size: 4MB
dedup: {near: 0.8}
mixture:
  - tokens: 4M
    weights: {stdlib: 1}
    repeat: {stdlib: {explained: [1, 1, 2]}}
  - tokens: 1M
    weights: {stdlib: 0.7, questions: 0.3}
"""
_QUESTIONS = 6  # At most, in one chat.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def stdlib_modules() -> Iterator[tuple[str, str]]:
    """Yields the path and the source code of each module that can be decoded."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if _LEFT_OUT.isdisjoint(name.parts):
            with suppress(SyntaxError, UnicodeDecodeError), tokenize.open(path) as file:
                yield name.as_posix(), file.read()


def _docstrings(code: str) -> dict[str, str]:
    """Returns those of a module, under the name "", and of the definitions in it."""
    module, kinds = ast.parse(code), (ast.Module, ast.ClassDef, ast.FunctionDef)
    inner = (node for top in module.body if isinstance(top, ast.ClassDef) for node in top.body)
    nodes = (node for node in (module, *module.body, *inner) if isinstance(node, kinds))
    return {getattr(n, "name", ""): text for n in nodes if (text := ast.get_docstring(n))}


def write_demo(location: str) -> str:
    """Writes the corpus and the recipe, and returns the recipe's URL."""
    root, modules, chats = urls.absolute(location), list[object](), list[object]()
    storage.create_bucket(root)
    for name, code in stdlib_modules():
        docstrings = _docstrings(code)
        comments = (line for line in code.splitlines() if line.lstrip().startswith("#"))
        share = sum(map(len, (*docstrings.values(), *comments))) / max(1, len(code))
        package = name.partition("/")[0] if "/" in name else "top level"
        modules.append({"id": name, "package": package, "explained": round(share, 3), "text": code})
        messages = [
            {"role": role, "content": content}
            for own, answer in list(docstrings.items())[:_QUESTIONS]
            for role, content in (("user", f"What is {own or name} for?"), ("assistant", answer))
        ]
        chats += [{"id": name, "messages": messages}] if messages else []
    recipe_url = urls.join(root, "recipes/demo.yaml")
    _write_if_changed(urls.join(root, "corpora/stdlib.jsonl"), _json_lines(modules))
    _write_if_changed(urls.join(root, "corpora/questions.jsonl"), _json_lines(chats))
    _write_if_changed(recipe_url, RECIPE.encode())
    return recipe_url


def _json_lines(records: Iterable[object]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _write_if_changed(url: str, data: bytes) -> None:
    """Leaves an equal file alone, since a build would take a rewritten one for new."""
    if storage.read_if_present(url) != data:
        storage.write(url, data)


if __name__ == "__main__":
    print(write_demo(sys.argv[1]))
