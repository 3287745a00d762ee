"""Hashes bytes and values, to name things by their content and to conceal settings."""

import hashlib
import json
from typing import Any

import msgspec

_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: object) -> bytes:
    """Returns JSON with sorted keys, no spaces and only ASCII, which is the same everywhere."""
    return _to_json(msgspec.to_builtins(value)).encode()


def key(*parts: object) -> str:
    """Returns the SHA-256 of some values' canonical JSON, for use as a cache key or a seed."""
    return sha256(canonical(parts))


_MARK = "sha256:"
# A pattern often spells out the very name or number that it is there to remove.
_STEP_KEYS = {"python": "args", "drop_matching": "pattern", "replace": "pattern"}


def concealed(source: dict[str, Any]) -> dict[str, Any]:
    """Returns a source's settings as they may be published. Doing it twice changes nothing."""
    result = dict(source)
    if "steps" in source:
        result["steps"] = [
            {name: _step(name, settings) for name, settings in step.items()}
            for step in source["steps"]
        ]
    if "where" in source:
        result["where"] = list(map(_condition, source["where"]))
    return result


def _step(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    key = _STEP_KEYS.get(name, "")
    hidden = {key: _hashed(settings[key])} if key in settings else {}
    if "tests" in settings:
        hidden["tests"] = list(map(_condition, settings["tests"]))
    for key in {"when", "unless"} & settings.keys():  # Either may pick out what the step drops.
        hidden[key] = [t if t["field"] == "source" else _condition(t, True) for t in settings[key]]
    return settings | hidden


def _condition(condition: dict[str, Any], always: bool = False) -> dict[str, Any]:
    """A text that a record must not have is text of the records that were dropped."""
    value = condition["value"]
    has_text = any(isinstance(v, str) for v in (value if isinstance(value, list) else [value]))
    names_dropped = has_text and (always or condition.get("op") in ("!=", "not in"))
    return condition | {"value": _hashed(value)} if names_dropped else condition


def is_concealed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_MARK) and len(value) == len(_MARK) + 64


def _hashed(value: object) -> object:
    return value if is_concealed(value) else _MARK + sha256(json.dumps(value).encode())
