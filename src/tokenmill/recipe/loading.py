"""Reads a recipe from a file or a mapping, and says plainly what is wrong with it."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tokenmill import storage
from tokenmill.display import quoted
from tokenmill.errors import InputError, MissingError, UsageError
from tokenmill.recipe.model import Recipe
from tokenmill.storage import access, urls

M = TypeVar("M", bound=BaseModel)

MAX_RECIPE_BYTES = 16 * 10**6


class _DatesAsText(SafeConstructor):
    """Leaves dates as strings, since a name or a filter's value may look like one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_recipe(recipe: Recipe | Mapping[str, Any] | urls.Location) -> Recipe:
    """Returns a checked recipe in which every path is absolute."""
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(exclude_defaults=True)
    if not isinstance(recipe, str | os.PathLike):
        return validated(Recipe, recipe, "The recipe")
    url = urls.absolute(recipe)
    access.require("SOURCES", url)
    try:
        data = storage.read_small(url, MAX_RECIPE_BYTES, "recipe")
    except (MissingError, InputError) as error:
        raise UsageError(str(error)) from None
    return validated(Recipe, parse(data, url), url, urls.split(url)[0])


def is_recipe_file(location: str) -> bool:
    """Tells a recipe from data. Both can be JSON."""
    url = urls.absolute(location)
    suffix = urls.split(url)[1].lower().rpartition(".")[2]
    if suffix != "json" or not (entry := storage.stat(url)) or (entry.size or 0) > MAX_RECIPE_BYTES:
        return suffix in ("yaml", "yml")
    start = next(storage.stream(entry), b"")
    text = start.decode(json.detect_encoding(start), "replace").lstrip("\ufeff \t\r\n")
    has_lines = re.match(r"[^\n]*\}\s*\n\s*\{", text)
    return text.startswith("{") and not has_lines and bool(re.search(r'"sources"\s*:', text))


def name_for(path: str) -> str:
    """Makes a dataset's name from the last part of a path before any wildcard."""
    parts = urls.WILDCARD.split(urls.absolute(path))[0].rstrip("/").split("/")
    plain = re.sub(r"[^\w-]+", "-", parts[-1].partition(".")[0], flags=re.ASCII)
    return plain.strip("-")[:100] or "dataset"


def parse(data: bytes, where: str) -> Any:
    """Parses YAML or JSON. `where` names the file in errors."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{where}, line {line}: not UTF-8. Save the recipe as UTF-8.") from None
    try:
        try:  # JSON comes first, since YAML forbids the tabs that JSON may be indented with.
            return json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            yaml = YAML(typ="safe", pure=True)
            yaml.Constructor = _DatesAsText
            return yaml.load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r" with value .*", "", error.problem or "", flags=re.DOTALL)
        message = f"{where}, line {line}: not valid YAML: {problem}."
        raise UsageError(message + _odd_spaces(text)) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, RecursionError) as error:
        raise UsageError(f"{where}: not valid YAML or JSON: {error}.") from None


def _odd_spaces(text: str) -> str:
    """Names what looks like a space in an editor, and is none to YAML."""
    odd = re.search(r"^ *(\t)|\xa0", text, re.MULTILINE)
    if not odd:
        return ""
    line, kind = text.count("\n", 0, odd.start()) + 1, "tab" if odd[1] else "no-break space"
    return f" Line {line} has a {kind}; use plain spaces."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"found duplicate key {quoted(name)}")
        fields[name] = value
    return fields


def validated(model: type[M], fields: Any, where: str, folder: str | None = None) -> M:
    """Checks `fields` against `model`. Relative paths start at `folder`, or the current one."""
    if not isinstance(fields, Mapping):
        raise UsageError(f"{where} is not a recipe. It should be a mapping with name and sources.")
    try:
        return model.model_validate(dict(fields), context={"folder": folder})
    except ValidationError as error:
        problems: dict[str, str] = {}
        # Each alternative of a union complains. The one that got furthest says the most.
        for found in sorted(error.errors(), key=lambda found: found["type"].endswith("_type")):
            path = _path(found)
            if not any(known == path or known.startswith(f"{path}.") for known in problems):
                problems[path] = _sentence(path, found)
        raise UsageError(f"{where}: " + " ".join(list(problems.values())[:5])) from None


def _path(error: ErrorDetails) -> str:
    """Returns an error's place, such as sources[0].path, without the names of union members."""
    alternative = r"[A-Z]\w*|.*\[.*|constrained-\w+|str|int|float|bool"
    parts = [part for part in error["loc"] if not re.fullmatch(alternative, str(part))]
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in parts).lstrip(".")


def _sentence(path: str, error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = re.sub(r"a valid dictionary( or instance of \w+)?", "a mapping of keys", message)
    if error["type"] == "missing":
        message = "this key is required"
    if not message.endswith("?"):
        message += "."
    return f"{path}: {message}" if path else message
