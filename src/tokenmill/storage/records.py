"""What a listing says of one object."""

from msgspec import Struct


class FileInfo(Struct, frozen=True):
    url: str
    size: int | None
    stamp: str | None  # changes whenever the content does; None where nothing tells
    modified: float = 0.0  # by the storage's own clock


class S3Login(Struct, frozen=True):
    """Which S3 service and AWS profile to use, where the environment's are not the right ones."""

    profile: str | None = None
    endpoint: str | None = None
