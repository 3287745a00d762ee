"""Decompresses gzip, zstd, bz2 and xz. A cut-off file or stray bytes are an error."""

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isal import igzip_lib

from tokenmill.readers.errors import UnreadableFile, damaged_file
from tokenmill.readers.stream import CHUNK_BYTES, ByteStream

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


def _members(chunks: Iterable[bytes], kind: str, start: Callable[[], Any]) -> Iterator[bytes]:
    member = None
    for data in chunks:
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
            if out:
                yield out
    if member:
        raise damaged_file(kind, "it ends in the middle of its data")
