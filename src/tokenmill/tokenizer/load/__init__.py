"""Loads an existing tokenizer, finds its roles, and turns off settings that would corrupt data."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
import webencodings

from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.roles import ROLES, Role, spelling_rank
from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.tokenizer.load import classes
from tokenmill.tokenizer.load.added_tokens import AddedTokens
from tokenmill.tokenizer.load.classes import TokenizerClass
from tokenmill.tokenizer.load.files import (
    CONFIG,
    FILE,
    MERGES,
    VOCABULARY,
    damaged_file_error,
    parse_object,
    read_side_files,
    spelling_of,
    templates_in,
)
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.settings import TokenizerSettings
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

# BERT and its heirs have no bos or eos, and frame a text with these tokens instead.
_FALLBACK_KEYS = {"bos": "cls_token", "eos": "sep_token"}


class LoadedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    warnings: list[str]


def load(files: Mapping[str, bytes], settings: TokenizerSettings) -> LoadedTokenizer:
    """Makes the tokenizer that `AutoTokenizer` makes of these files, or says why it cannot."""
    where, warnings = settings.load or "", []
    side = read_side_files(files, where)
    if FILE in files:
        utf8, spec = _parse(files[FILE], where)
        chosen = None if settings.ignore_class else classes.class_of(side, spec, where)
    else:
        chosen = None if settings.ignore_class else classes.class_of(side, None, where)
        utf8, spec = _parse(file_from_merges(files, chosen, where), where)
    if chosen:
        classes.require_same_pipeline(chosen, spec, side, where)
        if classes.loses_digit_split(chosen, spec):
            warnings.append(
                f"The tokenizer splits at each digit, as its {FILE} says. AutoTokenizer leaves "
                f"that out for a {chosen.name}, and so gives other ids to some white space before "
                "a digit. Set tokenizer.ignore_class to true to confirm the file."
            )

    named: dict[str, str | None] = {**(chosen.named if chosen else {}), **side.named}
    if spec.json["padding"] and spec.json["padding"]["pad_token"] in spec.vocabulary:
        named.setdefault("pad_token", spec.json["padding"]["pad_token"])
    added = AddedTokens(utf8, spec, where)
    added.add_from(side, named, chosen)
    roles = _choose_roles(spec, added, side.overruled | named, settings)
    _mark_roles(spec, added, roles, settings)
    added.add_ordinary(settings.added_tokens)

    file, original = _corrected_file(spec, added) or utf8, files.get(FILE) or files[VOCABULARY]
    original_sha256 = None if file == original else sha256(original)
    max_length = settings.model_max_length or _declared_max_length(side.config)
    templates = templates_in(files, where)
    tokenizer = Tokenizer(file, spec_of(file).roles(roles), max_length, original_sha256, templates)
    return LoadedTokenizer(tokenizer, warnings)


def with_new_tokens(kept: Tokenizer, settings: TokenizerSettings) -> Tokenizer:
    """Appends the special tokens that a dataset's tokenizer lacks. No other id changes."""
    spec = spec_of(kept.file)
    lacking = [token for token in settings.extra_special_tokens if token not in spec.special]
    if not (lacking or settings.added_tokens):
        return kept
    added = AddedTokens(kept.file, spec, "the dataset")
    for token in lacking:
        if token in added and not settings.load:
            raise InputError(
                f"The dataset's tokenizer has learned {quoted(token)} as an ordinary token, so it "
                "cannot become special. Choose another spelling, or take new ids with --retrain."
            )
        added.mark_special(token)
    added.add_ordinary(settings.added_tokens)
    if (file := _corrected_file(spec, added)) is None:
        return kept
    original_sha256 = (kept.original_sha256 or kept.sha256) if settings.load else None
    return Tokenizer(file, kept.special_tokens, None, original_sha256)


def _parse(file: bytes, where: str) -> tuple[bytes, TokenizerSpec]:
    """Returns a tokenizer.json in UTF-8, together with its parsed form."""
    try:
        utf8 = webencodings.decode(file, "utf-8", "strict")[0].encode()
        return utf8, spec_of(utf8)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise InputError(
            f"{where} is not a tokenizer that `tokenizers` can read: {error}. "
            f"Give the {FILE} that it or `transformers` saved."
        ) from None


