"""Opens a raw file down to its leaves: through compression, tar and zip, within stated limits."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

from tokenmill.stages import filenames
from tokenmill.stages.extract.compression import compression_of, decompressed
from tokenmill.stages.extract.records import Unreadable, cut_off
from tokenmill.stages.extract.stream import CHUNK, Stream, chunks_of

MAX_LAYERS = 6
MAX_EXPANSION = 1000  # times the raw file's size, on top of:
FREE_EXPANSION = 512 << 20

_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class Leaf(NamedTuple):
    member: str | None
    stream: Stream


class Unpacker:
    """For one raw file. In source code, what an archive holds is not unpacked further."""

    def __init__(self, size: int, code: bool) -> None:
        self._limit = FREE_EXPANSION + MAX_EXPANSION * size
        self._expanded = [0] * (MAX_LAYERS + 1)  # by layer, so that no byte counts twice
        self._code = code

    def leaves(self, stream: Stream, member: str | None = None, layer: int = 0) -> Iterator[Leaf]:
        head = stream.peek(512)
        if layer > MAX_LAYERS:
            raise Unreadable(f"it is packed more than {MAX_LAYERS} deep, the limit. Unpack it.")
        if member and self._code:
            yield Leaf(member, stream)
        elif kind := compression_of(head):
            inner = self._limited(decompressed(stream, kind), layer)
            yield from self.leaves(inner, member, layer + 1)
        elif _is_tar(head) or head.startswith((b"PK\3\4", b"PK\5\6")):
            members = _tar(stream) if _is_tar(head) else self._zip(stream, layer)
            for name, chunks in members if self._code else _without_paperwork(members):
                path = f"{member}/{name}" if member else name
                yield from self.leaves(self._limited(chunks, layer), path, layer + 1)
        else:
            yield Leaf(member, stream)

    def _limited(self, chunks: Iterable[bytes], layer: int) -> Stream:
        def counted() -> Iterator[bytes]:
            for chunk in chunks:
                self._expanded[layer] += len(chunk)
                self._require_room(self._expanded[layer])
                yield chunk

        return Stream(counted())

    def _require_room(self, size: int) -> None:
        if size > self._limit:
            raise Unreadable(
                f"it expands to more than {MAX_EXPANSION:,} times its size, the limit. "
                "If it is what you mean to read, unpack it first."
            )

    def _zip(self, stream: Stream, layer: int) -> Iterator[tuple[str, Iterable[bytes]]]:
        with stream.seekable() as file:
            try:
                archive = zipfile.ZipFile(file)
            except (*_ZIP_FAULTS, NotImplementedError) as error:
                raise cut_off("zip", error) from None
            members = sorted(archive.infolist(), key=lambda info: info.filename)
            if any(info.filename == "[Content_Types].xml" for info in members):
                raise Unreadable("this is an Office document. Save it as CSV or as plain text.")
            self._require_room(self._expanded[layer] + sum(info.file_size for info in members))
            for info in members:
                is_link = info.external_attr >> 28 == 0o12
                if not (
                    info.filename.endswith("/") or is_link or filenames.is_litter(info.filename)
                ):
                    yield info.filename, _zip_member(archive, info)


def _zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with archive.open(info) as member:
            yield from chunks_of(member)  # type: ignore[arg-type]
    except _ZIP_FAULTS as error:
        raise cut_off("zip", error) from None
    except RuntimeError as error:  # encrypted, or an unknown method
        raise Unreadable(f"this zip file cannot be read ({error}). Unpack it first.") from None


def _is_tar(head: bytes) -> bool:
    return head[257:263] == b"ustar\0" or head[257:265] == b"ustar  \0"


def _tar(stream: Stream) -> Iterator[tuple[str, Iterable[bytes]]]:
    ended = False

    class Header(tarfile.TarInfo):
        """tarfile takes a cut or damaged header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal ended
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                ended = ended or str(error) == "end of file header"
                if not ended or str(error) not in ("end of file header", "empty header"):
                    raise cut_off("tar", error) from None
                raise
            ended = False
            return header

    def content(file: BinaryIO) -> Iterator[bytes]:
        try:
            yield from chunks_of(file)
        except tarfile.TarError as error:
            raise cut_off("tar", error) from None

    source: Any = stream
    try:
        options: Any = {"tarinfo": Header, "ignore_zeros": True, "encoding": "utf-8"}
        with tarfile.open(fileobj=source, mode="r|", bufsize=CHUNK // 16, **options) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                name = filenames.as_text(info.name).removeprefix("./")
                if info.isfile() and not filenames.is_litter(name):
                    yield name, content(archive.extractfile(info))  # type: ignore[arg-type]
    except (tarfile.TarError, ValueError) as error:
        raise cut_off("tar", error) from None


def _without_paperwork(
    members: Iterator[tuple[str, Iterable[bytes]]],
) -> Iterator[tuple[str, Iterable[bytes]]]:
    """READMEs wait until the end, since only then is it known whether they lie beside records."""
    held: list[tuple[str, Iterable[bytes]]] = []
    room, records = 16 * CHUNK, False
    for name, chunks in members:
        stream = Stream(chunks)
        if filenames.may_be_paperwork(name) and (size := len(stream.peek(room))) < room:
            held.append((name, list(stream)))
            room -= size
        else:
            records = records or filenames.holds_records(name)
            yield name, stream
    papers = filenames.paperwork([name for name, _ in held])
    rest = [(name, chunks) for name, chunks in held if name not in papers]
    yield from rest if records or rest else held
