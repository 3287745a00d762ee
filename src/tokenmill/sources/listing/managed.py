"""Folders that another tool manages, in which not every file is data.

Each is read as its tool reads it, or refused by name. A file that a recipe names directly is always
read, which is the way past any refusal.
"""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

from tokenmill import storage
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError, StorageError, TransientError, UsageError
from tokenmill.parallel import prefetch_map
from tokenmill.sources import filenames
from tokenmill.sources.formats.archives import WACZ_DATA
from tokenmill.sources.listing.paths import FoundFiles
from tokenmill.storage import FileInfo, S3Login, access, urls

_MAX_METADATA_BYTES = 256 * 10**6
_NAME_THE_FILES = "or list the files that you want under the source's path."
_DELTA_COMMIT = re.compile(r"\d{20}\.json")
_DATASETS_CACHE_FILE = re.compile(r"cache-[0-9a-f]+\w*\.arrow")
_WACZ_METADATA = re.compile(r"(indexes|pages|logs)/|datapackage(-digest)?\.json$")
_SHARD_SUFFIX = re.compile(r"(-\d+-of-\d+)?\.arrow$")


class ManagedFiles(NamedTuple):
    files: dict[str, FileInfo]
    splits: dict[str, str]  # The tool gives these files a held-out split.
    warnings: list[str]


def as_their_tools_read_them(found: FoundFiles, login: S3Login) -> ManagedFiles:
    managed = ManagedFiles(dict(found.files), {}, [])
    if found.is_one_file:
        return managed
    folder = _Folder(found, login)
    _refuse_hub_cache(folder)
    _skip_dolma_attributes(folder, managed)
    _skip_wacz_metadata(managed)
    tables, arrow_folders = defaultdict(list), defaultdict(list)
    for name in managed.files:
        if name.endswith(".arrow"):
            arrow_folders[posixpath.dirname(name)].append(name)
        elif name.endswith(".parquet"):
            tables[_table_folder(folder.url_of(name))].append(name)
    for table, names in tables.items():
        _read_table(folder, table, names, managed)
    for parent, names in arrow_folders.items():
        _read_saved_dataset(folder, parent, names, managed)
    return managed


class _Folder:
    """Everything below a source's root, with system files and what its glob skips."""

    def __init__(self, found: FoundFiles, login: S3Login) -> None:
        self.root, self.login, self.chosen = found.root, login, found.files
        self.everything, self.is_whole = dict(found.everything), found.pattern is None
        self._unlisted, self._narrowed = found.unlisted, set(found.unlisted.narrowed)
        self._by_folder: dict[str, dict[str, FileInfo]] = defaultdict(dict)
        for name, info in found.everything.items():
            folder, _, last = self.url_of(name).rpartition("/")
            self._by_folder[folder][last] = info

    def url_of(self, name: str) -> str:
        return f"{self.root.rstrip('/')}/{name}"

    def files_in(self, url: str) -> dict[str, FileInfo]:
        """Lists a folder. One outside the root takes a request, and may be out of our reach."""
        if self._unlisted.may_hide(url):
            return storage.list_s3_folder(url, self.login).files
        if url.startswith(self.url_of("")) or "::" in url:
            return self._by_folder.get(url, {})
        try:
            access.require("SOURCES", url)
            return storage.walk(url, self.login)
        except TransientError:
            raise
        except (StorageError, UsageError):
            return {}

    def has_files_below(self, name: str) -> bool:
        if self._unlisted.skipped or self._unlisted.narrowed:
            return storage.has_s3_prefix(self.url_of(f"{name}/"), self.login)
        return any(other.startswith(f"{name}/") for other in self.everything)

    def complete(self, name: str) -> None:
        """Adds to `everything` the files of one folder that a narrow listing has left out."""
        if (url := self.url_of(name).removesuffix("/")) in self._narrowed:
            self._narrowed.remove(url)
            files = storage.list_s3_folder(url, self.login).files
            self.everything |= {posixpath.join(name, last): info for last, info in files.items()}

    def read(self, info: FileInfo) -> bytes:
        access.require("SOURCES", info.url)
        return storage.read_small(info.url, _MAX_METADATA_BYTES, "table's metadata", self.login)


