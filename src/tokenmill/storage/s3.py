"""Storage on S3 and on the servers that speak its protocol, through s3fs.

Four things use S3's calls directly, since s3fs would do them less safely or at a higher cost: a
conditional write, a HEAD request that is not followed by a listing, a multipart upload in which
each part is retried on its own, and the paged listing of open uploads.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from tokenmill import progress
from tokenmill.storage.faults import http_status
from tokenmill.storage.records import FileInfo, S3Login
from tokenmill.storage.retry import with_retries
from tokenmill.threads import prefetch_map

_READ_SIZE = 8 << 20
_PART_SIZE = 16 << 20
_MOST_PARTS = 10_000

_filesystems: dict[object, Any] = {}
_connecting = threading.Lock()


def _replace_lock() -> None:
    """Gives a forked child a new lock, since another thread may have held the old one."""
    global _connecting
    _connecting = threading.Lock()


os.register_at_fork(after_in_child=_replace_lock)


def _connect(login: S3Login) -> Any:
    """Returns the one client of this process for these credentials. All threads share it."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    identity = (os.getpid(), login, *settings)
    with _connecting:
        if identity not in _filesystems:
            import s3fs

            filesystem = s3fs.S3FileSystem(
                profile=login.profile,
                endpoint_url=login.endpoint,
                use_listings_cache=False,
                skip_instance_cache=True,
                config_kwargs={
                    "retries": {"total_max_attempts": 1},  # `with_retries` does the retrying.
                    "max_pool_connections": 64,
                    "read_timeout": 60,
                    # Whatever is read back is checked against a hash of our own.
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


class S3Backend:
    def __init__(self, login: S3Login) -> None:
        self._login = login

    @property
    def _filesystem(self) -> Any:
        return _connect(self._login)

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, key = _bucket_and_key(url)
        return self._filesystem.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def stat(self, url: str) -> FileInfo | None:
        if not _bucket_and_key(url)[1]:
            return None
        try:
            head = self._call("head_object", url)
        except FileNotFoundError:
            return None
        except PermissionError:
            self.read(url, 0, 1)  # The answer to HEAD has no body, so this asks for the reason.
            raise
        return FileInfo(url, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        bucket, prefix = _bucket_and_prefix(folder)
        for path, info in self._filesystem.find(bucket, prefix=prefix, detail=True).items():
            if not path.endswith("/"):
                modified = info["LastModified"].timestamp()
                file = FileInfo(f"s3://{path}", info["size"], info["ETag"], modified)
                yield path.removeprefix(f"{bucket}/{prefix}"), file

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        try:
            data: bytes = self._filesystem.cat_file(url, start=start or None, end=stop)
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
            return
        part_size = max(_PART_SIZE, -(-size // _MOST_PARTS))
        upload = self._call("create_multipart_upload", url)["UploadId"]

        def send_part(number: int) -> dict[str, object]:
            progress.advance(0)
            body = os.pread(draft.fileno(), part_size, (number - 1) * part_size)
            part = {"UploadId": upload, "PartNumber": number, "Body": body}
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
        self._filesystem.pipe_file(url, data)

    def compare_and_swap(self, url: str, data: bytes, stamp: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if stamp is None else {"IfMatch": stamp}
        try:
            self._call("put_object", url, Body=data, **condition)
        except OSError as error:
            if http_status(error) == 412 or (stamp and http_status(error) == 404):
                return False
            if http_status(error) == 501:
                raise NotImplementedError("the server has no conditional writes") from None
            raise
        return True

    def create_bucket(self, url: str) -> None:
        self._filesystem.makedirs(_bucket_and_key(url)[0], exist_ok=True)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(url)

    def open_uploads(self, folder: str) -> Iterator[tuple[str, str]]:
        """Yields the URL and the id of each multipart upload that was begun and never ended."""
        bucket, prefix = _bucket_and_prefix(folder)
        page = {"Bucket": bucket, "Prefix": prefix}
        while True:
            answer = self._filesystem.call_s3("list_multipart_uploads", **page)
            for upload in answer.get("Uploads", ()):
                yield f"s3://{bucket}/{upload['Key']}", upload["UploadId"]
            if not answer.get("IsTruncated"):
                return
            page["KeyMarker"] = answer.get("NextKeyMarker", "")
            page["UploadIdMarker"] = answer.get("NextUploadIdMarker", "")

    def abort_upload(self, url: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", url, UploadId=upload)
