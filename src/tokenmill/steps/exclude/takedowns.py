"""Reads the list of documents to take down, in which each line is a SHA-256, a URL or an id."""

import json
import re
from typing import NamedTuple
from urllib.parse import unquote

import msgspec
import webencodings
from msgspec import Struct

from tokenmill import storage
from tokenmill.display import quoted, redact
from tokenmill.errors import DatasetError, InputError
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
    text, entries = webencodings.decode(data, "utf-8")[0], dict[str, int]()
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


# What a store remembers of a dataset's takedowns, so that they hold whatever else changes. It lies
# outside `work/`, which may be deleted, and outside the dataset's folder, which is handed on. It
# holds the list's lines, hashes and positions, and no text of a document.


class Place(Struct, frozen=True):
    """The record that gave a document, by which it is known if it comes to be read otherwise."""

    source: str
    file: str  # The SHA-256 of the raw file.
    member: str  # A hash of its name in the archive, or of its URL.
    record: int
    reading: str  # A hash of the settings that made its text.
    boundaries: str  # A hash of those that say what a record is.


class TakenDown(Struct, frozen=True, omit_defaults=True):
    identity: str  # The first 128 bits of the SHA-256 of its text as read, in hex.
    place: Place | None = None  # None once it has left its source.
    signature: bytes = b""  # Its MinHash, with near-dedup.
    is_duplicate: bool = False  # It went for being like one that is listed, and takes no other.


class Takedown(Struct, frozen=True):
    """The documents that one line of the list has ever matched."""

    documents: list[TakenDown] = []
    since: int = 0  # The number of the first entry in the log whose version lacks them.


Takedowns = dict[str, Takedown]


class TakedownChange(NamedTuple):
    """What a build makes of the record."""

    before: Takedowns | None
    after: Takedowns
    lost_track: list[str]  # A clause for each takedown that may no longer hold.


def read_takedowns(url: str | None) -> Takedowns | None:
    """Returns None if the store has no record."""
    if url is None or (data := storage.read_if_present(url)) is None:
        return None
    try:
        return msgspec.json.decode(data, type=Takedowns)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DatasetError(
            f"{url}, the record of what was taken down, is damaged: {error}. Restore it. If you "
            "delete it, only the list itself keeps documents out."
        ) from None


def write_takedowns(url: str, takedowns: Takedowns) -> None:
    storage.write(url, msgspec.json.encode(takedowns))