@contextmanager
def _parsing(url: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{url} is damaged ({error!r}), so its data files are unknown. Restore it, "
            + _NAME_THE_FILES
        ) from None


def _refuse_hub_cache(folder: _Folder) -> None:
    for name in folder.chosen:
        cache, blobs, last = f"/{name}".rpartition("/blobs/")
        if blobs and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", last):
            if folder.has_files_below(f"{cache}/snapshots"[1:]):
                raise InputError(
                    f"{folder.root}{cache} is a cache of the Hugging Face Hub, which holds each "
                    "file twice. Use `hub` on the source, or give one folder in its snapshots/."
                )
            return


DOLMA_REMARK = (
    "has Dolma's layout, so its documents/ are read, and its attributes/ are neither read nor "
    "applied. Name those to keep under `attributes`, or narrow its path to documents/."
)


def _skip_dolma_attributes(folder: _Folder, managed: ManagedFiles) -> None:
    def parents_of(kind: str) -> dict[str, str]:
        parts = ((name, f"/{name}".partition(f"/{kind}/")) for name in folder.chosen)
        return {name: part[0] for name, part in parts if part[1] and filenames.holds_records(name)}

    with_documents = set(parents_of("documents").values())
    skipped = [
        name for name, parent in parents_of("attributes").items() if parent in with_documents
    ]
    for name in skipped:
        del managed.files[name]
    if skipped:
        managed.warnings.append(DOLMA_REMARK)


def _skip_wacz_metadata(managed: ManagedFiles) -> None:
    """Leaves only the crawl of a WACZ file that has been unpacked."""
    for marker in [name for name in managed.files if f"/{name}".endswith("/datapackage.json")]:
        root = marker.removesuffix("datapackage.json")
        inside = [name for name in managed.files if name.startswith(root)]
        others = [name for name in inside if not WACZ_DATA.fullmatch(name.removeprefix(root))]
        for name in others if len(others) < len(inside) else ():
            if _WACZ_METADATA.match(name.removeprefix(root)):
                del managed.files[name]


def _table_folder(url: str) -> str:
    """Returns the folder above a file and its partitions, such as lang=en."""
    folder = posixpath.dirname(url)
    while "=" in posixpath.basename(folder) or posixpath.basename(folder) == "_change_data":
        folder = posixpath.dirname(folder)
    return folder


def _read_table(folder: _Folder, table: str, names: list[str], managed: ManagedFiles) -> None:
    parent, last = posixpath.split(table)
    metadata = folder.files_in(f"{parent}/metadata") if last == "data" else {}
    if any(name.endswith(".metadata.json") for name in metadata):
        raise _unreadable_table(parent, "an Iceberg table", "pyiceberg or Spark")
    if "hoodie.properties" in folder.files_in(f"{table}/.hoodie"):
        raise _unreadable_table(table, "a Hudi table", "Spark")
    if log := folder.files_in(f"{table}/_delta_log"):
        live = {f"{table}/{path}" for path in _live_delta_files(folder, table, log)}
        for url in sorted(live - set(map(folder.url_of, names))):
            if folder.is_whole and url.startswith(folder.url_of("")):
                raise InputError(f"{url} is in its Delta table's log, and is missing. Restore it.")
        for name in names:
            if folder.url_of(name) not in live:
                del managed.files[name]


def _unreadable_table(url: str, what: str, tools: str) -> InputError:
    return InputError(
        f"{url} is {what}, whose files may hold deleted or replaced rows. Export its current rows "
        f"to Parquet with {tools}, {_NAME_THE_FILES}"
    )


