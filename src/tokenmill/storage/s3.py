"""Storage on S3 and the servers that speak its protocol."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from tokenmill import progress
from tokenmill.storage import retry
from tokenmill.storage.records import FileInfo, S3Login
from tokenmill.threads import prefetch_map

_READ_SIZE = 8 << 20
_PART_SIZE = 16 << 20
_MOST_PARTS = 10_000

_connections: dict[object, Any] = {}
_connecting = threading.Lock()


def _forget_connections() -> None:
    global _connecting
    _connecting = threading.Lock()  # another thread may have held it at the fork


os.register_at_fork(after_in_child=_forget_connections)


def _connect(login: S3Login) -> Any:
    """One client for each process and identity, shared by all threads."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    identity = (os.getpid(), login, *settings)
    with _connecting:
        if identity not in _connections:
            import s3fs

            filesystem = s3fs.S3FileSystem(
                **({"profile": login.profile} if login.profile else {}),
                **({"endpoint_url": login.endpoint} if login.endpoint else {}),
                use_listings_cache=False,
                skip_instance_cache=True,
                config_kwargs={
                    "retries": {"total_max_attempts": 1},  # faults.py does the retrying
                    "max_pool_connections": 64,
                    "read_timeout": 60,
                    # Whatever is read back is checked against a hash of our own.
                    "request_checksum_calculation": "when_required",
                    "response_checksum_validation": "when_required",
                },
            )
            filesystem.retries = 1
            filesystem.connect()
            _connections[identity] = filesystem
        return _connections[identity]


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


class S3:
    def __init__(self, login: S3Login) -> None:
        self._login = login

    def _call(self, method: str, url: str, **arguments: Any) -> Any:
        bucket, key = _split(url)
        return _connect(self._login).call_s3(method, Bucket=bucket, Key=key, **arguments)

    def stat(self, url: str) -> FileInfo | None:
        if not _split(url)[1]:
            return None
        try:
            head = self._call("head_object", url)
        except FileNotFoundError:
            return None
        except PermissionError:
            self.read(url, 0, 1)  # the answer to HEAD has no body, so ask again for the reason
            raise
        return FileInfo(url, head["ContentLength"], head["ETag"], head["LastModified"].timestamp())

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        bucket, key = _split(folder)
        prefix = key and key + "/"
        page = {"Bucket": bucket, "Prefix": prefix}
        while True:
            answer = _connect(self._login).call_s3("list_objects_v2", **page)
            for item in answer.get("Contents", ()):
                if not item["Key"].endswith("/"):
                    url, modified = f"s3://{bucket}/{item['Key']}", item["LastModified"].timestamp()
                    entry = FileInfo(url, item["Size"], item["ETag"], modified)
                    yield item["Key"].removeprefix(prefix), entry
            if not answer.get("IsTruncated"):
                return
            page["ContinuationToken"] = answer["NextContinuationToken"]

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        try:
            data: bytes = _connect(self._login).cat_file(url, start=start or None, end=stop)
        except OSError as error:
            if retry.status(error) == 416:  # the range starts past the end
                return b""
            raise
        return data

    def stream(self, entry: FileInfo, start: int) -> Iterator[bytes]:
        size = entry.size or 0

        def part(at: int) -> bytes:
            return self.read(entry.url, at, min(at + _READ_SIZE, size))

        return prefetch_map(part, range(start, size, _READ_SIZE), 3 if size > _READ_SIZE else 1)

    def scratch(self, folder: str) -> BinaryIO:
        return tempfile.TemporaryFile()

    def place(self, file: BinaryIO, url: str, durable: bool) -> None:
        size = os.fstat(file.fileno()).st_size
        if size <= _PART_SIZE:
            self.write(url, os.pread(file.fileno(), size, 0), durable)
            return
        part_size = max(_PART_SIZE, -(-size // _MOST_PARTS))
        upload = self._call("create_multipart_upload", url)["UploadId"]

        def send(number: int) -> dict[str, object]:
            progress.advance(0)
            body = os.pread(file.fileno(), part_size, (number - 1) * part_size)
            part = {"UploadId": upload, "PartNumber": number, "Body": body}
            answer = retry.with_retries(
                "write", url, lambda: self._call("upload_part", url, **part)
            )
            return {"PartNumber": number, "ETag": answer["ETag"]}

        try:
            parts = {"Parts": list(prefetch_map(send, range(1, -(-size // part_size) + 1), 3))}
            self._call("complete_multipart_upload", url, UploadId=upload, MultipartUpload=parts)
        except BaseException:
            with suppress(Exception):  # gc aborts what is left open
                self.abort(url, upload)
            raise

    def write(self, url: str, data: bytes, durable: bool) -> None:
        self._call("put_object", url, Body=data)

    def compare_and_swap(self, url: str, data: bytes, stamp: str | None) -> bool:
        condition = {"IfNoneMatch": "*"} if stamp is None else {"IfMatch": stamp}
        try:
            self._call("put_object", url, Body=data, **condition)
        except OSError as error:
            if retry.status(error) == 412 or (stamp and retry.status(error) == 404):
                return False
            if retry.status(error) == 501:
                raise NotImplementedError("the server has no conditional writes") from None
            raise
        return True

    def create_bucket(self, url: str) -> None:
        try:
            _connect(self._login).call_s3("head_bucket", Bucket=_split(url)[0])
        except FileNotFoundError:
            _connect(self._login).call_s3("create_bucket", Bucket=_split(url)[0])

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._call("delete_object", url)

    def open_uploads(self, folder: str) -> Iterator[tuple[str, str]]:
        """The URL and id of each multipart upload that was begun and never ended."""
        bucket, key = _split(folder)
        page = {"Bucket": bucket, "Prefix": key and key + "/"}
        while True:
            answer = _connect(self._login).call_s3("list_multipart_uploads", **page)
            for upload in answer.get("Uploads", ()):
                yield f"s3://{bucket}/{upload['Key']}", upload["UploadId"]
            if not answer.get("IsTruncated"):
                return
            page["KeyMarker"] = answer.get("NextKeyMarker", "")
            page["UploadIdMarker"] = answer.get("NextUploadIdMarker", "")

    def abort(self, url: str, upload: str) -> None:
        with suppress(FileNotFoundError):
            self._call("abort_multipart_upload", url, UploadId=upload)
