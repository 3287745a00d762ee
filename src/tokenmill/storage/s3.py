"""Storage on S3 and on the servers that speak its protocol, through s3fs.

Most operations use S3's calls directly, since s3fs would do them less safely or at a higher cost.
It sends no checksum, follows a HEAD request with a listing, and cannot retry one part of an upload.
"""

import base64
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from tokenmill import progress
from tokenmill.parallel import prefetch_map
from tokenmill.storage.faults import has_stale_credentials, http_status, with_retries
from tokenmill.storage.urls import FileInfo, FolderListing, S3Login

R = TypeVar("R")

_READ_SIZE = 8 << 20
_PART_SIZE = 16 << 20
_MAX_PARTS = 10_000

_filesystems: dict[object, Any] = {}
_connecting = threading.Lock()


def _replace_lock() -> None:
    """Gives a forked child a new lock, since another thread may have held the old one."""
    global _connecting
    _connecting = threading.Lock()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_replace_lock)


def _connect(login: S3Login, stale: object = None) -> Any:
    """Returns the one client of this process for these credentials. All threads share it.

    A `stale` client is replaced, unless another thread has done so. The new one looks up its
    credentials afresh.
    """
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    identity = (os.getpid(), login, *settings)
    with _connecting:
        if _filesystems.get(identity, stale) is stale:
            import s3fs

            filesystem = s3fs.S3FileSystem(
                profile=login.profile,
                endpoint_url=login.endpoint,
                anon=login.anonymous,
                requester_pays=login.requester_pays,
                use_listings_cache=False,
                skip_instance_cache=True,
                config_kwargs={
                    "retries": {"total_max_attempts": 1},  # `with_retries` does the retrying.
                    "max_pool_connections": 64,
                    "read_timeout": 60,
                    # Uploads carry Content-MD5, and reads are checked against our own hashes.
                    "request_checksum_calculation": "when_required",
                    "response_checksum_validation": "when_required",
                },
            )
            filesystem.retries = 1
            filesystem.connect()
            _filesystems[identity] = filesystem
        return _filesystems[identity]


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _bucket_and_prefix(folder: str) -> tuple[str, str]:
    bucket, key = _bucket_and_key(folder)
    return bucket, f"{key}/" if key else ""


def _files_on(page: Any, bucket: str, prefix: str) -> Iterator[tuple[str, FileInfo]]:
    """Yields the files on a listing's page, by their names after `prefix`."""
    for entry in page.get("Contents", ()):
        if not entry["Key"].endswith("/"):  # Such a key only marks a folder.
            url, modified = f"s3://{bucket}/{entry['Key']}", entry["LastModified"].timestamp()
            yield entry["Key"][len(prefix) :], FileInfo(url, entry["Size"], entry["ETag"], modified)


def _with_checksum(data: bytes) -> dict[str, object]:
    """Returns an upload's body with the checksum that Object Lock requires.

    Content-MD5 is the one checksum that servers other than AWS's have long understood.
    """
    digest = hashlib.md5(data, usedforsecurity=False).digest()
    return {"Body": data, "ContentMD5": base64.b64encode(digest).decode()}


