"""Replaces addresses that can lead to a person, and secrets, each kind with one fixed text."""

import ipaddress
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from tokenmill.corpus.attributes import as_published
from tokenmill.corpus.batch import TEXT, DocumentBatch
from tokenmill.corpus.texts import Texts, matching_rows, texts_of, with_replaced
from tokenmill.settings import TextOrEmpty
from tokenmill.steps.secrets import pattern, secrets_in
from tokenmill.steps.step import NOTICES, FetchFile, Measures, Step, StepFile

# These are reserved for examples, and so belong to nobody.
_ADDRESSES = {"email": "email@example.com", "ip": "192.0.2.1"}
_USUAL = {"secrets": "<SECRET>", **_ADDRESSES}  # A password in a URL looks like an e-mail address.
_Kind = Literal["email", "ip", "secrets"]

# RE2 quickly finds the few documents that may have an address. It cannot look around a match, so
# Python's engine then searches those, with patterns whose matches have a bounded length.
_HINTS = {"email": r"(?:@|%40)[\pL\pN]", "ip": r"\d\.\d+\.\d+\.\d|[23][0-9A-Fa-f]{3}:[0-9A-Fa-f]*:"}
# Latin, Greek and Cyrillic. In a script without spaces, a name cannot be told from the sentence.
_LETTER = r"A-Za-z0-9_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0300-\u052f\u1e00-\u1fff"
# An escape ends a word, as a space does: \n in a string literal, or %20 in a URL.
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-F]{2})"
_PATTERNS = {
    "email": re.compile(
        rf"(?:(?<![{_LETTER}])(?!(?<=\\)[nrt]|(?<=%)[0-9A-F]{{2}})|{_AFTER_ESCAPE})"
        rf"(?P<name>[{_LETTER}](?:[{_LETTER}.+'-]|%2B){{0,63}}+)(?:@|%40)"
        r"(?P<host>(?:[^\W_][\w-]{0,62}+\.){1,8}"
        r"(?:xn--[a-z0-9-]{2,59}|[A-Za-z]{2,24}|[\u0430-\u044f]{2,6}))(?![A-Za-z0-9])"
    ),
    "ip": re.compile(
        rf"(?:(?<![A-Za-z0-9])|{_AFTER_ESCAPE})"
        # An IPv6 address in public use starts with 2 or 3. A local one is matched so that no part
        # of it is. A port or a colon may follow either.
        r"(?:(?i:[23][0-9a-f]{3}|f(?:[cd][0-9a-f]|e[89ab]|f0)[0-9a-f])(?::[0-9A-Fa-f]{0,4}){1,7}:"
        r"(?:\d{1,3}(?:\.\d{1,3}){3}|\w{0,20})"
        r"|(?:::ffff:|(?<!\d\.))\d{1,3}(?:\.\d{1,3}){3}(?![A-Za-z0-9]|\.\d))",
        re.ASCII,
    ),
}
# These end the names of files, such as logo@2x.png and getty@tty1.service, and no domain.
_FILE_SUFFIX = re.compile(
    r".*\.(?:png|jpe?g|gif|svg|webp|avif|ico|bmp|tiff?|css|m?js|json|service|socket|timer|target)",
    re.IGNORECASE,
)
_BEFORE_A_VERSION = re.compile(
    r"(?:version\W{0,4}|\b(?:ver|v|release|section|chapter)\.? |§ ?"
    r"|\b(?:chrome|chromium|edg|firefox|opr|safari)/)$",
    re.IGNORECASE,
)
_PINS = ("==", "~=", "<=", ">=")
_NOBODYS_NETWORKS = [
    ipaddress.IPv4Network(network)
    for network in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),  # Private.
        *("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16"),  # This host, and its link.
        "224.0.0.0/3",  # Multicast, and masks.
    )
]


def _email_length(found: re.Match[str]) -> int:
    """Returns how much of a match is an address, which is 0 if it only looks like one."""
    is_code = found["name"] == "git" or found["host"].startswith("self.")
    return 0 if is_code or _FILE_SUFFIX.fullmatch(found["host"]) else len(found[0])


def _ip_length(found: re.Match[str]) -> int:
    if ":" in (text := found[0].removeprefix("::ffff:")):
        return _ipv6_length(text) if text[0] in "23" else 0
    parts = list(map(int, text.split(".")))
    if max(parts) > 255 or not any(parts[1:]):  # The latter is a network, or a version.
        return 0
    address = ipaddress.IPv4Address(bytes(parts))
    before = found.string[max(0, found.start() - 12) : found.start()]
    is_nobodys = any(address in network for network in _NOBODYS_NETWORKS)
    is_version = _BEFORE_A_VERSION.search(before) or (parts[0] < 10 and before.endswith(_PINS))
    return 0 if is_nobodys or is_version else len(found[0])


