"""Opens a raw file down to the data files inside it, through compression, tar and zip."""

import bz2
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, BinaryIO, NamedTuple

from isal import igzip_lib

from tokenmill.parallel import read_ahead
from tokenmill.sources import filenames
from tokenmill.sources.formats.stream import (
    CHUNK_BYTES,
    ByteStream,
    UnreadableFile,
    chunks_of,
    damaged_file,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
)

# A .warc.zst file may start with its dictionary, in a skippable frame with this number.
_DICTIONARY_FRAME, _DICTIONARY = b"\x5d\x2a\x4d\x18", b"\x37\xa4\x30\xec"
_MAX_DICTIONARY_BYTES = 64 << 20
# `zstd --long=31` needs a larger window than the default allows.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}

_FED_BYTES, _JOINED_BYTES = 64 << 10, 256 << 10
_FAULTS: Any = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def compression_of(head: bytes) -> str | None:
    found = _SIGNATURES.match(head)
    return found.lastgroup if found else None


def decompressed(chunks: Iterable[bytes], kind: str) -> Iterator[bytes]:
    """Reads every member. The standard library would skip a damaged second one in silence."""
    if kind != "zstd":
        yield from _members(chunks, kind, _DECOMPRESSORS[kind])
        return
    stream = ByteStream(chunks)
    dictionary = _zstd_dictionary(stream)
    yield from _members(stream, kind, lambda: zstd.ZstdDecompressor(dictionary, _ZSTD_OPTIONS))


def _zstd_dictionary(stream: ByteStream) -> "zstd.ZstdDict | None":
    """Peeks at the dictionary that a file carries, which may itself be compressed."""
    head = stream.peek(12)
    if not head.startswith(_DICTIONARY_FRAME):
        return None
    size = int.from_bytes(head[4:8], "little")
    content = stream.peek(8 + min(size, _MAX_DICTIONARY_BYTES + 1))[8:]
    if compression_of(content) == "zstd":
        unpacked = ByteStream(_members([content], "zstd", zstd.ZstdDecompressor))
        content = unpacked.read(_MAX_DICTIONARY_BYTES + 1)
    if not content.startswith(_DICTIONARY):
        return None
    if len(content) > _MAX_DICTIONARY_BYTES:
        limit = f"{_MAX_DICTIONARY_BYTES >> 20} MiB"
        raise UnreadableFile(f"its zstd dictionary is over {limit}, the limit. Unpack it first.")
    try:
        return zstd.ZstdDict(content)
    except ValueError as error:
        raise damaged_file("zstd", error) from None


class MemberPiece(NamedTuple):
    data: bytes
    end: int | None  # If its member ends with it, the compressed byte at which that ends.


def gzip_pieces(chunks: Iterable[bytes]) -> Iterator[MemberPiece]:
    return _pieces(chunks, "gzip", _DECOMPRESSORS["gzip"])


def _members(chunks: Iterable[bytes], kind: str, start: Callable[[], Any]) -> Iterator[bytes]:
    """Joins small members, of which a web archive has one for each record."""
    held, size = list[bytes](), 0
    try:
        for piece in _pieces(chunks, kind, start):
            held.append(piece.data)
            if (size := size + len(piece.data)) >= _JOINED_BYTES:
                yield b"".join(held)
                held, size = [], 0
    except UnreadableFile:
        if size:  # What precedes a fault may be all that is needed.
            yield b"".join(held)
        raise
    if size:
        yield b"".join(held)


def _pieces(chunks: Iterable[bytes], kind: str, start: Callable[[], Any]) -> Iterator[MemberPiece]:
    member, position = None, 0
    # What follows a member's end is copied, so the decompressor is given a little at a time.
    for data in (
        own[at : at + _FED_BYTES] for own in chunks for at in range(0, len(own), _FED_BYTES)
    ):
        position += len(data)
        while data or (member and not member.needs_input):
            if member is None and not (data := data.lstrip(b"\0")):  # Zeros may pad a member.
                break
            try:
                member = member or start()
                out, data = member.decompress(data, CHUNK_BYTES), b""
            except _FAULTS as error:
                if "Dictionary mismatch" in str(error):
                    raise UnreadableFile(
                        "this zstd file needs a dictionary that it does not carry. Unpack it with "
                        "`zstd -d -D DICTIONARY`."
                    ) from None
                raise damaged_file(kind, error) from None
            if member.eof:
                data, member = member.unused_data, None
            yield MemberPiece(out, None if member else position - len(data))
    if member:
        raise damaged_file(kind, "it ends in the middle of its data")


MAX_LAYERS = 6
# A file may expand to FREE_EXPANSION bytes plus MAX_EXPANSION times its size.
MAX_EXPANSION = 1000
FREE_EXPANSION = 512 << 20

# Beside these, a WACZ file holds indexes, logs and lists of its pages.
WACZ_DATA = re.compile(r"archive/.+\.w?arc(\.gz|\.zst)?|[^/]+\.wacz")

_WORTH_A_THREAD = 1 << 20
_TAR_BUFFER_BYTES = 64 << 10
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
        with tarfile.open(None, "r|", source, _TAR_BUFFER_BYTES, **options) as archive:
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


_MAX_HELD_BYTES = 16 << 20
_MANAGED_FOLDER_MARKERS = {
    "a Delta table": re.compile(r"(^|/)_delta_log/"),
    "an Iceberg table": re.compile(r"(^|/)metadata/[^/]+\.metadata\.json$"),
    "a Hudi table": re.compile(r"(^|/)\.hoodie/"),
    "a cache of `datasets`": re.compile(r"(^|/)cache-[0-9a-f]+\w*\.arrow$"),
}


def without_system_files(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    return (member for member in members if not filenames.is_system_file(member.name))


def _refuse_managed_folder(member: ArchiveMember) -> ArchiveMember:
    for tool, marker in _MANAGED_FOLDER_MARKERS.items():
        if marker.search(member.name):
            raise UnreadableFile(
                f"it holds {tool}, in which not every file is data. Unpack it, and read the folder."
            )
    return member


def only_data_files(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    """Holds READMEs back until the end, when it is known whether they lie beside records."""
    held: list[ArchiveMember] = []
    room, has_records = _MAX_HELD_BYTES, False
    for name, chunks in without_system_files(map(_refuse_managed_folder, members)):
        stream = ByteStream(chunks)
        if filenames.may_be_metadata(name) and (size := len(stream.peek(room))) < room:
            held.append(ArchiveMember(name, list(stream)))
            room -= size
        else:
            has_records = has_records or filenames.holds_records(name)
            yield ArchiveMember(name, stream)
    metadata = filenames.metadata_files([member.name for member in held])
    data = [member for member in held if member.name not in metadata]
    yield from data if has_records or data else held
