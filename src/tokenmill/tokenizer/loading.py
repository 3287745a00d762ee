"""Loads an existing tokenizer, finds its roles, and turns off settings that would corrupt data."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from tokenmill.errors import InputError
from tokenmill.format.hashing import sha256
from tokenmill.format.roles import ROLES, Role, spelling_rank
from tokenmill.recipe import TokenizerSettings
from tokenmill.tokenizer.files import CONFIGS, FILE
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

# BERT and its heirs have no bos or eos, and frame a text with these tokens instead.
_FALLBACK_KEYS = {"bos": "cls_token", "eos": "sep_token"}


def load(files: Mapping[str, bytes], settings: TokenizerSettings) -> Tokenizer:
    """Makes a tokenizer of a tokenizer.json and its config files, given by name."""
    original, where = files[FILE], settings.load or ""
    utf8, spec = _parse(original, where)
    config = _read_config(files, where)
    roles = _choose_roles(spec, config, settings)
    special = [*settings.spellings.values(), *settings.extra_special_tokens, *roles.values()]
    file = _corrected_file(spec, dict.fromkeys(special)) or utf8
    original_sha256 = None if file == original else sha256(original)
    max_length = settings.model_max_length or _declared_max_length(config)
    return Tokenizer(file, spec_of(file).roles(roles), max_length, original_sha256)


def _parse(file: bytes, where: str) -> tuple[bytes, TokenizerSpec]:
    """Returns a tokenizer.json in UTF-8, together with its parsed form."""
    try:
        utf8 = file.decode(json.detect_encoding(file)).encode()
        return utf8, spec_of(utf8)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise InputError(
            f"{where} is not a tokenizer that `tokenizers` can read: {error}. "
            f"Give the {FILE} that it or `transformers` saved."
        ) from None


def _choose_roles(
    spec: TokenizerSpec, config: Mapping[str, Any], settings: TokenizerSettings
) -> dict[Role, str]:
    """Returns each role's spelling. The recipe wins over the config, which wins over a guess."""
    found = usual_roles(spec) | _declared_roles(config)
    known = {role: token for role, token in found.items() if token in spec.vocabulary}
    chosen = known | settings.spellings
    return {role: chosen[role] for role in ROLES if chosen.get(role)}


def _declared_max_length(config: Mapping[str, Any]) -> int | None:
    length = config.get("model_max_length")
    # `transformers` writes 10**30 to say that there is no limit.
    return length if type(length) is int and length < 2**63 else None


def usual_roles(spec: TokenizerSpec) -> dict[Role, str]:
    """Guesses the spelling of each role from the tokenizer.json alone, without any config file."""
    added = [token["content"] for token in spec.json["added_tokens"]]
    roles: dict[Role, str] = {}
    for role in ROLES:
        # Some files add "<s>" as an ordinary token. That is a role only if none is marked special.
        ranks = [(spelling_rank(role, token), token) for token in spec.special or added]
        if ranked := [(rank, token) for rank, token in ranks if rank is not None]:
            roles[role] = min(ranked, key=lambda item: item[0])[1]
    if spec.unk is not None:
        roles["unk"] = str(spec.reference.id_to_token(spec.unk))
    return roles


def _read_config(files: Mapping[str, bytes], where: str) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in CONFIGS:
        try:
            config |= json.loads(files.get(name, b"{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(
                f"The {name} of {where} is damaged: {error}. Correct it or remove it."
            ) from None
    return config


def _declared_roles(config: Mapping[str, Any]) -> dict[Role, str]:
    """Returns the roles in the config. An empty spelling means that there is no such token."""
    roles: dict[Role, str] = {}
    for role in ROLES:
        token = config.get(f"{role}_token") or config.get(_FALLBACK_KEYS.get(role, ""))
        if token or f"{role}_token" in config:
            spelling = token.get("content") if isinstance(token, dict) else token
            roles[role] = str(spelling or "")
    return roles


def _corrected_file(spec: TokenizerSpec, special: Iterable[str]) -> bytes | None:
    """Returns the tokenizer.json as a build needs it, or None if it is so already.

    A build needs no truncation, padding or dropout, a decoder for byte-level tokens, and a special
    token for each spelling in `special`.
    """
    content: dict[str, Any] = spec.json | {"model": dict(spec.model)}
    content.update(truncation=None, padding=None)
    if content["model"].get("dropout"):
        content["model"]["dropout"] = None
    if spec.byte_level and not content["decoder"]:
        content["decoder"] = json.loads(tokenizers.decoders.ByteLevel().__getstate__())
    _add_special_tokens(content, spec, special)
    if content == spec.json:
        return None
    return str(tokenizers.Tokenizer.from_str(json.dumps(content)).to_str(pretty=True)).encode()


def _add_special_tokens(
    content: dict[str, Any], spec: TokenizerSpec, special: Iterable[str]
) -> None:
    """Marks these tokens as special in `content`, and gives new ones the next free ids."""
    added = {token["content"]: dict(token) for token in content["added_tokens"]}
    next_id = spec.vocab_size
    for token in special:
        if token not in added:
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            added[token] = {"id": spec.vocabulary.get(token, next_id), "content": token, **flags}
            if token not in spec.vocabulary:
                next_id += 1
        added[token]["special"] = True
    content["added_tokens"] = list(added.values())
    has_gaps = spec.vocab_size > len(spec.vocabulary)
    if has_gaps and next_id > spec.vocab_size:
        # `tokenizers` numbers new tokens from the model's size. After a gap that id is taken, so
        # the ids are fixed in the model itself.
        ids = {token: entry["id"] for token, entry in added.items()}
        content["model"]["vocab"] = spec.model["vocab"] | ids