class S3Backend:
    def __init__(self, login: S3Login) -> None:
        self._login = login

    def _with_client(self, operation: Callable[[Any], R]) -> R:
        """Calls `operation`, and once more with a new client if the credentials have run out."""
        filesystem = _connect(self._login)
        try:
            return operation(filesystem)
        except OSError as error:
            if not has_stale_credentials(error):
                raise
        return operation(_connect(self._login, stale=filesystem))

    def _request(self, method: str, **arguments: Any) -> Any:
        return self._with_client(lambda client: client.call_s3(method, **arguments))

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, key = _bucket_and_key(url)
        return self._request(method, Bucket=bucket, Key=key, **arguments)

    def stat(self, url: str) -> FileInfo | None:
        if not _bucket_and_key(url)[1]:
            return None
        try:
            head = self._head(url)
        except FileNotFoundError:
            return None
        return FileInfo(url, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())

    def _head(self, url: str) -> Any:
        try:
            return self._call("head_object", url)
        except OSError as error:
            if http_status(error) not in (400, 403):
                raise
        # The answer to HEAD has no body. This raises the reason, or renews the credentials.
        self.read(url, 0, 1)
        return self._call("head_object", url)

    def _pages(self, bucket: str, **query: Any) -> Iterator[Any]:
        """Yields the pages of a listing. Each is requested only when it is needed."""
        while True:
            page = self._request("list_objects_v2", Bucket=bucket, **query)
            yield page
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        bucket, prefix = _bucket_and_prefix(folder)
        for page in self._pages(bucket, Prefix=prefix):
            yield from _files_on(page, bucket, prefix)

    def list_folder(self, folder: str, start: str) -> FolderListing:
        bucket, prefix = _bucket_and_prefix(folder)
        listing = FolderListing({}, [])
        for page in self._pages(bucket, Prefix=prefix + start, Delimiter="/"):
            listing.files.update(_files_on(page, bucket, prefix))
            below = (entry["Prefix"] for entry in page.get("CommonPrefixes", ()))
            listing.folders.extend(name[len(prefix) : -1] for name in below)
        return listing

    def page_from(self, url: str) -> list[FileInfo]:
        """Returns one page of the files in an object's folder, from just before the object on."""
        bucket, key = _bucket_and_key(url)
        prefix = key[: key.rfind("/") + 1]
        page = next(self._pages(bucket, Prefix=prefix, Delimiter="/", StartAfter=key[:-1]))
        return [file for _, file in _files_on(page, bucket, prefix)]

    def has_prefix(self, url: str) -> bool:
        bucket, key = _bucket_and_key(url)
        return any(page.get("Contents") for page in self._pages(bucket, Prefix=key, MaxKeys=1))

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        try:
            # With any more concurrency, s3fs would first ask for the object's size.
            data: bytes = self._with_client(
                lambda client: client.cat_file(
                    url, start=start or None, end=stop, max_concurrency=1
                )
            )
        except OSError as error:
            if http_status(error) == 416:  # The range starts past the end.
                return b""
            raise
        return data

    def stream(self, file: FileInfo, start: int) -> Iterator[bytes]:
        size = file.size or 0

        def read_part(offset: int) -> bytes:
            return self.read(file.url, offset, min(offset + _READ_SIZE, size))

        concurrency = 3 if size > _READ_SIZE else 1
        return prefetch_map(read_part, range(start, size, _READ_SIZE), concurrency)

    def open_draft(self, folder: str) -> BinaryIO:
        return tempfile.TemporaryFile()

    def commit_draft(self, draft: BinaryIO, url: str, durable: bool) -> None:
        size = os.fstat(draft.fileno()).st_size
        if size <= _PART_SIZE:
            self.write(url, os.pread(draft.fileno(), size, 0), durable)
        else:
            self._upload_in_parts(url, size, partial(os.pread, draft.fileno()))

    def _upload_in_parts(self, url: str, size: int, read: Callable[[int, int], bytes]) -> None:
        """Uploads `size` bytes, which `read` gives by their count and their offset."""
        part_size = max(_PART_SIZE, -(-size // _MAX_PARTS))
        upload = self._call("create_multipart_upload", url)["UploadId"]

        def send_part(number: int) -> dict[str, object]:
            progress.advance(0)
            body = read(part_size, (number - 1) * part_size)
            part = {"UploadId": upload, "PartNumber": number, **_with_checksum(body)}
            answer = with_retries("write", url, lambda: self._call("upload_part", url, **part))
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            parts = {"Parts": list(prefetch_map(send_part, range(1, -(-size // part_size) + 1), 3))}
            self._call("complete_multipart_upload", url, UploadId=upload, MultipartUpload=parts)
        except BaseException:
            with suppress(Exception):  # gc aborts an upload that is left open.
                self.abort_upload(url, upload)
            raise

    def write(self, url: str, data: bytes, durable: bool) -> None:
        if len(data) <= _PART_SIZE:
            self._call("put_object", url, **_with_checksum(data))
        else:
            self._upload_in_parts(url, len(data), lambda count, start: data[start : start + count])

    def compare_and_swap(self, url: str, data: bytes, stamp: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if stamp is None else {"IfMatch": stamp}
        try:
            self._call("put_object", url, **_with_checksum(data), **condition)
        except OSError as error:
            if http_status(error) == 412 or (stamp and http_status(error) == 404):
                return False
            if http_status(error) == 501:
                raise NotImplementedError("the server has no conditional writes") from None
            raise
        return True

    def link(self, source: str, url: str) -> None:
        bucket, key = _bucket_and_key(source)
        self._call("copy_object", url, CopySource={"Bucket": bucket, "Key": key})

    def create_bucket(self, url: str) -> None:
        self._with_client(lambda client: client.makedirs(_bucket_and_key(url)[0], exist_ok=True))

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete_object", url)

    def open_uploads(self, folder: str) -> Iterator[tuple[str, str]]:
        """Yields the URL and the id of each multipart upload that was begun and never ended."""
        bucket, prefix = _bucket_and_prefix(folder)
        page = {"Bucket": bucket, "Prefix": prefix}
        while True:
            answer = self._request("list_multipart_uploads", **page)
            for upload in answer.get("Uploads", ()):
                yield f"s3://{bucket}/{upload['Key']}", upload["UploadId"]
            if not answer.get("IsTruncated"):
                return
            page["KeyMarker"] = answer.get("NextKeyMarker", "")
            page["UploadIdMarker"] = answer.get("NextUploadIdMarker", "")

    def abort_upload(self, url: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", url, UploadId=upload)
