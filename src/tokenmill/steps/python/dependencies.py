"""Finds the modules and the files that a user's code depends on, so none changes unseen."""

import ast
import functools
import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.dataset.hashing import key, sha256

_NOT_FOLLOWED = {*sys.stdlib_module_names, "__main__", "tokenmill"}


class Imports(NamedTuple):
    states: dict[str, str]  # An installed package has its version, and any other module its hash.
    sources: dict[str, bytes]  # The other modules' files, by their real paths.


def imports_of(code: bytes, module: str | None, package: str) -> Imports:
    """Follows the user's own modules to the end, wherever in them an import stands."""
    found = Imports({}, {})
    names = [*_imported_names(code, package), *filter(None, [module])]
    while names:
        for spec in _specs_on_the_way_to(names.pop()):
            if spec.name in found.states or not (spec.origin and spec.has_location):
                continue
            if version := _installed_version(spec.name.partition(".")[0], spec.origin):
                found.states[spec.name.partition(".")[0]] = version
                break
            with suppress(OSError):
                source = Path(spec.origin).read_bytes()
                found.sources[os.path.realpath(spec.origin)] = source
                found.states[spec.name] = sha256(source)
                names += _imported_names(source, spec.parent or "")
    return found


def forget_modules(paths: set[str]) -> None:
    """Makes the next import of these files read them again."""
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        is_followed = name.partition(".")[0] not in _NOT_FOLLOWED
        if is_followed and isinstance(path, str) and os.path.realpath(path) in paths:
            del sys.modules[name]
    for path in paths:
        # Compiled code counts as fresh if its source has the same size and second.
        with suppress(OSError):
            if path.endswith(".py"):
                os.unlink(importlib.util.cache_from_source(path))
    importlib.invalidate_caches()


def parsed(code: bytes) -> Iterator[ast.AST]:
    """Yields every node of some code, or none if it is not Python."""
    with suppress(SyntaxError, ValueError):
        yield from ast.walk(ast.parse(code))


def _imported_names(code: bytes, package: str) -> Iterator[str]:
    for node in parsed(code):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _specs_on_the_way_to(name: str) -> Iterator[ModuleSpec]:
    """Yields a module's packages and then the module, as far as they exist, and runs none."""
    top, *parts = name.split(".")
    with suppress(ImportError, ValueError, KeyError):
        spec = None if top in _NOT_FOLLOWED else importlib.util.find_spec(top)
        while spec:
            yield spec
            folders = spec.submodule_search_locations
            if not (parts and folders):
                return
            spec = PathFinder.find_spec(f"{spec.name}.{parts.pop(0)}", list(folders))


@functools.cache
def package_folders() -> list[str]:
    paths = sysconfig.get_paths()
    folders = [paths["purelib"], paths["platlib"], site.getusersitepackages()]
    return [os.path.realpath(folder) for folder in (*folders, *site.getsitepackages())]


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _installed_version(top: str, origin: str) -> str:
    if not any(Path(origin).resolve().is_relative_to(folder) for folder in package_folders()):
        return ""
    versions = []
    for name in sorted(set(_distributions().get(top, ()))):
        package = importlib.metadata.distribution(name)
        versions.append(f"{name} {package.version}")
        if package.read_text("direct_url.json"):  # Such a package can change and keep its number.
            code = [file for file in package.files or () if file.suffix == ".py" and file.hash]
            versions.append(key(sorted(file.hash.value for file in code if file.hash)))
    return ", ".join(versions)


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
