"""Names things by their content."""

import hashlib
import json

import msgspec


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: object) -> bytes:
    """JSON with sorted keys, no spaces and only ASCII: the same bytes on every machine."""
    return json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":")).encode()


def key(*parts: object) -> str:
    return sha256(canonical(parts))
