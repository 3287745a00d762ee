"""Replaces e-mail and IP addresses, each kind with one fixed text."""

import ipaddress
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import model_validator

from tokenmill.cleaning.step import CleaningStep, Judgement, StepFile
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import matching_rows, with_replaced
from tokenmill.settings import TextOrEmpty

# These are reserved for examples, and so belong to nobody.
_USUAL = {"email": "email@example.com", "ip": "192.0.2.1"}

# RE2 quickly finds the few documents that may have an address. It cannot look around a match, so
# Python's engine then searches those, with patterns whose matches have a bounded length.
_HINTS = {"email": r"@[\pL\pN]", "ip": r"\d\.\d+\.\d+\.\d|:[0-9A-Fa-f]*:"}
_PATTERNS = {
    "email": re.compile(
        r"(?<![A-Za-z0-9_%+-])[A-Za-z0-9_][A-Za-z0-9_.%+'-]{0,63}+@"
        r"(?:[^\W_][\w-]{0,62}+\.){1,8}(?:xn--[a-z0-9-]{2,59}|[A-Za-z]{2,24})(?![A-Za-z0-9])"
    ),
    "ip": re.compile(
        r"(?<![\w:])(?:[0-9A-Fa-f]{0,4}:){2,7}(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9A-Fa-f]{0,4})(?!\w)"
        r"|(?<!\w)(?<!\d\.)\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)",
        re.ASCII,
    ),
}


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    # With fewer parts, it is more likely code, such as a[1::2] or Face::add.
    return "." in text or len(list(filter(None, text.split(":")))) > 2


_CONFIRMATIONS: dict[str, Callable[[str], bool]] = {"email": bool, "ip": _is_ip_address}


class Redact(CleaningStep):
    """Replaces addresses. Give a list of the kinds, or what to put in the place of each."""

    name = "redact"
    meaning = "Removing its addresses left no text."
    edits_text = True
    short_form = list[Literal["email", "ip"]] | Literal["email", "ip"]

    email: TextOrEmpty | None = None
    """What replaces an e-mail address."""
    ip: TextOrEmpty | None = None
    """What replaces an IPv4 or IPv6 address."""

    @model_validator(mode="before")
    @classmethod
    def _from_kinds(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            kinds = [value] if isinstance(value, str) else value
            if not kinds or any(kind not in ("email", "ip") for kind in kinds):
                raise ValueError("list email, ip or both")
            return {kind: _USUAL[kind] for kind in kinds}
        return _USUAL if value in ({}, {"email": None, "ip": None}) else value

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        changes: dict[int, str] = {}
        notices: dict[int, list[str]] = {}

        def replace(row: int, kind: str, found: re.Match[str]) -> str:
            if not _CONFIRMATIONS[kind](found[0]):
                return found[0]
            notices.setdefault(row, []).append(f"redact:{kind}")
            return str(getattr(self, kind))

        for kind in self.model_dump(exclude_none=True):
            for row in matching_rows(batch.texts, _HINTS[kind]):
                text = changes[row] if row in changes else batch.texts[row].as_py().decode()
                changes[row] = _PATTERNS[kind].sub(partial(replace, row, kind), text)
        texts = with_replaced(batch.texts, {row: changes[row].encode() for row in notices})
        return Judgement(texts=texts if notices else None, notices=notices)
