"""Finds keys and tokens by their form. It never asks a provider whether one is real.

detect-secrets gives most providers' patterns. They only show that a line has a secret, so they are
widened here to all of it, and run by RE2 in linear time.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tokenmill.corpus.texts import Texts, match_spans

# Its other detectors need look-behind, match ordinary words, or find only a key's first line.
_DETECTORS = (
    "AzureStorageKey Discord GitHubToken GitLabToken Mailchimp OpenAI PypiToken SendGrid Slack "
    "SquareOAuth Stripe TelegramBotToken"
)
_TOKENS = (
    r"\b(?:A3T[A-Z0-9]|ABIA|ACCA|AKIA|ASIA)[A-Z0-9]{16}\b",
    r"\b(?:hf|npm|gsk|r8)_[A-Za-z0-9]{30}",
    r"\bgithub_pat_\w{40}",
    r"\bAIza[\w-]{35}",
    r"\bsk-(?:(?:ant|proj|svcacct|or)-[\w-]{32}|[A-Za-z0-9]{32})",
    r"\beyJ[\w-]{8,}\.eyJ[\w-]{8,}\.",
)
_KEY_BODY = r"(?:[A-Za-z0-9+/=\s\\\"',]|(?:Proc-Type|DEK-Info|Version|Comment):[^\n\\]*)"
_PRIVATE_KEY = (
    rf"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:{_KEY_BODY}*-----END [A-Z0-9 ]*-----"
    r"|(?:(?:\r?\n|\\n)[A-Za-z0-9+/=]{40,})+)"
)
# In these, the group is the secret, and the rest stays.
_IN_A_URL = r"://[^\s:/@\"'<>]*:([^\s:/@\"'<>{}$\[\]()*]+)@"
_ASSIGNED = (
    r"(?i:(?:api|access|private|secret)[_-]?key|secret|token|passw(?:or)?d|bearer)"
    r"(?:[\"']?[ \t]*(?:=>|:=|[:=])[ \t]*[\"']?| )([\w+/-][\w+/.-]{15,}=*)"
)
_WITH_CONTEXT = re.compile(f"{_IN_A_URL}|AccountKey=(.*)|{_ASSIGNED}".encode())
_PLACEHOLDER = re.compile(rb"(?i)pass(wd|word)?|pwd?|secret|token|%s|x+|\.+")
_MIN_BITS_PER_CHARACTER = 3
_BEYOND_RE2 = re.compile(r"\(\?!\\w\)$|(?<=,)\d{4,}(?=})")  # Look-ahead, and a count over 1,000.


@functools.cache
def pattern() -> str:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    names, found = tuple(_DETECTORS.split()), list(_TOKENS)
    detectors: dict[str, Any] = get_mapping_from_secret_type_to_class()
    for _, detector in sorted(detectors.items()):
        for own in detector.denylist if detector.__name__.startswith(names) else ():
            flags = "i" if own.flags & re.IGNORECASE else ""
            found.append(rf"\b(?{flags}:{_BEYOND_RE2.sub('', own.pattern)})")
    return rf"{_PRIVATE_KEY}|(?:{'|'.join(found)})[\w-]*|{_IN_A_URL}|{_ASSIGNED}"


def secrets_in(texts: Texts) -> Iterator[tuple[int, int, int]]:
    """Yields the row, the first byte and the end of each secret, in order."""
    for row, start, stop in zip(
        *(own.tolist() for own in match_spans(texts, pattern())), strict=True
    ):
        match = texts[row].as_buffer()[start:stop].to_pybytes()
        if not (found := _WITH_CONTEXT.fullmatch(match)):
            if not match.startswith(b"-----") or re.search(rb"[A-Za-z0-9+/]{16}", match):
                yield row, start, stop
        elif _is_secret(found[group := found.lastindex or 0], is_in_a_url=group == 1):
            yield row, start + found.start(group), start + found.end(group)


def _is_secret(value: bytes, is_in_a_url: bool) -> bool:
    """Tells a random string from a name, such as self.config.token2 or MAX_TOKEN_LENGTH_32."""
    if is_in_a_url:
        return not _PLACEHOLDER.fullmatch(value)
    shares = [count / len(value) for count in Counter(value).values()]
    is_varied = -sum(share * math.log2(share) for share in shares) >= _MIN_BITS_PER_CHARACTER
    changes = len(re.findall(rb"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])", value))
    return is_varied and changes >= 3
