"""Read-only storage on the Hugging Face Hub, and on any other file system that fsspec knows."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from tokenmill.errors import UsageError
from tokenmill.storage import access, faults, urls
from tokenmill.storage.faults import with_retries
from tokenmill.storage.urls import FileInfo

_FILE_AT_A_COMMIT = re.compile(r"hf://(datasets/)?([^/@]+(?:/[^/@]+)?)@([0-9a-f]{40})/(.+)", re.S)


class HubFile(NamedTuple):
    entry: FileInfo
    sha256: str | None  # The Hub knows it only for large files.


class HubFolder(NamedTuple):
    """What a folder holds, by paths from the repository's root."""

    files: dict[str, HubFile]
    folders: list[str]


class Repository:
    """A model or a dataset at one commit, with its card's metadata."""

    def __init__(self, kind: Literal["model", "dataset"], name: str, revision: str | None) -> None:
        from huggingface_hub import HfApi

        self._api, self._kind, self._name = HfApi(), kind, name
        self._root = f"hf://datasets/{name}" if kind == "dataset" else f"hf://{name}"
        access.require("SOURCES", self._root)
        # This answer names files too, but the Hub cuts that list short for a large repository.
        info: Any = with_retries(
            "list",
            f"{self._root}@{revision or 'main'}",
            lambda: self._api.repo_info(name, repo_type=kind, revision=revision, timeout=120),
        )
        self.commit = str(info.sha)
        self.card: dict[str, Any] = info.card_data.to_dict() if info.card_data else {}
        self.listed_files: dict[str, HubFile] = {}  # These are all that `folder` has met.
        self._folders: dict[tuple[str, bool], HubFolder] = {}

    def folder(self, path: str = "", recursive: bool = False) -> HubFolder:
        """Lists a folder once, with a request for each page. A missing one is empty."""
        if (path, recursive) not in self._folders:
            url = f"{self._root}@{self.commit}/{path}"
            found = with_retries("list", url, lambda: self._list(path, recursive))
            self._folders[path, recursive] = found
            self.listed_files |= found.files
        return self._folders[path, recursive]

    def _list(self, path: str, recursive: bool) -> HubFolder:
        from huggingface_hub.errors import EntryNotFoundError
        from huggingface_hub.hf_api import RepoFile

        found = HubFolder({}, [])
        items = self._api.list_repo_tree(
            self._name, path, recursive=recursive, revision=self.commit, repo_type=self._kind
        )
        try:
            for item in items:
                if isinstance(item, RepoFile):
                    url = f"{self._root}@{self.commit}/{item.path}"
                    sha256 = item.lfs.sha256 if item.lfs else None
                    found.files[item.path] = HubFile(FileInfo(url, item.size, item.blob_id), sha256)
                else:
                    found.folders.append(item.path)
        except EntryNotFoundError:
            if found.files or found.folders:  # A later page is missing, and not the folder.
                raise
        return found


def download_url(url: str) -> str | None:
    """Returns the web address of a file that is named with its commit, without asking the Hub."""
    from huggingface_hub import hf_hub_url

    if not (parts := _FILE_AT_A_COMMIT.fullmatch(url)) or url.startswith("hf://spaces/"):
        return None
    is_dataset, name, commit, path = parts.groups()
    return hf_hub_url(name, path, repo_type="dataset" if is_dataset else None, revision=commit)


_READ_SIZE = 8 << 20
_STAMP_KEYS = ("ETag", "etag", "blob_id", "generation", "md5Hash", "sha", "CRC", "mtime", "modify")


def _open(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache="::" in url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}. Check the URL's scheme.") from None
    filesystem.invalidate_cache()
    return filesystem, path


def _file_info(url: str, info: dict[str, Any]) -> FileInfo:
    stamp = next((f"{info['size']}-{info[key]}" for key in _STAMP_KEYS if info.get(key)), None)
    return FileInfo(url, info["size"], stamp)


def _download_from_hub(url: str, start: int) -> Iterator[bytes]:
    """Takes one request for the file, where fsspec would make one for each block."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from tokenmill.storage import web

    if not (address := download_url(url)):
        filesystem, path = _open(url)
        address = filesystem.url(path)
    headers = build_hf_headers(library_name="tokenmill")
    return web.download_trusted(address, start, headers)


class FsspecBackend:
    def stat(self, url: str) -> FileInfo | None:
        try:
            filesystem, path = _open(url)
            info = filesystem.info(path)
        except FileNotFoundError as error:
            if faults.refusal_by_the_hub(error):
                raise
            return None
        return None if info["type"] == "directory" else _file_info(url, info)

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        filesystem, root = _open(folder)
        for path, info in filesystem.find(root, detail=True).items():
            name = path.lstrip("/")[len(root.strip("/")) :].lstrip("/")
            if name:
                yield name, _file_info(urls.join(folder, name), info)

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        filesystem, path = _open(url)
        return bytes(filesystem.cat_file(path, start or None, stop))

    def stream(self, file_info: FileInfo, start: int) -> Iterator[bytes]:
        if urls.scheme(file_info.url) == "hf":
            yield from _download_from_hub(file_info.url, start)
            return
        filesystem, path = _open(file_info.url)
        with filesystem.open(path, "rb") as file:
            if start:
                file.seek(start)
            while chunk := file.read(_READ_SIZE):
                yield chunk
