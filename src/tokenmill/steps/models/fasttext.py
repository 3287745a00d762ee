"""Loads fastText classifiers, and scores batches of text without the GIL."""

import difflib
import functools
import re
import shutil
import struct
import tempfile
import threading
from collections.abc import Collection, Iterable
from typing import Any

from msgspec import structs

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError, require_extra
from tokenmill.steps.step import StepFile

LABEL = "__label__"
_NOT_A_CLASSIFIER = "its model is not a fastText classifier."
# A file starts with a magic number, its settings, and the counts of its words and its labels.
_HEADER = struct.Struct("<i32xi28xii16x")
_MAGIC, _SUPERVISED = 793712314, 3
_ENTRY = rb"([^\0]*)\0.{9}"  # A word, its count and its kind.
_READ_BYTES = 1 << 20
_MAX_LOADED = 4
_loaded: dict[str, Any] = {}
_loading = threading.Lock()


def labels_of(file: StepFile) -> list[str]:
    """Reads the labels from a file's start, so that the flow need not hold the model."""
    with file.open() as content:
        data = content.read(_READ_BYTES)
        magic, kind, words, labels = _HEADER.unpack(data[: _HEADER.size].ljust(_HEADER.size))
        if (magic, kind) != (_MAGIC, _SUPERVISED) or words < 0 or labels < 1:
            raise UsageError(_NOT_A_CLASSIFIER)
        entry = _ENTRY.replace(b"(", b"(?:")
        dictionary = re.compile(b"(?s)(?:%s){%d}+((?:%s){%d}+)" % (entry, words, entry, labels))
        while not (found := dictionary.match(data, _HEADER.size)):
            if not (more := content.read(len(data))):
                raise UsageError(_NOT_A_CLASSIFIER)
            data += more
    names = re.findall(_ENTRY, found[1], re.DOTALL)
    return [name.decode(errors="replace").removeprefix(LABEL) for name in names]


def require_labels(wanted: Iterable[str], labels: Collection[str]) -> None:
    for label in (name.removeprefix(LABEL) for name in wanted):
        if label not in labels:
            by_case = [name for name in labels if name.lower() == label.lower()]
            near = by_case or difflib.get_close_matches(label.lower(), labels, 3) or sorted(labels)
            raise UsageError(f"its model has no label {quoted(label)}. Try {listed(near)}.")


def with_memory(file: StepFile) -> StepFile:
    return structs.replace(file, memory=file.size)


def _load(file: StepFile) -> Any:
    """Returns the one copy of a model that this process holds."""
    require_extra("language", "fasttext_new")
    import fasttext_new

    with _loading:
        if file.sha256 not in _loaded:
            with file.open() as content, tempfile.NamedTemporaryFile() as copy:
                shutil.copyfileobj(content, copy)
                copy.flush()
                try:
                    model = fasttext_new.load_model(copy.name)
                except ValueError:
                    raise UsageError("A step's fastText model is cut off. Get it again.") from None
            if len(_loaded) == _MAX_LOADED:
                del _loaded[next(iter(_loaded))]
            _loaded[file.sha256] = model
        return _loaded[file.sha256]


def scores(file: StepFile, texts: list[str], least: float = 0.0) -> list[dict[str, float]]:
    """Returns each text's labels with their scores, from the likeliest."""
    lines = [text.replace("\n", " ") for text in texts]
    labels, values = _load(file).predict_batch(lines, k=-1, threshold=least, threads=1)
    plain = functools.cache(lambda name: name.removeprefix(LABEL))
    pairs = zip(labels, values, strict=True)
    return [dict(zip(map(plain, names), own.tolist(), strict=True)) for names, own in pairs]
