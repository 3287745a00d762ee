"""Hashes bytes and values, so that files and cached work can be named by their content."""

import hashlib
import json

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
