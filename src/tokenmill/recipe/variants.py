"""Makes a variant of a recipe's keys, for `extends` and `--set`."""

import re
from collections.abc import Mapping
from typing import Any

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError
from tokenmill.settings import PlacedText

_MAX_VALUES = 10**6  # Aliases of YAML can stand for any number, or for themselves.


def placed(fields: Any, folder: str | None) -> Any:
    """Marks each text with the folder at which it starts, should it be a relative path."""
    count = 0

    def mark(value: Any) -> Any:
        nonlocal count
        if (count := count + 1) > _MAX_VALUES:
            raise RecursionError
        if isinstance(value, Mapping):
            return {key: mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(mark, value))
        if type(value) is str:
            value = PlacedText(value)
            value.folder = folder
        return value

    try:
        return mark(fields)
    except RecursionError:
        raise UsageError(f"A recipe can have at most {_MAX_VALUES:,} values.") from None


def merged(base: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merges mappings key by key, and sources by name. Any other value replaces the base's."""
    result = _merged(base, own)
    if isinstance(base.get("sources"), list) and isinstance(own.get("sources"), list):
        sources = list(map(_as_source, base["sources"]))
        names = _names_of(sources)
        for source in own["sources"]:
            if isinstance(source, Mapping) and source.get("name") in names:
                number = names.index(source["name"])
                sources[number] = _merged(sources[number], source)
            else:
                sources.append(source)
        result["sources"] = sources
    phases = base.get("mixture")
    if isinstance(phases, list) and len(phases) == 1 and isinstance(own.get("mixture"), Mapping):
        result["mixture"] = _merged(phases[0], own["mixture"])
    return dict(result)


def _merged(base: Any, own: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(own, Mapping)):
        return own
    return {**base, **{key: _merged(base.get(key), value) for key, value in own.items()}}


def _as_source(entry: Any) -> Any:
    return {"path": entry} if isinstance(entry, str) else entry


def _names_of(sources: list[Any]) -> list[Any]:
    given = (source.get("name") if isinstance(source, Mapping) else None for source in sources)
    return [name or f"source-{number}" for number, name in enumerate(given, 1)]


def set_in(fields: Mapping[str, Any], key: str, value: Any) -> Any:
    """Sets a key such as sources.web.steps.classify.min_score.

    In a list, a part of the key is a place from 0, a source's name or a step's name.
    """

    given = fields.get("sources")
    sources = _names_of(given) if isinstance(given, list) else []

    def put(holder: Any, parts: list[str], above: str) -> Any:
        if not parts:
            return value
        if isinstance(holder, list):
            return in_list(holder, parts, above)
        keys = dict(holder) if isinstance(holder, Mapping) else {}
        known = {"weights": sources, "repeat": sources, "buckets": [".".join(parts)]}.get(above, [])
        name, rest = _known_start([*keys, *known], parts) or (parts[0], parts[1:])
        return keys | {name: put(keys.get(name), rest, name)}

    def in_list(items: list[Any], parts: list[str], above: str) -> list[Any]:
        items, names = list(items), []
        if above == "sources":
            items = list(map(_as_source, items))
            names = _names_of(items)
        elif above == "steps":
            items = [{item: {}} if isinstance(item, str) else item for item in items]
            names = [next(iter(own), None) if isinstance(own, Mapping) else None for own in items]
        if (found := _known_start(names, parts)) and names.count(found[0]) == 1:
            number, rest = names.index(found[0]), parts if above == "steps" else found[1]
        elif parts[0].isdecimal() and int(parts[0]) < len(items):
            number, rest = int(parts[0]), parts[1:]
        elif above in ("mixture", "where") and len(items) == 1 and not parts[0].isdecimal():
            number, rest = 0, parts
        else:
            known = listed(map(str, filter(None, names))) or f"{len(items)} entries"
            raise UsageError(
                f"--set {key}: {quoted(parts[0])} does not name one entry of {above}, which has "
                f"{known}. Give a name that it has once, or a place from 0."
            )
        items[number] = put(items[number], rest, "")
        return items

    return put(fields, re.sub(r"\[(\d+)\]", r".\1", key).split("."), "")


def _known_start(names: list[Any], parts: list[str]) -> tuple[Any, list[str]] | None:
    """Finds the name that some parts start with, and the rest of them. A name may hold dots."""
    for count in range(len(parts), 0, -1):
        for name in names:
            if str(name) == ".".join(parts[:count]):
                return name, parts[count:]
    return None
