"""Storage on a local or mounted file system."""

import os
import re
import secrets
import shutil
import stat as file_modes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO

from tokenmill.errors import StorageError
from tokenmill.storage.urls import FileInfo

DRAFT_NAME = re.compile(r"\.tokenmill-[0-9a-f]{32}\.tmp")
_READ_SIZE = 4 << 20


def draft_path(folder: str) -> str:
    """Returns a new hidden name in `folder`, under which a file can be written and then renamed."""
    return f"{folder}/.tokenmill-{secrets.token_hex(16)}.tmp"


@contextmanager
def _locked_folder(path: str, wait: bool = True) -> Iterator[None]:
    """Locks a folder itself, since a lock file would lie among what is published."""
    import fcntl  # Only writers come here, so the loader does without it.

    handle = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        fcntl.flock(handle, fcntl.LOCK_UN)  # Closing is not enough once a child has been forked.
        os.close(handle)


@contextmanager
def draft_folder(parent: str) -> Iterator[str]:
    """Gives a new private folder in `parent`, and removes it afterwards.

    It is locked meanwhile. One that nobody has locked was left by a killed process, and goes too.
    """
    os.makedirs(parent, exist_ok=True)
    with ExitStack() as stack:
        with _locked_folder(parent):  # No draft is seen between its creation and its lock.
            abandoned = [path for path in _draft_folders(parent) if not _is_locked(path)]
            os.mkdir(draft := draft_path(parent), 0o700)
            stack.enter_context(_locked_folder(draft))
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
        for path in abandoned:
            shutil.rmtree(path, ignore_errors=True)
        yield draft


def _draft_folders(parent: str) -> list[str]:
    with os.scandir(parent) as scan:
        named = [entry for entry in scan if DRAFT_NAME.fullmatch(entry.name)]
    return [entry.path for entry in named if entry.is_dir(follow_symlinks=False)]


def _is_locked(path: str) -> bool:
    """Also holds for a folder that cannot be opened, such as another user's."""
    try:
        with _locked_folder(path, wait=False):
            return False
    except OSError:
        return True


def sync(path: str) -> None:
    """Flushes a file or a folder to the disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _file_info(path: str, info: os.stat_result) -> FileInfo:
    stamp = f"{info.st_size}-{info.st_mtime_ns}-{info.st_ctime_ns}-{info.st_ino}"
    return FileInfo(path, info.st_size, stamp, info.st_mtime)


class LocalBackend:
    def stat(self, url: str) -> FileInfo | None:
        try:
            info = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if file_modes.S_ISDIR(info.st_mode):
            return None
        if not file_modes.S_ISREG(info.st_mode):
            raise StorageError(f"{url} is a pipe or a device. Save its content to a file first.")
        return _file_info(url, info)

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        return self._walk(folder, "", enter, frozenset())

    def _walk(
        self, folder: str, prefix: str, enter: Callable[[str], bool], ancestors: frozenset[str]
    ) -> Iterator[tuple[str, FileInfo]]:
        real = os.path.realpath(folder)
        if real in ancestors or not os.path.isdir(real):
            return
        with os.scandir(folder) as scan:
            children = list(scan)
        for child in children:
            name = prefix + child.name
            if child.is_dir():
                if enter(name):
                    yield from self._walk(child.path, name + "/", enter, ancestors | {real})
            elif child.is_file():
                with suppress(FileNotFoundError):  # It was removed since the scan.
                    yield name, _file_info(child.path, child.stat())
            elif child.is_symlink():  # The link is broken, and reading it will say so.
                yield name, FileInfo(child.path, None, None)

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        with open(url, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def stream(self, file_info: FileInfo, start: int) -> Iterator[bytes]:
        with open(file_info.url, "rb", buffering=0) as file:
            file.seek(start)
            while chunk := file.read(_READ_SIZE):
                yield chunk

    def open_draft(self, folder: str) -> BinaryIO:
        try:
            return open(draft_path(folder), "xb+")
        except FileNotFoundError:
            os.makedirs(folder, exist_ok=True)
            return open(draft_path(folder), "xb+")

    def commit_draft(self, file: BinaryIO, url: str, durable: bool) -> None:
        if durable:
            os.fsync(file.fileno())
        os.replace(file.name, url)
        if durable:
            sync(os.path.dirname(url))

    def write(self, url: str, data: bytes, durable: bool) -> None:
        with self.open_draft(os.path.dirname(url)) as file:
            try:
                file.write(data)
                file.flush()
                self.commit_draft(file, url, durable)
            except BaseException:
                self.remove(file.name)
                raise

    def compare_and_swap(self, url: str, data: bytes, stamp: str | None) -> bool:
        folder = os.path.dirname(url)
        os.makedirs(folder, exist_ok=True)
        with _locked_folder(folder):
            current = self.stat(url)
            if (current.stamp if current else None) != stamp:
                return False
            self.write(url, data, durable=True)
            return True

    def link(self, source: str, url: str) -> None:
        os.makedirs(folder := os.path.dirname(url), exist_ok=True)
        draft = draft_path(folder)
        try:
            try:
                os.link(source, draft)
            except OSError:  # The folders lie on two disks, or on one without hard links.
                shutil.copyfile(source, draft)
                sync(draft)
            os.replace(draft, url)
        finally:
            with suppress(FileNotFoundError):
                os.remove(draft)
        sync(folder)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(url)
