"""Puts a finished export on S3, which cannot make a folder appear at once.

The files of tokens go first, then the small files that describe them, and last `_SUCCESS`.
"""

from pathlib import Path

from tokenmill import storage
from tokenmill.errors import StorageError, UsageError
from tokenmill.storage import urls
from tokenmill.storage.transfer import copy_file, stored_sha256
from tokenmill.threads import prefetch_map

SUCCESS = "_SUCCESS"
_CLAIM = "_UNFINISHED"  # It says which export the files belong to, so that only that one resumes.
_TOKEN_SUFFIXES = (".bin", ".ds", ".npy", ".parquet")
_FILES_AT_ONCE = 4


def require_empty_or_unfinished(target: str, identity: bytes) -> None:
    found = storage.walk(target)
    if found and storage.read_if_present(urls.join(target, _CLAIM)) != identity:
        raise UsageError(
            f"{target} is not empty, and is not this export left unfinished. Remove its files, or "
            "choose another."
        )


def upload(folder: Path, target: str, identity: bytes) -> None:
    storage.write(urls.join(target, _CLAIM), identity)

    def upload_file(path: Path) -> str:
        name = path.relative_to(folder).as_posix()
        url, wanted = urls.join(target, name), stored_sha256(str(path)) or ""
        if stored_sha256(url) != wanted:
            copy_file(str(path), url, wanted)
            if stored_sha256(url) != wanted:
                raise StorageError(f"{url} does not read back as it was written. Export again.")
        return f"{wanted}  {name}\n"

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    lines: list[str] = []
    for are_tokens in (True, False):
        some = [path for path in files if (path.suffix in _TOKEN_SUFFIXES) == are_tokens]
        lines += prefetch_map(upload_file, some, _FILES_AT_ONCE)
    storage.write(urls.join(target, SUCCESS), "".join(lines).encode())
    storage.remove(urls.join(target, _CLAIM))
