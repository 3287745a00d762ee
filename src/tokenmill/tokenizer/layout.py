"""Checks a tokenizer's special tokens against its file and against the recipe."""

from collections.abc import Iterator

from tokenmill.display import listed, quoted
from tokenmill.errors import DatasetError, InputError
from tokenmill.format.roles import Framing
from tokenmill.recipe import TokenizerSettings
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of


def misplaced_roles(tokenizer: Tokenizer) -> Iterator[str]:
    """Two roles can pass with one id only if they were declared with one spelling."""
    special = spec_of(tokenizer.file).special
    for role, number in tokenizer.special_tokens.ids.items():
        spelling = tokenizer.special_tokens.spellings[role]
        if spelling not in special:
            yield f"{role} is declared as {quoted(spelling)}, which is not a special token"
        elif (found := special[spelling]) != number:
            yield f"{role} is declared as id {number}, but {quoted(spelling)} is {found}"


def _departures(tokenizer: Tokenizer, settings: TokenizerSettings) -> Iterator[str]:
    special = spec_of(tokenizer.file).special
    for role, spelling in settings.spellings.items():
        if tokenizer.special_tokens.spellings.get(role) != spelling:
            yield f"{role} is not spelled {quoted(spelling)}"
    for number, token in enumerate([*settings.spellings.values(), *settings.extra_special_tokens]):
        if token not in special:
            yield f"{quoted(token)} is not a special token"
        elif not settings.load and special[token] != number:
            yield f"{quoted(token)} has id {special[token]}, not {number}"


def check_layout(tokenizer: Tokenizer, settings: TokenizerSettings, framing: Framing) -> None:
    if problems := [*misplaced_roles(tokenizer), *_departures(tokenizer, settings)]:
        raise DatasetError(
            f"The tokenizer's special tokens are wrong: {'; '.join(problems)}. "
            "Build again with --retrain."
        )
    ids = tokenizer.special_tokens.ids
    for needed in ("bos", "eos"):
        if needed in framing and needed not in ids:
            raise InputError(
                f"Framing {quoted(framing)} needs the role {needed}, which the tokenizer lacks "
                f"(its roles: {listed(ids)}). Name a token for it under "
                "tokenizer.special_tokens, or choose another framing."
            )
    remedy = "Check that this is the right tokenizer, or change tokenizer.expect."
    for role, number in settings.expect.special_token_ids.items():
        if ids.get(role) != number:
            found = f"has it at id {ids[role]}" if role in ids else "lacks that role"
            raise InputError(
                f"The recipe expects {role} at id {number}, but the tokenizer {found}. {remedy}"
            )
    if settings.expect.sha256 not in (None, tokenizer.sha256, tokenizer.original_sha256):
        raise InputError(
            f"The recipe expects a tokenizer with the SHA-256 {settings.expect.sha256}, but it has "
            f"{tokenizer.original_sha256 or tokenizer.sha256}. {remedy}"
        )
