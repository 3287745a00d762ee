"""Reads the list of documents to take down, in which each line is a SHA-256, a URL or an id."""

import json
import re
from urllib.parse import unquote

from tokenmill import storage
from tokenmill.detect.encoding import decoded
from tokenmill.display import quoted, redact
from tokenmill.errors import InputError
from tokenmill.storage import access

_MAX_BYTES = 64 * 10**6
_HASH = re.compile(r"([0-9a-fA-F]{64})(?:[\s#].*)?")
_NAME = re.compile(r'("(?:[^"\\]|\\.)+"|[^\s"]\S*)(?:\s+#.*)?')
_URL = re.compile(
    r"https?://(?:www\.)?([^/?#]*?)(?::80|:443)?(/[^?#]*?)?/?(\?[^#]*)?(?:#.*)?", re.I
)


def read_list(location: str) -> dict[str, int]:
    """Returns each hash, in lower case, and each name, with the number of its line."""
    access.require("SOURCES", location)
    data = storage.read_small(location, _MAX_BYTES, "list to exclude")
    text, entries = decoded(data, "replace"), dict[str, int]()
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if line and not line.startswith("#"):
            if (entry := _entry_in(line)) is None:
                raise line_error(location, number, line)
            entries.setdefault(entry, number)
    return entries


def _entry_in(line: str) -> str | None:
    if found := _HASH.fullmatch(line):
        return found[1].lower()
    if not (found := _NAME.fullmatch(line)) or re.search("[\0\ufffd]", found[1]):
        return None
    try:
        return str(json.loads(found[1])).encode().decode() if line[0] == '"' else found[1]
    except ValueError:
        return None


def line_error(location: str, number: int, line: str, cause: str = "") -> InputError:
    cause = cause or (
        "is not one URL or id in UTF-8. Take the line from `tokenmill find`, put an id with spaces "
        "in double quotes, or start a comment with #"
    )
    return InputError(
        f"{redact(location)}, line {number}: {quoted(line)} does not start with a SHA-256, and "
        f"{cause}."
    )


def is_hash(entry: str) -> bool:
    return len(entry) == 64 and bool(_HASH.fullmatch(entry))


def comparable(name: str) -> str:
    """Gives all spellings of a page's URL one form, since a request rarely has the crawl's own."""
    if not (found := _URL.fullmatch(name)):
        return name
    host, path, query = found.groups("")
    return f"//{host.lower()}{unquote(path.rstrip('/') + query)}"
