"""Read-only storage on any file system that fsspec knows."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.storage import faults, urls
from tokenmill.storage.records import FileInfo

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

    from tokenmill.storage import hub, web

    if not (address := hub.download_url(url)):
        filesystem, path = _open(url)
        address = filesystem.url(path)
    headers = build_hf_headers(library_name="tokenmill")
    return web.download(address, start, headers, trust_redirects=True)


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
