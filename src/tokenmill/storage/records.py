"""The small records that the storage layer takes and gives."""

from msgspec import Struct


class FileInfo(Struct, frozen=True):
    """What a listing says about one file."""

    url: str
    size: int | None
    stamp: str | None  # It changes whenever the content does, as an ETag. Some servers give none.
    modified: float = 0.0  # This is by the storage's own clock.


class S3Login(Struct, frozen=True):
    """The AWS profile and the S3 server to use in place of those of the environment."""

    profile: str | None = None
    endpoint: str | None = None
