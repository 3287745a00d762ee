"""Locations, which are local paths or URLs, and the records of what lies at one."""

import os
import posixpath
import re
from typing import NamedTuple
from urllib.parse import urljoin

from msgspec import Struct

WILDCARD = re.compile(r"[*?\[]")
_SCHEME = re.compile(r"([a-zA-Z][\w+.-]+)(?:://|::(?=.*://))")

Location = str | os.PathLike[str]


def scheme(url: str) -> str:
    """Returns the scheme in lower case, or an empty string for a local path."""
    if url.startswith("/"):  # This is asked several times for each small file.
        return ""
    found = _SCHEME.match(url)
    return found[1].lower() if found else ""


def is_local(url: str) -> bool:
    return not scheme(url)


def is_web(url: str) -> bool:
    return scheme(url) in ("http", "https")


def absolute(location: Location, base: str | None = None) -> str:
    """Returns a location's normal spelling. A relative path starts at the folder `base`."""
    url = os.fspath(location)
    if url.startswith(("file://", "local://")):
        url = url.partition("://")[2]
    if scheme(url):
        url = re.sub("^s3a://", "s3://", url)
        return url if is_web(url) or url.endswith("://") else url.rstrip("/")
    url = os.path.expanduser(url)
    if base is None or is_local(base) or os.path.isabs(url):
        return os.path.abspath(os.path.join(base or "", url)).replace(os.sep, "/")
    if is_web(base):
        return urljoin(base + "/", url)
    prefix, _, path = base.partition("://")
    return f"{prefix}://{posixpath.normpath(posixpath.join(path, url))}"


def join(folder: str, *names: str) -> str:
    first, chained, rest = folder.partition("::") if scheme(folder) else (folder, "", "")
    return "/".join([first.removesuffix("/"), *names]) + chained + rest


def split(url: str) -> tuple[str, str]:
    """Returns the folder and the name, without any query."""
    if is_web(url):
        url = re.split("[?#]", url)[0]
    first, chained, rest = url.partition("::") if scheme(url) else (url, "", "")
    folder, _, name = first.rpartition("/")
    if folder.endswith(":/"):
        folder += "/"
    return (folder or "/") + chained + rest, name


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


DEFAULT_LOGIN = S3Login()


class FolderListing(NamedTuple):
    """The files and the folders that lie directly in one folder, by name."""

    files: dict[str, FileInfo]
    folders: list[str]
