"""Makes values fit to show to a person: no secrets, no control characters, round numbers."""

import json
import re
from collections.abc import Iterable

_PASSWORD = re.compile(r"(\b\w+://)[^/\s:@]*:[^/\s]*@|(\b(?:https?|ftp)://)[^/\s]+@", re.I)
_QUERY = re.compile(r"(\b(?:https?|abfss?|az|gs)://[^\s?]+)\?\S*?(?=[\"'):,.]*(?:\s|$))", re.I)
# C0 and C1 controls but for tab and newline, direction overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Removes passwords and query strings, where signatures live, from every URL in `text`."""
    return _QUERY.sub(r"\1", _PASSWORD.sub(lambda found: found[1] or found[2], text))


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def quoted(text: str, limit: int = 80) -> str:
    shown = json.dumps(text if len(text) <= limit else text[:limit] + "…", ensure_ascii=False)
    return printable(shown)


def listed(names: Iterable[str], limit: int = 12) -> str:
    shown = [quoted(name) for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest or "none"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def place(file: str, member: str | None = None, record: int | None = None, unit: str = "") -> str:
    """Names a record: `web/03.tar, member a.jsonl, line 812`."""
    parts = [file, member and f"member {member}", record and f"{unit or 'record'} {record}"]
    return ", ".join(part for part in parts if part)
