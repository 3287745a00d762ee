"""Opens a raw file down to the files inside it, through compression, tar and zip."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, BinaryIO, NamedTuple

from tokenmill.readers.compression import compression_of, decompressed
from tokenmill.readers.errors import UnreadableFile, damaged_file
from tokenmill.readers.stream import CHUNK_BYTES, ByteStream, chunks_of
from tokenmill.threads import read_ahead

MAX_LAYERS = 6
# A file may expand to FREE_EXPANSION bytes plus MAX_EXPANSION times its size.
MAX_EXPANSION = 1000
FREE_EXPANSION = 512 << 20

# Beside these, a WACZ file holds indexes, logs and lists of its pages.
WACZ_DATA = re.compile(r"archive/.+\.w?arc(\.gz|\.zst)?|[^/]+\.wacz")

_WORTH_A_THREAD = 1 << 20
_CHUNKS_AHEAD = 8
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError)


class ArchiveMember(NamedTuple):
    name: str
    chunks: Iterable[bytes]


class UnpackedFile(NamedTuple):
    """A file that is not packed any further. `member` is its path inside archives, if any."""

    member: str | None
    stream: ByteStream


class Unpacker:
    """Unpacks one raw file, within the limits on depth and expansion."""

    def __init__(
        self,
        size: int,
        choose: Callable[[Iterable[ArchiveMember]], Iterable[ArchiveMember]],
        unpack_members: bool = True,
    ) -> None:
        """`choose` leaves out the members of an archive that are not data."""
        self._size, self._limit = size, FREE_EXPANSION + MAX_EXPANSION * size
        self._expanded = [0] * (MAX_LAYERS + 1)  # Each layer has its own count of bytes.
        self._choose, self._unpack_members = choose, unpack_members

    def unpack(
        self, stream: ByteStream, member: str | None = None, layer: int = 0
    ) -> Iterator[UnpackedFile]:
        head = stream.peek(512)
        if layer > MAX_LAYERS:
            raise UnreadableFile(f"it is packed more than {MAX_LAYERS} deep, the limit. Unpack it.")
        if member and not self._unpack_members:
            yield UnpackedFile(member, stream)
        elif compression := compression_of(head):
            chunks: Iterable[bytes] = decompressed(stream, compression)
            with ExitStack() as stack:
                if layer == 0 and self._size > _WORTH_A_THREAD:
                    chunks = stack.enter_context(closing(read_ahead(chunks, _CHUNKS_AHEAD)))
                yield from self.unpack(self._limited(chunks, layer), member, layer + 1)
        elif is_packed(head):
            members = _tar_members(stream) if _is_tar(head) else self._zip_members(stream, layer)
            for name, chunks in self._choose(members):
                path = f"{member}/{name}" if member else name
                yield from self.unpack(self._limited(chunks, layer), path, layer + 1)
        else:
            yield UnpackedFile(member, stream)

    def _limited(self, chunks: Iterable[bytes], layer: int) -> ByteStream:
        def counted() -> Iterator[bytes]:
            for chunk in chunks:
                self._expanded[layer] += len(chunk)
                self._require_within_limit(self._expanded[layer])
                yield chunk

        return ByteStream(counted())

    def _require_within_limit(self, size: int) -> None:
        if size > self._limit:
            raise UnreadableFile(
                f"it expands to more than {MAX_EXPANSION:,} times its size, the limit. "
                "If it is what you mean to read, unpack it first."
            )

    def _zip_members(self, stream: ByteStream, layer: int) -> Iterator[ArchiveMember]:
        file = stream.as_file()
        try:
            archive = zipfile.ZipFile(file)
        except (*_ZIP_FAULTS, NotImplementedError) as error:
            raise damaged_file("zip", error) from None
        members = sorted(archive.infolist(), key=lambda info: info.filename)
        names = {info.filename for info in members}
        if "[Content_Types].xml" in names or {"mimetype", "content.xml"} <= names:
            raise UnreadableFile("this is an Office document. Save it as CSV or as plain text.")
        if {"mimetype", "META-INF/container.xml"} <= names:
            raise UnreadableFile("this is an EPUB book. Convert it to plain text.")
        crawl = [info for info in members if WACZ_DATA.fullmatch(info.filename)]
        if crawl and "datapackage.json" in names:
            members = crawl
        self._require_within_limit(self._expanded[layer] + sum(m.file_size for m in members))
        for info in members:
            is_link = info.external_attr >> 28 == 0o12
            if not (info.filename.endswith("/") or is_link):
                yield ArchiveMember(info.filename, _zip_content(archive, info))


def _zip_content(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with archive.open(info) as member:
            yield from chunks_of(member)  # type: ignore[arg-type]
    except _ZIP_FAULTS as error:
        raise damaged_file("zip", error) from None
    except RuntimeError as error:  # The member is encrypted, or has an unknown compression.
        raise UnreadableFile(f"this zip file cannot be read ({error}). Unpack it first.") from None


def is_packed(head: bytes) -> bool:
    """Says whether a file's first 512 bytes show it to be compressed, or an archive."""
    return bool(compression_of(head)) or _is_tar(head) or head.startswith((b"PK\3\4", b"PK\5\6"))


def _is_tar(head: bytes) -> bool:
    return head[257:263] == b"ustar\0" or head[257:265] == b"ustar  \0"


def _tar_members(stream: ByteStream) -> Iterator[ArchiveMember]:
    saw_end_mark = False

    class StrictTarInfo(tarfile.TarInfo):
        """Refuses a cut or damaged header, which tarfile would take for the archive's end."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal saw_end_mark
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                saw_end_mark = saw_end_mark or str(error) == "end of file header"
                if not saw_end_mark or str(error) not in ("end of file header", "empty header"):
                    raise damaged_file("tar", error) from None
                raise
            saw_end_mark = False
            return header

    source: Any = stream
    options: Any = {"tarinfo": StrictTarInfo, "ignore_zeros": True, "encoding": "utf-8"}
    try:
        with tarfile.open(None, "r|", source, CHUNK_BYTES // 16, **options) as archive:
            while info := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if info.isfile():
                    content = _tar_content(archive.extractfile(info))  # type: ignore[arg-type]
                    yield ArchiveMember(name_as_text(info.name).removeprefix("./"), content)
    except (tarfile.TarError, ValueError) as error:
        raise damaged_file("tar", error) from None


def _tar_content(file: BinaryIO) -> Iterator[bytes]:
    try:
        yield from chunks_of(file)
    except tarfile.TarError as error:
        raise damaged_file("tar", error) from None


def name_as_text(name: str) -> str:
    """Spells out the bytes of a file's name that are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
