"""Reads the files beside a tokenizer.json, with the precedence that `AutoTokenizer` gives them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from tokenmill.errors import InputError
from tokenmill.tokenizer.files import ADDED_TOKENS, CONFIG, MODEL_CONFIG, TOKENS_MAP

T = TypeVar("T")

# `AutoTokenizer` gives new ids to the tokens under these keys in this order.
_STANDARD_KEYS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_EXTRA, _OLDER_EXTRA = "extra_special_tokens", "additional_special_tokens"


class TokenDescription(Struct, frozen=True):
    """A token as a config describes it. Unless it says so, only special ones are not normalized."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None
    special: bool = False

    def entry(self, number: int) -> dict[str, Any]:
        """Returns the token as a tokenizer.json lists it."""
        normalized = not self.special if self.normalized is None else self.normalized
        return {"id": number, **msgspec.structs.asdict(self), "normalized": normalized}


class SideFiles(NamedTuple):
    """What a tokenizer's other files say.

    Attributes:
        config: The content of tokenizer_config.json, and of special_tokens_map.json if it counts.
        overruled: The content of special_tokens_map.json if it does not count.
        model_config: The content of config.json.
        numbered: The added tokens that come with an id, by that id.
        numbered_in: The name of the file that `numbered` comes from.
        named: The spelling under each key such as "eos_token", or None if that is null.
        extra: The special tokens that have no key, or None if there is no such list.
    """

    config: dict[str, Any]
    overruled: dict[str, Any]
    model_config: dict[str, Any]
    numbered: dict[int, TokenDescription]
    numbered_in: str
    named: dict[str, str | None]
    extra: list[str] | None


def read_side_files(files: Mapping[str, bytes], where: str) -> SideFiles:
    """Reads them all. A config with `added_tokens_decoder` overrules the two older files."""

    def checked(name: str, value: Any, kind: type[T]) -> T:
        try:
            return msgspec.convert(value, kind, str_keys=True)
        except msgspec.ValidationError as error:
            raise damaged_file_error(name, where, error) from None

    config, tokens_map, model_config = (
        read_object(files, name, where) for name in (CONFIG, TOKENS_MAP, MODEL_CONFIG)
    )
    if _OLDER_EXTRA in config and not config.get(_EXTRA):
        config[_EXTRA] = config.pop(_OLDER_EXTRA)
    # A key of the model's own, such as "image_token", is safe from the map and is numbered last.
    own_keys = [key for key in config if key.endswith("_token") and key not in _STANDARD_KEYS]
    more_named = {key: config.pop(key) for key in own_keys if isinstance(config[key], str)}
    if isinstance(config.get(_EXTRA), dict):
        more_named |= config.pop(_EXTRA)
    is_modern = "added_tokens_decoder" in config
    if not is_modern:
        first, second = config.get(_EXTRA), tokens_map.get(_EXTRA)
        config |= tokens_map
        if isinstance(second, dict):
            more_named |= config.pop(_EXTRA)
        elif isinstance(first, list) and isinstance(second, list):
            config[_EXTRA] = first + second

    keyed = {
        key: token
        for key, token in config.items()
        if key in _STANDARD_KEYS or (key.endswith("_token") and isinstance(token, str | dict))
    }
    source = CONFIG if is_modern or not tokens_map else f"{CONFIG} or {TOKENS_MAP}"
    named = {key: spelling_of(token) for key, token in (keyed | more_named).items()}
    named = checked(source, named, dict[str, str | None])
    extra = None
    if (listing := config.get(_EXTRA, config.get(_OLDER_EXTRA))) is not None:
        spellings = list(map(spelling_of, listing)) if isinstance(listing, list) else listing
        extra = checked(source, spellings, list[str])

    if is_modern:
        numbered = checked(CONFIG, config["added_tokens_decoder"], dict[int, TokenDescription])
        return SideFiles(config, tokens_map, model_config, numbered, CONFIG, named, extra)
    special = [*map(named.get, _STANDARD_KEYS), *((extra or []) if _EXTRA in config else [])]
    ids = checked(ADDED_TOKENS, read_object(files, ADDED_TOKENS, where), dict[str, int])
    numbered = {n: TokenDescription(token, special=token in special) for token, n in ids.items()}
    return SideFiles(config, {}, model_config, numbered, ADDED_TOKENS, named, extra)


def in_order_of_adding(named: Mapping[str, str | None]) -> list[str]:
    """Returns the spellings of named tokens in the order in which they would get new ids."""
    return [token for token in (dict.fromkeys(_STANDARD_KEYS) | dict(named)).values() if token]


def spelling_of(token: Any) -> Any:
    """Returns the text of a token, which a config gives either alone or in an object."""
    return token.get("content") if isinstance(token, dict) else token


def read_object(files: Mapping[str, bytes], name: str, where: str) -> dict[str, Any]:
    """Returns the JSON object in a file, which is empty if there is no such file."""
    try:
        return msgspec.convert(json.loads(files.get(name, b"{}")), dict[str, Any])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged_file_error(name, where, error) from None


def damaged_file_error(name: str, where: str, error: BaseException) -> InputError:
    return InputError(f"The {name} of {where} is damaged: {error}. Correct it or remove it.")
