"""Runs a step's module, and runs it again once something that it depends on has changed."""

import importlib.util
import os
import sys
import threading
import traceback
import types
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

from tokenmill import storage
from tokenmill.display import listed, quoted
from tokenmill.errors import MissingError, UsageError
from tokenmill.steps.files import folder_of_copies
from tokenmill.steps.python import dependencies
from tokenmill.steps.python.dependencies import Imports, forget_modules, imports_of
from tokenmill.steps.step import StepFile

_MAX_CODE_BYTES = 10**7
_loading = threading.RLock()


class Loaded(NamedTuple):
    module: types.ModuleType
    imports: Imports
    listed: dict[str, dict[str, str]]


_loaded: dict[tuple[str, str], Loaded] = {}


class UserCode(NamedTuple):
    place: str  # The location of its file, or the name of its module.
    listed: list[str]  # The locations under `files`.

    @property
    def _is_file(self) -> bool:
        return self.place.endswith(".py")

    def _module_spec(self) -> ModuleSpec | None:
        try:
            return importlib.util.find_spec(self.place)
        except ImportError:
            return None

    def read(self) -> bytes:
        if self._is_file:
            try:
                return storage.read_small(self.place, _MAX_CODE_BYTES, "Python file")
            except MissingError as error:
                raise UsageError(str(error)) from None
        found = self._module_spec()
        if not (found and found.origin and found.has_location):
            raise UsageError(
                f"no module {quoted(self.place)} with a file is installed. Install it, or name a "
                "file that ends in .py."
            )
        return Path(found.origin).read_bytes()

    def as_it_is_now(self, file: StepFile) -> Loaded:
        with _loading:
            return self._load(file, self._imports(file).states)

    def as_planned(self, file: StepFile) -> Loaded:
        """Returns the module in the state that the build's keys stand for."""
        with _loading:
            loaded = self._load(file, file.imports)
        if differing := dict(loaded.imports.states.items() ^ file.imports.items()):
            raise UsageError(
                f"it imports {listed(sorted(differing))}, which is not the same on this worker "
                "as where the build began. Install the same on both, and build again."
            )
        return loaded

    def _load(self, file: StepFile, states: dict[str, str]) -> Loaded:
        loaded = _loaded.get((self.place, file.sha256))
        if loaded and (loaded.imports.states, loaded.listed) == (states, file.listed_hashes()):
            return loaded
        forget_modules({*self._imports(file).sources, *map(os.path.realpath, self.listed)})
        with dependencies.watching_reads() as opened:
            module = self._run(file)
        # Running it may have added a folder to the import path.
        loaded = Loaded(module, self._imports(file), file.listed_hashes())
        self.require_listed(file, loaded, opened)
        _loaded[self.place, file.sha256] = loaded
        return loaded

    def _file_and_package(self) -> tuple[str, str]:
        if self._is_file:
            return self.place, ""
        found = self._module_spec()
        if found and found.origin:
            return found.origin, found.parent or ""
        return self.place, self.place.rpartition(".")[0]

    def _imports(self, file: StepFile) -> Imports:
        module = None if self._is_file else self.place
        return imports_of(file.content, module, self._file_and_package()[1])

    def _run(self, file: StepFile) -> types.ModuleType:
        """Runs the very bytes that were hashed, so a worker needs no copy and has no stale one."""
        name = _module_name(file)
        module = sys.modules[name] = types.ModuleType(name)
        try:
            module.__file__, module.__package__ = self._file_and_package()
            exec(compile(file.content, f"<{name}>", "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if not isinstance(error, Exception | SystemExit):
                raise
            raise UsageError(f"loading it {self.describe(error, file)}") from None
        return module

    def require_listed(self, file: StepFile, loaded: Loaded, opened: Iterable[str]) -> None:
        """Refuses code that has read a file whose changes no key would show."""
        known = [self.place, *self.listed, *loaded.imports.sources, folder_of_copies()]
        if unlisted := dependencies.unlisted(opened, known):
            with _loading:  # Code that keeps what it has read would not be seen to read it again.
                _loaded.pop((self.place, file.sha256), None)
                forget_modules(set(unlisted))
            raise UsageError(
                f"it reads {', '.join(unlisted[:5])}, so a change there would go unseen. List it "
                f"in the step, as in `files: {{data: {os.path.basename(unlisted[0])}}}`, with its "
                "path from the recipe's folder."
            )

    def describe(self, error: BaseException, file: StepFile) -> str:
        """Says what was raised, and at which line of the user's file."""
        own = f"<{_module_name(file)}>"
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == own]
        message = str(error)
        if isinstance(error, SyntaxError) and error.filename == own and error.lineno:
            lines, message = [error.lineno], error.msg
        where = f" at {self.place}, line {lines[-1]}" if lines else ""
        code = b"".join(file.content.splitlines()[lines[-1] - 1 : lines[-1]]) if lines else b""
        shown = f", in {quoted(code.decode(errors='replace').strip())}" if code else ""
        return f"raised {type(error).__name__}{where}{shown}: {message[:500]}"


def _module_name(file: StepFile) -> str:
    return f"tokenmill_step_{file.sha256}"
