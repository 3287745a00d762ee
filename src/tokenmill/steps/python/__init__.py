"""Calls the user's own function on each document."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from inspect import signature
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from tokenmill.corpus.attributes import (
    attribute_column,
    attribute_of,
    attributes_among,
    checked_name,
)
from tokenmill.corpus.batch import TEXT, DocumentBatch, column_of, flags
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.texts import with_replaced
from tokenmill.display import counted, quoted
from tokenmill.errors import UsageError
from tokenmill.settings import Location, PathText, Positive, Text, checked_location
from tokenmill.steps.files import fetch_listed, local_copy
from tokenmill.steps.python.dependencies import named_models, watching_reads
from tokenmill.steps.python.loading import Loaded, UserCode
from tokenmill.steps.step import Decision, FetchFile, Measures, Step, StepFailure, StepFile
from tokenmill.storage import access, urls


class Document(NamedTuple):
    """What the function is given."""

    text: str
    fields: dict[str, Any]
    attributes: dict[str, Any]  # What the function puts here stays with the document.


class Python(Step):
    """Calls a function that returns True to keep a document, False to drop it, or its new text."""

    name = "python"
    holds_gil = True
    meaning = "Your function returned False, or left no text."
    has_any_attributes = True

    call: Annotated[PathText, Field(min_length=1)]
    """The function, as clean.py:tidy for a file, or as package.module:tidy if it is installed."""
    fields: list[Text] = Field(default=[])
    """The fields that it finds in document.fields."""
    args: dict[str, JsonValue] = Field(default={})
    """Its keyword arguments."""
    files: dict[Text, Location] = Field(default={})
    """The files and folders that it reads. An argument named like a key gets a copy's path."""
    batch_size: Positive | None = None
    """Call it with a list of up to this many documents. It then returns a list of results."""
    version: int | Text | None = None
    """Change this to run it again, after a change to a service or a database that it asks."""

    @field_validator("call")
    @classmethod
    def _place_and_name(cls, call: str, info: ValidationInfo) -> str:
        place, _, function = call.rpartition(":")
        if function.isidentifier() and place.endswith(".py"):
            return f"{checked_location(place, info)}:{function}"
        if not (function.isidentifier() and all(map(str.isidentifier, place.split(".")))):
            raise ValueError("write it as clean.py:tidy, or as package.module:tidy")
        return call

    @model_validator(mode="after")
    def _one_value_for_an_argument(self) -> Self:
        for name in self.files.keys() & self.args.keys():
            raise ValueError(f"{quoted(name)} is under both files and args. Keep one of them")
        return self

    @property
    def module(self) -> str:
        """The location of its file, or the name of its module."""
        return self.call.rpartition(":")[0]

    @property
    def plain_title(self) -> str:
        return f"python:{self.call.rpartition(':')[2]}"

    def reads(self) -> list[str]:
        return [TEXT, *map(column_of, dict.fromkeys(self.fields))]

    def writes(self) -> list[str]:
        return ["keep", "attributes", TEXT]

    def decide(self, measures: DocumentBatch) -> Decision:
        return Decision(dict.fromkeys(np.flatnonzero(~flags(measures["keep"])).tolist(), ""))

    def attributes_in(self, measures: DocumentBatch) -> Mapping[str, pa.Array]:
        rows = [json.loads(own or "{}") for own in measures["attributes"].to_pylist()]
        names = sorted({name for own in rows for name in own})
        return {name: attribute_of([own.get(name) for own in rows]) for name in names}

    def settings(self) -> dict[str, Any]:
        settings = super().settings() | {"call": self.call.rpartition("/")[2]}
        names = {key: urls.split(place.rstrip("/"))[1] for key, place in self.files.items()}
        return settings | ({"files": names} if names else {})

    def _code(self) -> UserCode:
        return UserCode(self.module, list(self.files.values()))

    def find_file(self, fetch: FetchFile) -> StepFile:
        access.require_code(self.module)
        code = self._code()
        listed = {key: fetch_listed(location, fetch) for key, location in self.files.items()}
        file = msgspec.structs.replace(StepFile.of(code.read()), listed=listed)
        loaded = code.as_it_is_now(file)
        function = self._function(loaded)
        paths = dict.fromkeys(self._paths_wanted(function), "")
        try:
            signature(function).bind(Document("", {}, {}), **self.args, **paths)
        except TypeError as error:
            raise UsageError(f"its function cannot take a document and args: {error}.") from None
        sources = [file.content, *loaded.imports.sources.values()]
        folder = os.path.dirname(loaded.module.__file__ or "")
        code.require_listed(file, loaded, named_models(sources, self.args, folder))
        return msgspec.structs.replace(file, imports=loaded.imports.states)

    def _function(self, loaded: Loaded) -> Callable[..., Any]:
        name = self.call.rpartition(":")[2]
        if not callable(function := getattr(loaded.module, name, None)):
            raise UsageError(f"{self.module} has no function {quoted(name)}.")
        return function  # type: ignore[no-any-return]

    def _paths_wanted(self, function: Callable[..., Any]) -> list[str]:
        parameters = list(signature(function).parameters.values())[1:]
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        names = {p.name for p in parameters}
        return [key for key in self.files if takes_any or key in names]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        assert file
        code = self._code()
        try:
            loaded = code.as_planned(file)
            function = self._function(loaded)
            paths = {key: local_copy(file.listed[key]) for key in self._paths_wanted(function)}
            with watching_reads() as opened:
                measures = self._call_on_each(batch, function, self.args | paths, file)
            code.require_listed(file, loaded, opened)
        except UsageError as error:
            raise UsageError(f"Step {self.title}: {error}") from None
        return measures

    def _call_on_each(
        self, batch: DocumentBatch, function: Callable[..., Any], args: object, file: StepFile
    ) -> Measures:
        keep, changes, written = np.ones(len(batch), bool), {}, list[str | None]()
        # The function gets copies, so what it does to them cannot reach another document.
        fields = {name: plain_values(batch[column_of(name)]) for name in self.fields}
        names = attributes_among(batch.column_names)
        columns = {name: plain_values(batch[attribute_column(name)]) for name in names}
        before = [
            {name: own[row] for name, own in columns.items() if own[row] is not None}
            for row in range(len(batch))
        ]
        documents = [
            Document(text.decode(), {name: fields[name][row] for name in fields}, dict(before[row]))
            for row, text in enumerate(batch[TEXT].to_pylist())
        ]
        for row, result in enumerate(self._results(documents, function, json.dumps(args), file)):
            written.append(_changed_attributes(before[row], documents[row].attributes, row))
            if isinstance(result, str):
                changes[row] = result.encode(errors="surrogatepass")
            elif isinstance(result, bool | np.bool_):
                keep[row] = result
            elif not (result is None and documents[row].attributes != before[row]):
                cause = f"it returned {repr(result)[:80]}. Return True, False or the new text."
                raise StepFailure(row, cause)
        attributes = pa.array(written, pa.large_string())
        return {"keep": keep, "attributes": attributes, TEXT: with_replaced(batch[TEXT], changes)}

    def _results(
        self, documents: list[Document], function: Callable[..., Any], args: str, file: StepFile
    ) -> Iterator[Any]:
        for row in range(0, len(documents), self.batch_size or 1):
            some = documents[row : row + (self.batch_size or 1)]
            try:
                found = function(some[:] if self.batch_size else some[0], **json.loads(args))
                if self.batch_size and isinstance(found, Iterable) and not isinstance(found, str):
                    found = list(found)
            except (Exception, SystemExit) as error:
                raise StepFailure(row, f"it {self._code().describe(error, file)}") from None
            if not self.batch_size or found is None:
                yield from [found] * len(some)
            elif isinstance(found, list) and len(found) == len(some):
                yield from found
            else:
                what = (
                    counted(len(found), "result") if isinstance(found, list) else repr(found)[:80]
                )
                cause = f"it returned {what} for a batch of {len(some):,}. Return one for each."
                raise StepFailure(row, cause)


def _changed_attributes(before: dict[str, Any], after: dict[Any, Any], row: int) -> str | None:
    """Returns what a function has written, as JSON."""
    changed = {}
    for name, value in after.items():
        value = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy or PyTorch.
        if not isinstance(value, bool | int | float | str | None):
            raise StepFailure(
                row,
                f"it sets the attribute {quoted(str(name))} to a {type(value).__name__}. "
                "Give a number, a flag, a text or None.",
            )
        if value is not None and (type(value), value) != (type(before.get(name)), before.get(name)):
            try:
                changed[checked_name(str(name))] = value
            except ValueError as error:
                raise StepFailure(row, f"{error}.") from None
    return json.dumps(changed) if changed else None
