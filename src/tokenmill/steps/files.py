"""Brings the files and folders that a step reads into the store, and from there to a worker."""

import functools
import shutil
import tempfile
import threading
from pathlib import Path

from tokenmill import storage
from tokenmill.dataset.hashing import key
from tokenmill.errors import UsageError
from tokenmill.steps.step import FetchFile, StepFile
from tokenmill.storage import access, urls

_MAX_FILES = 1000
_copying = threading.Lock()
_copies: set[Path] = set()


def fetch_listed(location: str, fetch: FetchFile) -> dict[str, StepFile]:
    """Returns a file under its name, or a folder's files under its name and their paths in it."""
    access.require("SOURCES", location)
    name = urls.split(location.rstrip("/"))[1]
    if storage.stat(location):
        return {name: fetch(location)}
    found = storage.walk(location, enter=lambda folder: not _is_hidden(folder))
    files = {path: file for path, file in found.items() if not _is_hidden(path)}
    if not files:
        raise UsageError(f"there is no file at {location}. Check the path.")
    if len(files) > _MAX_FILES:
        raise UsageError(f"{location} has over {_MAX_FILES:,} files. List those that are needed.")
    return {f"{name}/{path}": fetch(file.url) for path, file in sorted(files.items())}


def _is_hidden(path: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in path.split("/"))


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tokenmill-step-")


def folder_of_copies() -> str:
    with _copying:
        return _folder().name


def local_copy(files: dict[str, StepFile]) -> str:
    """Returns the path of this process's one copy of a listed file or folder."""
    folder = Path(folder_of_copies(), key({path: file.sha256 for path, file in files.items()}))
    with _copying:
        for path, file in () if folder in _copies else files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            with file.open() as content, (folder / path).open("wb") as copy:
                shutil.copyfileobj(content, copy)
        _copies.add(folder)
    return str(folder / next(iter(files)).partition("/")[0])
