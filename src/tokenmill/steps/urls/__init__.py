"""Drops documents by their URLs, as datatrove's filter does for FineWeb."""

import importlib.metadata
import threading
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import webencodings
from pydantic import Field, model_validator

from tokenmill.corpus.attributes import as_attribute, as_published
from tokenmill.corpus.batch import DocumentBatch, column_of
from tokenmill.corpus.texts import Texts
from tokenmill.dataset.hashing import key
from tokenmill.display import listed
from tokenmill.errors import UsageError, require_extra
from tokenmill.settings import Location, Positive, Text
from tokenmill.steps.step import Decision, FetchFile, Measures, Step, StepFile
from tokenmill.storage import urls

if TYPE_CHECKING:
    from tokenmill.steps.urls.blocklist import Blocklist

LISTS = ("domains", "urls", "words", "soft_words", "substrings")
# A verdict is 0, or the number from 1 of the first of these that holds.
_RULES = {
    "domain": "Its domain is listed.",
    "subdomain": "Its host is listed.",
    "url": "Its URL is listed.",
    "word": "Its URL has a listed word.",
    "soft_words": "Its URL has too many of the soft words.",
    "substring": "Its URL holds a listed substring.",
}
_loading = threading.Lock()

_List = Location | Annotated[list[Text], Field(max_length=100_000)] | None


class BlockUrls(Step):
    """Drops documents by their URLs. Each key takes a list, or a file with one on each line."""

    name = "block_urls"
    meaning = "The document's URL is on a blocklist."

    domains: _List = None
    """Registered domains, which block all their hosts, or single hosts."""
    urls: _List = None
    """Whole URLs."""
    words: _List = None
    """Words, of which one in a URL blocks it."""
    soft_words: _List = None
    """Words, of which `min_soft_words` different ones block it."""
    substrings: _List = None
    """What a URL must not hold, once it is in lower case and has only letters and digits."""
    min_soft_words: Positive = 2
    """How many soft words block a URL."""
    field: Text = "url"
    """The field that holds the URL."""

    @model_validator(mode="after")
    def _has_a_list(self) -> Self:
        if not self._lists():
            raise ValueError(f"give at least one of {listed(LISTS)}")
        return self

    def _lists(self) -> dict[str, str | list[str]]:
        return {name: getattr(self, name) for name in LISTS if getattr(self, name) is not None}

    @property
    def needs_only_the_url(self) -> bool:
        return not self.conditions()

    def settings(self) -> dict[str, Any]:
        """A list names what was dropped, so only its length is published."""
        shown = {
            name: urls.split(own)[1] if isinstance(own, str) else len(own)
            for name, own in self._lists().items()
        }
        return super().settings() | shown

    def find_file(self, fetch: FetchFile) -> StepFile:
        require_extra("web", "tldextract", "ahocorasick_rs")
        files = {
            name: {"": fetch(own) if isinstance(own, str) else StepFile.of("\n".join(own).encode())}
            for name, own in self._lists().items()
        }
        for name, own in files.items():
            _text_of(name, own[""])
        hashes = {name: own[""].sha256 for name, own in files.items()}
        # Its list of public suffixes says what a registered domain is.
        imports = {"tldextract": importlib.metadata.version("tldextract")}
        return StepFile(key(hashes), listed=files, imports=imports)

    def reads(self) -> list[str]:
        return [column_of(self.field)]

    def writes(self) -> list[str]:
        return ["verdict"]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        column = as_published(as_attribute(batch[column_of(self.field)]))
        return {"verdict": self.verdicts(column, file)}

    def verdicts(self, found: pa.Array, file: StepFile | None) -> np.ndarray:
        assert file
        texts = found.cast(pa.large_string()).fill_null("").view(pa.large_binary())
        return _blocklist(file).verdicts(texts, self.min_soft_words)

    def blocks(self, url: str, file: StepFile | None) -> bool:
        return bool(self.verdicts(pa.array([url], pa.large_string()), file)[0])

    def decide(self, measures: DocumentBatch) -> Decision:
        verdicts, rules = np.asarray(measures["verdict"]), list(_RULES)
        drops = {row: rules[verdicts[row] - 1] for row in np.flatnonzero(verdicts).tolist()}
        return Decision(drops, lambda row: _RULES[drops[row]])


_loaded: "dict[str, Blocklist]" = {}
_MAX_LOADED = 4


def _blocklist(file: StepFile) -> "Blocklist":
    """Returns this process's one copy of some lists."""
    from tokenmill.steps.urls.blocklist import Blocklist  # It loads Numba.

    with _loading:
        if file.sha256 not in _loaded:
            if len(_loaded) == _MAX_LOADED:
                del _loaded[next(iter(_loaded))]
            _loaded[file.sha256] = Blocklist(
                *(_entries(name, file.listed.get(name, {}).get("")) for name in LISTS)
            )
        return _loaded[file.sha256]


def _text_of(name: str, file: StepFile) -> str:
    with file.open() as content:
        data = content.read()
    try:
        if "\0" not in (text := webencodings.decode(data, "utf-8", "strict")[0]):
            return str(text)
    except UnicodeError:
        pass
    raise UsageError(f"the file for `{name}` is not UTF-8 text. Unpack it, or save it as that.")


def _entries(name: str, file: StepFile | None) -> Texts:
    """Returns a list's lines, without blank ones and comments."""
    text = _text_of(name, file).replace("\r", "\n") if file else ""
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
    lines = pc.utf8_trim_whitespace(lines)
    is_entry = pc.and_not(pc.not_equal(lines, ""), pc.starts_with(lines, "#"))
    return lines.filter(is_entry).view(pa.large_binary())