def _choose_roles(
    spec: TokenizerSpec, added: AddedTokens, config: Mapping[str, Any], settings: TokenizerSettings
) -> dict[Role, str]:
    """Returns each role's spelling. The recipe wins over the config, which wins over a guess."""
    found = usual_roles(spec) | _declared_roles(config)
    known = {role: token for role, token in found.items() if token in added}
    chosen = known | settings.spellings
    return {role: chosen[role] for role in ROLES if chosen.get(role)}


def _mark_roles(
    spec: TokenizerSpec, added: AddedTokens, roles: Mapping[Role, str], settings: TokenizerSettings
) -> None:
    """Makes each role's token special, except for a pad such as "!", which documents may hold."""
    special = [*settings.spellings.values(), *settings.extra_special_tokens, *roles.values()]
    others = [token for role, token in roles.items() if role != "pad"]
    pad = roles.get("pad")
    if pad and pad not in others and spec.is_ordinary(pad):
        special = [token for token in special if token != pad]
        if pad in added.entries and added.entries[pad]["special"]:
            del added.entries[pad]
    for token in special:
        added.mark_special(token)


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


def _declared_roles(config: Mapping[str, Any]) -> dict[Role, str]:
    """Returns the roles in the config. An empty spelling means that there is no such token."""
    roles: dict[Role, str] = {}
    for role in ROLES:
        token = config.get(f"{role}_token") or config.get(_FALLBACK_KEYS.get(role, ""))
        if token or f"{role}_token" in config:
            roles[role] = str(spelling_of(token) or "")
    return roles


def _corrected_file(spec: TokenizerSpec, added: AddedTokens) -> bytes | None:
    """Returns the tokenizer.json as a build needs it, or None if it is so already.

    A build needs no truncation, padding or dropout, a decoder for byte-level tokens, and these
    added tokens.
    """
    content: dict[str, Any] = spec.json | {"model": dict(spec.model)}
    content.update(truncation=None, padding=None)
    if content["model"].get("dropout"):
        content["model"]["dropout"] = None
    if spec.byte_level and not content["decoder"]:
        content["decoder"] = json.loads(tokenizers.decoders.ByteLevel().__getstate__())
    content["added_tokens"] = list(added.entries.values())
    has_gaps = spec.vocab_size > len(spec.vocabulary)
    if has_gaps and not added.entries.keys() <= spec.vocabulary.keys():
        # `tokenizers` numbers new tokens from the model's size. After a gap that id is taken, so
        # the ids are fixed in the model itself.
        ids = {token: entry["id"] for token, entry in added.entries.items()}
        content["model"]["vocab"] = spec.model["vocab"] | ids
    if content == spec.json:
        return None
    return str(tokenizers.Tokenizer.from_str(json.dumps(content)).to_str(pretty=True)).encode()


def file_from_merges(
    files: Mapping[str, bytes], chosen: TokenizerClass | None, where: str
) -> bytes:
    """Joins the two files with the class's way of splitting text, of which they say nothing."""
    if chosen is None or not any(part["type"] == "ByteLevel" for part in chosen.splitters):
        raise InputError(
            f"{where} has {VOCABULARY} and {MERGES}, which do not say how text is split into "
            f"words. Name a byte-level class in a {CONFIG} beside them, as in "
            f'{{"tokenizer_class": "GPT2Tokenizer"}}, and leave ignore_class off, or give a {FILE}.'
        )
    vocabulary = parse_object(files, VOCABULARY, where)
    splitters = [part | {"trim_offsets": True} for part in chosen.splitters]
    sequence = {"type": "Sequence", "pretokenizers": splitters}
    try:
        lines = files[MERGES].decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        content = {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
            "normalizer": chosen.normalizers[0] if chosen.normalizers else None,
            "pre_tokenizer": splitters[0] if len(splitters) == 1 else sequence,
        }
        return str(tokenizers.Tokenizer.from_str(json.dumps(content)).to_str(pretty=True)).encode()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise damaged_file_error(f"{VOCABULARY} or {MERGES}", where, error) from None
