"""Loads someone else's tokenizer: finds its roles, and changes what would be silently wrong."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from tokenmill.errors import InputError
from tokenmill.format.hashing import sha256
from tokenmill.format.roles import ROLES, Role, fit
from tokenmill.recipe import TokenizerSettings
from tokenmill.tokenizer.files import CONFIGS, FILE
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

_STAND_INS = {"bos": "cls_token", "eos": "sep_token"}


def load(files: Mapping[str, bytes], settings: TokenizerSettings) -> Tokenizer:
    original = files[FILE]
    try:
        plain = original.decode(json.detect_encoding(original)).encode()
        found = spec_of(plain)
    except BaseException as error:  # a Rust panic is not an Exception
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise InputError(
            f"{settings.load} is not a tokenizer that `tokenizers` can read: {error}. "
            f"Give the {FILE} that it or `transformers` saved."
        ) from None
    config = _config(files, settings.load or "")
    spellings = usual_roles(found) | _declared(config)
    known = {role: token for role, token in spellings.items() if token in found.vocabulary}
    roles = {role: token for role in ROLES if (token := (known | settings.spellings).get(role))}
    wanted = [*settings.spellings.values(), *settings.extra_special_tokens, *roles.values()]
    file = _mended(found, dict.fromkeys(wanted)) or plain
    changed = None if file == original else sha256(original)
    length = config.get("model_max_length")  # transformers writes 10**30 for no limit
    length = settings.model_max_length or (
        length if type(length) is int and length < 2**63 else None
    )
    return Tokenizer(file, spec_of(file).roles(roles), length, changed)


def usual_roles(of: TokenizerSpec) -> dict[Role, str]:
    """The roles that spellings alone show."""
    added = [token["content"] for token in of.spec["added_tokens"]]
    roles: dict[Role, str] = {}
    for role in ROLES:
        # Some files add "<s>" as an ordinary token. That is a role only if none is marked special.
        fitting = [(fit(role, token), token) for token in of.special or added]
        if ranked := [(rank, token) for rank, token in fitting if rank is not None]:
            roles[role] = min(ranked, key=lambda item: item[0])[1]
    if of.unk is not None:
        roles["unk"] = str(of.reference.id_to_token(of.unk))
    return roles


def _config(files: Mapping[str, bytes], where: str) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in CONFIGS:
        try:
            config |= json.loads(files.get(name, b"{}"))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"The {name} of {where} is damaged: {error}. Mend it.") from None
    return config


def _declared(config: Mapping[str, Any]) -> dict[Role, str]:
    """The roles in the config files. An empty spelling says that there is no such token."""
    roles: dict[Role, str] = {}
    for role in ROLES:
        token = config.get(f"{role}_token") or config.get(_STAND_INS.get(role, ""))
        if token or f"{role}_token" in config:
            roles[role] = str((token.get("content") if isinstance(token, dict) else token) or "")
    return roles


def _mended(of: TokenizerSpec, special: Iterable[str]) -> bytes | None:
    """The file with the changes that it needs; None if it needs none."""
    spec: dict[str, Any] = of.spec | {"truncation": None, "padding": None, "model": dict(of.model)}
    if spec["model"].get("dropout"):
        spec["model"]["dropout"] = None
    if of.byte_level and not spec["decoder"]:
        spec["decoder"] = json.loads(tokenizers.decoders.ByteLevel().__getstate__())
    added = {token["content"]: dict(token) for token in spec["added_tokens"]}
    free = of.vocab_size
    for token in special:
        if token not in added:
            flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            added[token] = {"id": of.vocabulary.get(token, free), "content": token, **flags}
            free += token not in of.vocabulary
        added[token]["special"] = True
    spec["added_tokens"] = list(added.values())
    if free > of.vocab_size > len(of.vocabulary):
        # `tokenizers` numbers added tokens from the model's size, which a gap makes a taken id.
        spec["model"]["vocab"] = of.model["vocab"] | {t: entry["id"] for t, entry in added.items()}
    if spec == of.spec:
        return None
    return str(tokenizers.Tokenizer.from_str(json.dumps(spec)).to_str(pretty=True)).encode()
