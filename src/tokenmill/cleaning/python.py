"""Calls the user's own function on each document."""

import importlib.util
import json
import sys
import threading
import traceback
import types
from collections.abc import Callable
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, JsonValue, ValidationInfo, field_validator

from tokenmill import storage
from tokenmill.cleaning.step import CleaningStep, FetchFile, Judgement, StepFailure, StepFile
from tokenmill.display import quoted
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import encode_fields
from tokenmill.documents.texts import with_replaced
from tokenmill.errors import MissingError, UsageError
from tokenmill.settings import Text, checked_location
from tokenmill.storage import access

_MOST_CODE_BYTES = 10**7
_importing = threading.RLock()


class Document(NamedTuple):
    """What the function is given."""

    text: str
    fields: dict[str, Any]


class Python(CleaningStep):
    """Calls a function that returns True to keep a document, False to drop it, or its new text."""

    name = "python"
    meaning = "Your function returned False, or left no text."
    is_slow = True

    call: Text
    """The function, as clean.py:tidy for a file, or as package.module:tidy if it is installed."""
    fields: list[Text] = Field(default=[])
    """The fields that it finds in document.fields."""
    args: dict[str, JsonValue] = Field(default={})
    """Its keyword arguments."""
    version: int | Text | None = None
    """Change this to run it again, after a change to something that its file imports or reads."""

    @field_validator("call")
    @classmethod
    def _place_and_name(cls, call: str, info: ValidationInfo) -> str:
        place, _, function = call.rpartition(":")
        if function.isidentifier() and place.endswith(".py"):
            return f"{checked_location(place, info)}:{function}"
        if not (function.isidentifier() and all(map(str.isidentifier, place.split(".")))):
            raise ValueError("write it as clean.py:tidy, or as package.module:tidy")
        return call

    @property
    def place(self) -> str:
        """This is the location of its file, or the name of its module."""
        return self.call.rpartition(":")[0]

    @property
    def title(self) -> str:
        return f"python:{self.call.rpartition(':')[2]}"

    def wanted_fields(self) -> list[str]:
        return self.fields

    def published_settings(self) -> dict[str, Any]:
        return super().published_settings() | {"call": self.call.rpartition("/")[2]}

    def find_file(self, fetch: FetchFile) -> StepFile:
        access.require_code(self.place)
        file = StepFile.of(self._read_code())
        function = self._function(file)
        try:
            signature(function).bind(Document("", {}), **self.args)
        except TypeError as error:
            raise UsageError(f"its function cannot take a document and args: {error}.") from None
        return file

    def _read_code(self) -> bytes:
        if self.place.endswith(".py"):
            try:
                return storage.read_small(self.place, _MOST_CODE_BYTES, "Python file")
            except MissingError as error:
                raise UsageError(str(error)) from None
        try:
            found = importlib.util.find_spec(self.place)
        except ImportError:
            found = None
        if not (found and found.origin and found.has_location):
            raise UsageError(
                f"no module {quoted(self.place)} with a file is installed. Install it, or name a "
                "file that ends in .py."
            )
        return Path(found.origin).read_bytes()

    def _function(self, file: StepFile) -> Callable[..., Any]:
        name, function_name = f"tokenmill_step_{file.sha256}", self.call.rpartition(":")[2]
        with _importing:
            if name not in sys.modules:
                self._run_module(name, file)
        function = getattr(sys.modules[name], function_name, None)
        if not callable(function):
            raise UsageError(f"{self.place} has no function {quoted(function_name)}.")
        return function  # type: ignore[no-any-return]

    def _run_module(self, name: str, file: StepFile) -> None:
        """Runs the very bytes that were hashed, so a worker needs no copy and has no stale one."""
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = self.place
        try:
            if not self.place.endswith(".py"):
                found = importlib.util.find_spec(self.place)
                module.__file__ = found.origin if found else self.place
                module.__package__ = found.parent if found else self.place.rpartition(".")[0]
            exec(compile(file.content, f"<{name}>", "exec", dont_inherit=True), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if not isinstance(error, Exception | SystemExit):
                raise
            raise UsageError(f"loading it {self._describe(error, file)}") from None

    def _describe(self, error: BaseException, file: StepFile) -> str:
        """Says what was raised, and at which line of the user's file."""
        own = f"<tokenmill_step_{file.sha256}>"
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == own]
        message = str(error)
        if isinstance(error, SyntaxError) and error.filename == own and error.lineno:
            lines, message = [error.lineno], error.msg
        where = f" at {self.place}, line {lines[-1]}" if lines else ""
        code = b"".join(file.content.splitlines()[lines[-1] - 1 : lines[-1]]) if lines else b""
        shown = f", in {quoted(code.decode(errors='replace').strip())}" if code else ""
        return f"raised {type(error).__name__}{where}{shown}: {message[:500]}"

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        assert file
        function, drops, changes = self._function(file), {}, {}
        # The function gets copies, so what it does to them cannot reach another document.
        fields = json.loads(encode_fields({name: batch.fields[name] for name in self.fields}))
        arguments = json.dumps(self.args)
        for row, text in enumerate(batch.texts.to_pylist()):
            document = Document(text.decode(), {name: fields[name][row] for name in fields})
            try:
                result = function(document, **json.loads(arguments))
            except (Exception, SystemExit) as error:
                raise StepFailure(row, f"it {self._describe(error, file)}") from None
            if isinstance(result, str):
                changes[row] = result.encode(errors="surrogatepass")
            elif not isinstance(result, bool | np.bool_):
                cause = f"it returned {repr(result)[:80]}. Return True, False or the new text."
                raise StepFailure(row, cause)
            elif not result:
                drops[row] = ""
        return Judgement(drops, with_replaced(batch.texts, changes) if changes else None)
