"""Gets a tokenizer's files from a path, a URL, the Hub or a dataset."""

from tokenmill import storage
from tokenmill.display import quoted
from tokenmill.errors import InputError, MissingError, StorageError, TransientError
from tokenmill.format.manifest import StoredObject
from tokenmill.recipe import TokenizerSettings
from tokenmill.storage import access, hub, urls
from tokenmill.store import datasets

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
    if storage.stat(datasets.current_manifest_url(folder)):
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
    folder, url = datasets.locate(where)
    access.require("SOURCES", url)
    manifest = datasets.read_manifest(url)
    files = {
        FILE: StoredObject(manifest.tokenizer_path, manifest.tokenizer_sha256),
        CONFIG: StoredObject(manifest.tokenizer_config_path, manifest.tokenizer_config_sha256),
    }
    for stored in files.values():
        access.require("SOURCES", urls.join(folder, stored.path))
    return {name: datasets.read_object(folder, stored) for name, stored in files.items()}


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
