"""The small records that the storage layer takes and gives."""

from typing import NamedTuple

from msgspec import Struct


class FileInfo(Struct, frozen=True):
    """What a listing says about one file."""

    url: str
    size: int | None
    stamp: str | None  # It changes whenever the content does, as an ETag. Some servers give none.
    modified: float = 0.0  # This is by the storage's own clock.


class S3Login(Struct, frozen=True):
    """How to reach S3, where that differs from what the environment says."""

    profile: str | None = None
    endpoint: str | None = None
    anonymous: bool = False
    requester_pays: bool = False

    def fingerprint(self) -> object:
        """Returns what is hashed into keys, which has the two switches only if they are on."""
        switches = {name: True for name in ("anonymous", "requester_pays") if getattr(self, name)}
        return {"profile": self.profile, "endpoint": self.endpoint, **switches}


DEFAULT_LOGIN = S3Login()


class FolderListing(NamedTuple):
    """The files and the folders that lie directly in one folder, by name."""

    files: dict[str, FileInfo]
    folders: list[str]
