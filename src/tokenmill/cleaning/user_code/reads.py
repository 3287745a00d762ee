"""Notices the files that a user's code reads, so that none can change unseen."""

import ast
import functools
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenmill.cleaning.user_code.imports import package_folders, parsed

_SYSTEM = ("/dev", "/etc", "/proc", "/run", "/sys", "/usr/lib", "/usr/local/lib", "/usr/share")
# Compiled libraries read such files without a word to Python.
_READ_NATIVELY = (
    *(".arpa", ".arrow", ".bin", ".binary", ".duckdb", ".faiss", ".feather", ".ftz", ".gguf"),
    *(".h5", ".klm", ".model", ".onnx", ".parquet", ".pt", ".safetensors", "tokenizer.json"),
)
_watching = threading.local()
_written: set[str] = set()


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "sqlite3.connect"):
        return
    reads = getattr(_watching, "reads", None)
    if reads is not None and isinstance(arguments[0], str | bytes | os.PathLike):
        is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_CREAT)
        (_written if is_written else reads).add(os.fsdecode(arguments[0]))


@functools.cache
def _start_listening() -> None:
    sys.addaudithook(_note)


@contextmanager
def watching_reads() -> Iterator[set[str]]:
    """Gives a set that fills with the paths that this thread opens to read."""
    _start_listening()
    reads: set[str] = set()
    outer, _watching.reads = getattr(_watching, "reads", None), reads
    try:
        yield reads
    finally:
        _watching.reads = outer


def named_models(sources: Iterable[bytes], values: object, folder: str) -> set[str]:
    """Returns the paths that code or its arguments may mean, of files that no watching finds."""
    constants = (n.value for code in sources for n in parsed(code) if isinstance(n, ast.Constant))
    names = [text for text in _texts([*constants, values]) if text.endswith(_READ_NATIVELY)]
    return {os.path.join(base, name) for name in names for base in ("", folder)}


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def unlisted(reads: Iterable[str], known: Iterable[str]) -> list[str]:
    """Returns the real paths of the data among these, apart from known files and folders."""
    paths = {os.path.realpath(_source_of(path)) for path in reads if os.path.isfile(path)}
    if not paths:
        return []
    paths -= set(map(os.path.realpath, list(_written)))
    places = [*map(os.path.realpath, known), *_places_without_data()]
    return sorted(
        path
        for path in paths
        if not (any(map(Path(path).is_relative_to, places)) or _is_configuration(Path(path)))
    )


def _source_of(path: str) -> str:
    with suppress(ValueError):
        return importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    return path


def _places_without_data() -> list[str]:
    caches = filter(None, map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")))
    python = [sysconfig.get_path("stdlib"), f"{sys.prefix}/share", f"{sys.prefix}/ssl"]
    places: list[str | Path] = [
        *_SYSTEM,
        *caches,
        *python,
        *package_folders(),
        Path(__file__).parents[2],
    ]
    return [os.path.realpath(place) for place in places]


def _is_configuration(path: Path) -> bool:
    """Credentials and caches lie in such places, and should not be copied to a store."""
    home = Path.home().resolve()
    in_home = path.relative_to(home).parts[0] if path.is_relative_to(home) else ""
    is_metadata = path.parent.suffix in (".dist-info", ".egg-info")
    return in_home.startswith(".") or path.name == ".env" or is_metadata
