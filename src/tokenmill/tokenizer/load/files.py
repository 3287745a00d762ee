"""Gets a tokenizer's files, and reads those beside tokenizer.json as `AutoTokenizer` does."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import msgspec
import webencodings
from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset.manifest import StoredObject
from tokenmill.dataset.versions import current_manifest_url, locate, read_manifest, read_object
from tokenmill.display import quoted
from tokenmill.errors import InputError, MissingError, StorageError, TransientError
from tokenmill.sources.records import Chat
from tokenmill.storage import access, hub, urls
from tokenmill.tokenizer.chat.template import CHATML, chatml
from tokenmill.tokenizer.settings import TokenizerSettings

FILE = "tokenizer.json"
CONFIG = "tokenizer_config.json"
TOKENS_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MODEL_CONFIG = "config.json"
# These two together can stand in for a tokenizer.json.
VOCABULARY, MERGES = "vocab.json", "merges.txt"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_SIDE_FILES = (CONFIG, TOKENS_MAP, ADDED_TOKENS, MODEL_CONFIG, CHAT_TEMPLATE, TOOL_TEMPLATE)
MAX_FILE_BYTES = 256 * 10**6


def tokenizer_files(settings: TokenizerSettings) -> dict[str, bytes]:
    """Returns the files of the tokenizer that `settings.load` names, by name."""
    if model := settings.hub_model:
        return _from_hub(model[1], model[2])
    where = settings.load or ""
    access.require("SOURCES", where)
    return _from_file(where) if _is_file(where) else _from_folder(where)


def _is_file(where: str) -> bool:
    if urls.is_web(where) and not urls.split(where)[1].endswith(".json"):
        # A web server may answer for a folder too, so look for a tokenizer inside it.
        inside = (storage.stat(urls.join(where, name)) for name in (FILE, MERGES))
        return "?" in where or not any(inside)
    return storage.stat(where) is not None


def _from_file(url: str) -> dict[str, bytes]:
    """Reads a tokenizer's file, or the tokenizer of a dataset if the file is a manifest."""
    data = _read(url)
    if b'"format": "tokenmill-v' in data[:100]:
        return _from_dataset(url)
    folder, name = urls.split(url)
    if name == FILE and "?" not in url:  # A signature in the query would not fit other files.
        return {FILE: data, **_configs(folder)}
    return {FILE: data}


def _from_folder(folder: str) -> dict[str, bytes]:
    for names in ([FILE], [VOCABULARY, MERGES]):
        if all(storage.stat(urls.join(folder, name)) for name in names):
            return {name: _read(urls.join(folder, name)) for name in names} | _configs(folder)
    if storage.stat(current_manifest_url(folder)):
        return _from_dataset(folder)
    raise MissingError(
        f"There is no tokenizer at {folder}. Give a {FILE}, its folder, a folder with "
        f"{VOCABULARY} and {MERGES}, a Hub model id or a tokenmill dataset."
    )


def _read(url: str) -> bytes:
    access.require("SOURCES", url)
    return storage.read_small(url, MAX_FILE_BYTES, "tokenizer")


def _configs(folder: str) -> dict[str, bytes]:
    found = {name: urls.join(folder, name) for name in _SIDE_FILES}
    return {name: _read(url) for name, url in found.items() if storage.stat(url)}


def _from_dataset(where: str) -> dict[str, bytes]:
    folder, url = locate(where)
    access.require("SOURCES", url)
    manifest = read_manifest(url)
    files = {
        FILE: StoredObject(manifest.tokenizer_path, manifest.tokenizer_sha256),
        CONFIG: StoredObject(manifest.tokenizer_config_path, manifest.tokenizer_config_sha256),
    }
    for stored in files.values():
        access.require("SOURCES", urls.join(folder, stored.path))
    return {name: read_object(folder, stored) for name, stored in files.items()}


def _from_hub(model: str, revision: str | None) -> dict[str, bytes]:
    try:
        repository = hub.Repository("model", model, revision)
        files, templates = dict(repository.folder().files), TOOL_TEMPLATE.partition("/")[0]
        if templates in repository.folder().folders:
            files |= repository.folder(templates).files
    except TransientError:
        raise
    except StorageError as error:
        raise InputError(
            f"The tokenizer {quoted(model)} is not a file or a folder, nor a model that the Hub "
            f"gives. {error}"
        ) from None
    needed = [FILE] if FILE in files else [VOCABULARY, MERGES]
    if not all(name in files for name in needed):
        raise InputError(
            f"The Hub model {model} has no {FILE}. Make one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER), and load that folder."
        )
    names = [name for name in (*needed, *_SIDE_FILES) if name in files]
    return {name: b"".join(storage.stream(files[name].entry)) for name in names}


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
        parse_object(files, name, where) for name in (CONFIG, TOKENS_MAP, MODEL_CONFIG)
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
    ids = checked(ADDED_TOKENS, parse_object(files, ADDED_TOKENS, where), dict[str, int])
    numbered = {n: TokenDescription(token, special=token in special) for token, n in ids.items()}
    return SideFiles(config, {}, model_config, numbered, ADDED_TOKENS, named, extra)


def in_order_of_adding(named: Mapping[str, str | None]) -> list[str]:
    """Returns the spellings of named tokens in the order in which they would get new ids."""
    return [token for token in (dict.fromkeys(_STANDARD_KEYS) | dict(named)).values() if token]


def spelling_of(token: Any) -> Any:
    """Returns the text of a token, which a config gives either alone or in an object."""
    return token.get("content") if isinstance(token, dict) else token


def parse_object(files: Mapping[str, bytes], name: str, where: str) -> dict[str, Any]:
    """Returns the JSON object in a file, which is empty if there is no such file."""
    try:
        return msgspec.convert(json.loads(files.get(name, b"{}")), dict[str, Any])
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise damaged_file_error(name, where, error) from None


def damaged_file_error(name: str, where: str, error: BaseException) -> InputError:
    return InputError(f"The {name} of {where} is damaged: {error}. Correct it or remove it.")


# Some models have a template named tool_use beside the default one, for chats that have tools.
ChatTemplates = dict[str, str]

_FILES = {"default": CHAT_TEMPLATE, "tool_use": TOOL_TEMPLATE}
_MAX_BYTES = 1 << 20


def templates_in(files: Mapping[str, bytes], where: str) -> ChatTemplates:
    """Returns the templates of a tokenizer's files. A file of their own overrules the config."""
    if found := {name: _text(files[file], file) for name, file in _FILES.items() if file in files}:
        return found
    listed: Any = parse_object(files, CONFIG, where).get("chat_template") or {}
    try:
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        named = msgspec.convert(
            {"default": listed} if isinstance(listed, str) else listed, dict[str, str]
        )
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise damaged_file_error(CONFIG, where, error) from None
    return {name: named[name] for name in _FILES if name in named}


def template_named_by(chat: Chat) -> ChatTemplates:
    """Returns the template that a source's `chat.template` gives."""
    if location := chat.template_file:
        access.require("SOURCES", location)
        data = storage.read_small(location, _MAX_BYTES, "chat template")
        return {"default": _text(data, location)}
    return {"default": chatml() if chat.template in (None, CHATML) else chat.template or ""}


def _text(data: bytes, name: str) -> str:
    try:
        return str(webencodings.decode(data, "utf-8", "strict")[0]).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InputError(f"The chat template {name} is not UTF-8. Save it as UTF-8.") from None
