"""What a store remembers of a dataset's takedowns, so that they hold whatever else changes.

It lies outside `work/`, which may be deleted, and outside the dataset's folder, which is handed on.
It holds the list's lines, hashes and positions, and no text of a document.
"""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.errors import DatasetError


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
