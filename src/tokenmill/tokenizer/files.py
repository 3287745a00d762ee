"""Gets a tokenizer's files from a path, a URL, the Hub or a dataset."""

from tokenmill import storage
from tokenmill.display import quoted
from tokenmill.errors import InputError, MissingError, StorageError, TransientError
from tokenmill.format.manifest import StoredObject
from tokenmill.recipe import TokenizerSettings
from tokenmill.storage import access, hub, urls
from tokenmill.store import datasets

FILE = "tokenizer.json"
CONFIGS = ("tokenizer_config.json", "special_tokens_map.json")
MAX_FILE_BYTES = 256 * 10**6


def tokenizer_files(settings: TokenizerSettings) -> dict[str, bytes]:
    """tokenizer.json and the config files beside it, by name."""
    if model := settings.hub_model:
        return _from_hub(model[1], model[2])
    where = settings.load or ""
    access.require("SOURCES", where)
    parent, name = urls.split(where)
    if urls.is_web(where) and not name.endswith(".json"):
        is_file = not storage.stat(urls.join(where, FILE)) if "?" not in where else True
    else:
        is_file = storage.stat(where) is not None
    if not is_file and storage.stat(urls.join(where, FILE)):
        return {FILE: _read(urls.join(where, FILE)), **_configs(where)}
    if not is_file and not storage.stat(urls.join(where, "manifest.json")):
        raise MissingError(
            f"There is no tokenizer at {where}. Give a {FILE}, its folder, a Hub model id "
            "or a tokenmill dataset."
        )
    if not is_file or b'"format": "tokenmill-v' in (data := _read(where))[:100]:
        return _from_dataset(where)
    return {FILE: data, **(_configs(parent) if name == FILE and "?" not in where else {})}


def _read(url: str) -> bytes:
    access.require("SOURCES", url)
    return storage.read_small(url, MAX_FILE_BYTES, "tokenizer")


def _configs(folder: str) -> dict[str, bytes]:
    found = {name: urls.join(folder, name) for name in CONFIGS}
    return {name: _read(url) for name, url in found.items() if storage.stat(url)}


def _from_dataset(where: str) -> dict[str, bytes]:
    folder, url = datasets.locate(where)
    access.require("SOURCES", url)
    manifest = datasets.read_manifest(url)
    files = {
        FILE: StoredObject(manifest.tokenizer_path, manifest.tokenizer_sha256),
        CONFIGS[0]: StoredObject(manifest.tokenizer_config_path, manifest.tokenizer_config_sha256),
    }
    for stored in files.values():
        access.require("SOURCES", urls.join(folder, stored.path))
    return {name: datasets.read_object(folder, stored) for name, stored in files.items()}


def _from_hub(model: str, revision: str | None) -> dict[str, bytes]:
    try:
        repository = hub.repository("model", model, revision)
    except TransientError:
        raise
    except StorageError as error:
        raise InputError(
            f"The tokenizer {quoted(model)} is not a file or a folder, nor a model that the Hub "
            f"gives. {error}"
        ) from None
    if FILE not in repository.files:
        raise InputError(
            f"The Hub model {model} has no {FILE}. Make one with "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER), and load that folder."
        )
    names = [name for name in (FILE, *CONFIGS) if name in repository.files]
    entries = {name: repository.files[name].entry for name in names}
    return {name: b"".join(storage.stream(entry)) for name, entry in entries.items()}
