"""Reads a recipe from a file or a mapping, and says what is wrong with one."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import webencodings
from pydantic import (
    BaseModel,
    ValidationError,
)
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tokenmill import storage
from tokenmill.display import quoted
from tokenmill.errors import InputError, MissingError, UsageError
from tokenmill.recipe import Recipe
from tokenmill.recipe.variants import merged, placed, set_in
from tokenmill.storage import access, urls

M = TypeVar("M", bound=BaseModel)

MAX_RECIPE_BYTES = 16 * 10**6
_MAX_BASES = 50


class _DatesAsText(SafeConstructor):
    """Leaves dates as strings, since a name or a filter's value may look like one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_recipe(
    recipe: Recipe | Mapping[str, Any] | urls.Location, settings: Sequence[str] = ()
) -> Recipe:
    """Returns a checked recipe in which every path is absolute.

    Each of the `settings` is a KEY=VALUE of the command line.
    """
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(exclude_defaults=True)
    if not isinstance(recipe, str | os.PathLike):
        return checked_recipe(recipe, "The recipe", None, settings)
    url = urls.absolute(recipe)
    return checked_recipe(_read(url), url, urls.split(url)[0], settings)


def checked_recipe(
    fields: Any, where: str, folder: str | None = None, settings: Sequence[str] = ()
) -> Recipe:
    fields = _with_base(fields, [where], folder)
    for setting in settings if isinstance(fields, Mapping) else ():
        key, value = parse_setting(setting)
        fields = set_in(fields, key, placed(value, None))
    return validated(Recipe, fields, where, folder)


def parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, value = setting.partition("=")
    if not (key and equals):
        raise UsageError(f"--set takes KEY=VALUE, as in encoding=cp1252, not {quoted(setting)}.")
    # A lone comma, bar or tab is a delimiter, which YAML would take for its own syntax.
    is_plain = len(value) == 1 and not value.isdigit()
    return key, value if is_plain else parse(value.encode(errors="replace"), f"--set {key}")


def _read(url: str) -> Any:
    access.require("SOURCES", url)
    try:
        return parse(storage.read_small(url, MAX_RECIPE_BYTES, "recipe"), url)
    except (MissingError, InputError) as error:
        raise UsageError(str(error)) from None


def _with_base(fields: Any, chain: list[str], folder: str | None) -> Any:
    """Merges a recipe into the one that it extends. `chain` has the files that led here."""
    if not isinstance(fields, Mapping) or (base := fields.get("extends")) is None:
        return fields
    if not isinstance(base, str | os.PathLike) or not base or "\0" in str(base):
        raise UsageError(f"{chain[-1]}: extends: give the path of one recipe file.")
    url = urls.absolute(base, folder)
    if url in chain or len(chain) > _MAX_BASES:
        raise UsageError(f"{chain[-1]}: extends leads back to {url}. Remove it from one of them.")
    try:
        found = _read(url)
    except UsageError as error:
        raise UsageError(f"{chain[-1]}: extends: {error}") from None
    if not isinstance(found, Mapping):
        raise UsageError(f"{chain[-1]} extends {url}, which is not a mapping of a recipe's keys.")
    its_folder = urls.split(url)[0]
    own = {key: value for key, value in fields.items() if key != "extends"}
    return merged(placed(_with_base(found, [*chain, url], its_folder), its_folder), own)


def is_recipe_file(location: str) -> bool:
    """Tells a recipe from data. Both can be JSON."""
    url = urls.absolute(location)
    suffix = urls.split(url)[1].lower().rpartition(".")[2]
    if suffix != "json" or not (entry := storage.stat(url)) or (entry.size or 0) > MAX_RECIPE_BYTES:
        return suffix in ("yaml", "yml")
    start = next(storage.stream(entry), b"")
    text = webencodings.decode(start, "utf-8")[0].lstrip()
    has_lines = re.match(r"[^\n]*\}\s*\n\s*\{", text)
    return (
        text.startswith("{") and not has_lines and bool(re.search(r'"(sources|extends)"\s*:', text))
    )


def name_for(path: str) -> str:
    """Makes a dataset's name from the last part of a path before any wildcard."""
    parts = urls.WILDCARD.split(urls.absolute(path))[0].rstrip("/").split("/")
    plain = re.sub(r"[^\w-]+", "-", parts[-1].partition(".")[0], flags=re.ASCII)
    return plain.strip("-")[:100] or "dataset"


def parse(data: bytes, where: str) -> Any:
    """Parses YAML or JSON. `where` names the file in errors."""
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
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
        return model.model_validate(dict(fields), context={"recipe_folder": folder})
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
