"""Finds the modules that some code imports, and what tells one state of each from another."""

import ast
import functools
import importlib.metadata
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from tokenmill.format.hashing import key, sha256

_NOT_FOLLOWED = {*sys.stdlib_module_names, "__main__", "tokenmill"}


class Imports(NamedTuple):
    states: dict[str, str]  # An installed package has its version, and any other module its hash.
    sources: dict[str, bytes]  # These are the other modules' files, by their real paths.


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
