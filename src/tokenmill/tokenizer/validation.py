"""Checks a tokenizer's special tokens against its file and against the recipe."""

from collections.abc import Iterator

from tokenmill.dataset.roles import Framing
from tokenmill.display import listed, quoted
from tokenmill.errors import DatasetError, InputError
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.settings import TokenizerSettings
from tokenmill.tokenizer.spec import spec_of


def _fit_for_roles(tokenizer: Tokenizer) -> dict[str, int]:
    """Returns the ids of the special tokens, and of a pad that is ordinary text and only a pad."""
    spec, spellings = spec_of(tokenizer.file), tokenizer.special_tokens.spellings
    pad = spellings.get("pad")
    if pad and list(spellings.values()).count(pad) == 1 and spec.is_ordinary(pad):
        return spec.special | {pad: spec.vocabulary[pad]}
    return spec.special


def misplaced_roles(tokenizer: Tokenizer) -> Iterator[str]:
    """Yields a clause for each role whose id or spelling is not the one in the tokenizer's file."""
    special = _fit_for_roles(tokenizer)
    for role, number in tokenizer.special_tokens.ids.items():
        spelling = tokenizer.special_tokens.spellings[role]
        if spelling not in special:
            yield f"{role} is declared as {quoted(spelling)}, which is not a special token"
        elif (found := special[spelling]) != number:
            yield f"{role} is declared as id {number}, but {quoted(spelling)} is {found}"


def _differences_from_recipe(tokenizer: Tokenizer, settings: "TokenizerSettings") -> Iterator[str]:
    """Yields a clause for each special token that is not as the recipe describes it."""
    special = _fit_for_roles(tokenizer)
    for role, spelling in settings.spellings.items():
        if tokenizer.special_tokens.spellings.get(role) != spelling:
            yield f"{role} is not spelled {quoted(spelling)}"
    for number, token in enumerate([*settings.spellings.values(), *settings.extra_special_tokens]):
        if token not in special:
            yield f"{quoted(token)} is not a special token"
        elif not settings.load and number < len(settings.spellings) and special[token] != number:
            yield f"{quoted(token)} has id {special[token]}, not {number}"


def check_tokenizer(tokenizer: Tokenizer, settings: "TokenizerSettings", framing: Framing) -> None:
    """Raises unless the tokenizer agrees with its file, the recipe and the framing."""
    if problems := [*misplaced_roles(tokenizer), *_differences_from_recipe(tokenizer, settings)]:
        raise DatasetError(
            f"The tokenizer's special tokens are wrong: {'; '.join(problems)}. "
            "Build again with --retrain."
        )
    _require_framing_roles(tokenizer, framing)
    _require_as_expected(tokenizer, settings)


def _require_framing_roles(tokenizer: Tokenizer, framing: Framing) -> None:
    ids = tokenizer.special_tokens.ids
    for needed in ("bos", "eos"):
        if needed in framing and needed not in ids:
            raise InputError(
                f"Framing {quoted(framing)} needs the role {needed}, which the tokenizer lacks "
                f"(its roles: {listed(ids)}). Name a token for it under "
                "tokenizer.special_tokens, or choose another framing."
            )


def _require_as_expected(tokenizer: Tokenizer, settings: "TokenizerSettings") -> None:
    """Checks the ids and the hash that the recipe pins under `tokenizer.expect`."""
    ids = tokenizer.special_tokens.ids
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