def _ipv6_length(text: str) -> int:
    # With fewer groups, it is a network's prefix, or code such as a[2000::2].
    while len(list(filter(None, text.split(":")))) > 2:
        try:
            ipaddress.IPv6Address(text)
            return len(text)
        except ValueError:
            text = text.rpartition(":")[0]
    return 0


_LENGTHS: dict[str, Callable[[re.Match[str]], int]] = {"email": _email_length, "ip": _ip_length}


class Redact(Step):
    """Replaces addresses and secrets. List the kinds, or say what to put in the place of each."""

    name = "redact"
    meaning = "Removing its addresses left no text."
    only_edits = True
    short_form = list[_Kind] | _Kind
    revision = 2

    email: TextOrEmpty | None = None
    """What replaces an e-mail address."""
    ip: TextOrEmpty | None = None
    """What replaces an IPv4 or IPv6 address."""
    secrets: TextOrEmpty | None = None
    """What replaces a key, a token, or a password in a URL."""

    @model_validator(mode="before")
    @classmethod
    def _from_kinds(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            kinds = [value] if isinstance(value, str) else value
            if not kinds or any(kind not in tuple(_USUAL) for kind in kinds):
                raise ValueError("list any of email, ip and secrets")
            return {kind: _USUAL[kind] for kind in kinds}
        is_empty = isinstance(value, dict) and all(
            kind in _USUAL and text is None for kind, text in value.items()
        )
        return _ADDRESSES if is_empty else value

    @property
    def kinds(self) -> list[str]:
        return [kind for kind in _USUAL if getattr(self, kind) is not None]

    def replace_kind(self, kind: str, text: str) -> tuple[str, int]:
        """Returns a text without what is of one kind, and how many it had."""
        if kind == "secrets":
            edits, counts = self._without_secrets(texts_of([text.encode(errors="replace")]))
            return edits[0].decode() if edits else text, counts[0]
        count = 0

        def replace(found: re.Match[str]) -> str:
            nonlocal count
            if not (length := _LENGTHS[kind](found)):
                return found[0]
            count += 1
            return str(getattr(self, kind)) + found[0][length:]

        return _PATTERNS[kind].sub(replace, text), count

    def _without_secrets(self, texts: Texts) -> tuple[dict[int, bytes], Counter[int]]:
        edits, counts = {}, Counter[int]()
        for row, spans in itertools.groupby(secrets_in(texts), lambda span: span[0]):
            text, edges = texts[row].as_py(), [0, *(at for span in spans for at in span[1:]), None]
            kept = [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
            edits[row], counts[row] = (self.secrets or "").encode().join(kept), len(kept) - 1
        return edits, counts

    def find_file(self, fetch: FetchFile) -> StepFile | None:
        return None if self.secrets is None else StepFile.of(pattern().encode())

    def writes(self) -> list[str]:
        return [TEXT]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        texts, changes = batch[TEXT], dict[int, str]()
        notices: list[list[str]] = [[] for _ in range(len(batch))]
        if self.secrets is not None:
            without, counts = self._without_secrets(texts)
            texts = with_replaced(texts, without)
            notices = [["redact:secrets"] * counts[row] for row in range(len(batch))]
        for kind in (kind for kind in self.kinds if kind in _ADDRESSES):
            for row in matching_rows(texts, _HINTS[kind]):
                text = changes[row] if row in changes else texts[row].as_py().decode()
                changes[row], count = self.replace_kind(kind, text)
                notices[row] += [f"redact:{kind}"] * count
        edits = {row: text.encode() for row, text in changes.items() if notices[row]}
        return {TEXT: with_replaced(texts, edits), NOTICES: notices}


def redactions_in(steps: Iterable[Step]) -> list[Redact]:
    return [step for step in steps if isinstance(step, Redact)]


def redacted(text: str, steps: Iterable[Redact]) -> str:
    """Applies a source's `redact` steps to what stands beside a document, such as its URL or id."""
    for step in steps:
        for kind in step.kinds:
            text = step.replace_kind(kind, text)[0]
    return text


def redacted_column(column: pa.Array, steps: Iterable[Redact]) -> pa.Array:
    """Returns an attribute, or a column of names, as it may be published."""
    column = as_published(column)
    for step in steps if column.type == pa.large_string() else ():
        texts = column.fill_null("").view(pa.large_binary())
        edited: Any = step.measure(pa.record_batch({TEXT: texts}), None)[TEXT]
        column = pc.if_else(column.is_valid(), edited.view(pa.large_string()), None)
    return column
