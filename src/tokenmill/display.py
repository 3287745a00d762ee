"""Formats values for people to read, without secrets or control characters."""

import json
import re
from collections.abc import Iterable

_PASSWORD = re.compile(r"(\b\w+://)[^/\s:@]*:[^/\s]*@|(\b(?:https?|ftp)://)[^/\s]+@", re.I)
_QUERY = re.compile(r"(\b(?:https?|abfss?|az|gs)://[^\s?]+)\?\S*?(?=[\"'):,.]*(?:\s|$))", re.I)
# Matches control characters (except tab and newline), direction overrides and surrogates.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def redact(text: str) -> str:
    """Removes passwords and query strings, where signatures live, from every URL in `text`."""
    if "://" not in text:
        return text
    return _QUERY.sub(r"\1", _PASSWORD.sub(lambda found: found[1] or found[2], text))


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey rather than show."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def markdown_text(text: str) -> str:
    """Keeps a name or a message from turning into Markdown or HTML."""
    special = r"[\\`*\[\]<>|&!~#$\n]|(?<![^\W_])_|_(?![^\W_])"  # Inside a word, _ is plain.
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))


def quoted(text: str, limit: int = 80) -> str:
    """Returns text in double quotes, with escapes, and cut off after `limit` characters."""
    shown = json.dumps(text if len(text) <= limit else text[:limit] + "…", ensure_ascii=False)
    return printable(shown)


def listed(names: Iterable[str], limit: int = 12) -> str:
    """Returns the first names in quotes, as in `"a", "b" and 3 more`, or else `none`."""
    shown = [quoted(name) for name in names]
    if not shown:
        return "none"
    if len(shown) > limit:
        return f"{', '.join(shown[:limit])} and {len(shown) - limit:,} more"
    return ", ".join(shown)


def counted(count: int, noun: str) -> str:
    """Returns a count with its noun, as in `1 file` or `2,000 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
    """Returns a rounded size in decimal units, as in `1.23 MB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def record_location(
    file: str, member: str | None = None, record: int | None = None, unit: str = ""
) -> str:
    """Says where a record is, as in `web/03.tar, member a.jsonl, line 812`."""
    parts = [file] if file else []
    if member:
        parts.append(f"member {member}")
    if record:
        parts.append(f"{unit or 'record'} {record}")
    return ", ".join(parts)


def duration(seconds: float) -> str:
    """Returns a rounded time, as in `0.4 s`, `12 min` or `3 h 5 min`."""
    if seconds < 100:
        return f"{round(seconds, 1) if seconds < 10 else round(seconds):g} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