def _live_delta_files(folder: _Folder, table: str, log: dict[str, FileInfo]) -> set[str]:
    """Replays a Delta table's log, and returns the paths of its current files."""

    def refuse(feature: str) -> InputError:
        return _unreadable_table(table, f"a Delta table with {feature}", "deltalake or Spark")

    commits = sorted(filter(_DELTA_COMMIT.fullmatch, log))
    if not commits or commits != [f"{number:020}.json" for number in range(len(commits))]:
        raise refuse("a log that has been trimmed")
    live: dict[str, dict[str, Any]] = {}
    infos = [log[name] for name in commits]
    contents = prefetch_map(folder.read, infos, storage.io_concurrency(table))
    for info, content in zip(infos, contents, strict=True):
        with _parsing(info.url):
            actions = [json.loads(line) for line in content.splitlines() if line.strip()]
            for action in actions:  # A commit may remove and add one path, in either order.
                if removed := action.get("remove"):
                    live.pop(unquote(removed["path"]), None)
            for action in actions:
                if added := action.get("add"):
                    live[unquote(added["path"])] = added
                settings = (action.get("metaData") or {}).get("configuration") or {}
                if settings.get("delta.columnMapping.mode", "none") != "none":
                    raise refuse("column mapping")
    if any(added.get("deletionVector") for added in live.values()):
        raise refuse("deletion vectors")
    if any(urls.scheme(path) or path.startswith(("/", "file:")) for path in live):
        raise refuse("files outside its folder")
    return set(live)


def _read_saved_dataset(
    folder: _Folder, parent: str, names: list[str], managed: ManagedFiles
) -> None:
    """Follows the state.json and the dataset_dict.json that `save_to_disk` writes."""
    folder.complete(parent)
    state = folder.everything.get(posixpath.join(parent, "state.json"))
    has_info = posixpath.join(parent, "dataset_info.json") in folder.everything
    if not (state and has_info):
        _refuse_datasets_cache(folder, parent, names, has_info)
        return
    with _parsing(state.url):
        fields = json.loads(folder.read(state))
        data_files = {posixpath.join(parent, file["filename"]) for file in fields["_data_files"]}
    if fields.get("_indices_data_files"):
        raise InputError(
            f"{state.url} selects its rows through an index file. Load it with `datasets`, and "
            "save it again with save_to_disk."
        )
    if missing := sorted(data_files - folder.everything.keys()):
        raise InputError(f"{state.url} lists {listed(missing)}, which it lacks. Save it again.")
    split: str | None = "train"
    above, last = posixpath.split(parent)
    folder.complete(above)
    if parent and (info := folder.everything.get(posixpath.join(above, "dataset_dict.json"))):
        with _parsing(info.url):
            split = last if last in list(json.loads(folder.read(info))["splits"]) else None
    if split and not re.fullmatch(r"\w[\w.-]{0,99}", split, re.ASCII):
        raise InputError(f"{folder.url_of(parent)}: {quoted(split)} cannot be the name of a split.")
    for name in names:
        if split is None or name not in data_files:
            del managed.files[name]
        elif split != "train":
            managed.splits[name] = split


def _refuse_datasets_cache(folder: _Folder, parent: str, names: list[str], has_info: bool) -> None:
    """Refuses a cache that holds several splits, several versions, or the results of `map`."""
    last_names = list(map(posixpath.basename, names))
    versions = {
        posixpath.dirname(name)
        for name in folder.chosen
        if has_info
        and posixpath.basename(name) == last_names[0]
        and posixpath.dirname(posixpath.dirname(name)) == posixpath.dirname(parent)
        and re.fullmatch(r"[0-9a-f]{16,}", posixpath.basename(posixpath.dirname(name)))
    }
    has_splits = has_info and len({_SHARD_SUFFIX.sub("", name) for name in last_names}) > 1
    has_mapped = len(names) > 1 and any(map(_DATASETS_CACHE_FILE.fullmatch, last_names))
    if has_splits or has_mapped or len(versions) > 1:
        raise InputError(
            f"{folder.url_of(parent).rstrip('/')} is a cache of `datasets`, which mixes splits and "
            "intermediate results. Save the dataset with save_to_disk, use `hub` on the source, "
            + _NAME_THE_FILES
        )
