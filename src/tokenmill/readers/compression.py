"""Decompresses gzip, zstd, bz2 and xz. A cut-off file or stray bytes are an error."""

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from isal import igzip_lib

from tokenmill.readers.errors import damaged_file
from tokenmill.readers.stream import CHUNK_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_SIGNATURES = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
)

_FAULTS: Any = (OSError, igzip_lib.IsalError, lzma.LZMAError, zstd.ZstdError)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP),
    # `zstd --long=31` needs a larger window than the default allows.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def compression_of(head: bytes) -> str | None:
    found = _SIGNATURES.match(head)
    return found.lastgroup if found else None


def decompressed(chunks: Iterable[bytes], kind: str) -> Iterator[bytes]:
    """Reads every member. The standard library would skip a damaged second one in silence."""
    member = None
    for data in chunks:
        while data or (member and not member.needs_input):
            if member is None:
                if not (data := data.lstrip(b"\0")):  # Zeros may pad a member.
                    break
                member = _DECOMPRESSORS[kind]()
            try:
                out, data = member.decompress(data, CHUNK_BYTES), b""
            except _FAULTS as error:
                raise damaged_file(kind, error) from None
            if member.eof:
                data, member = member.unused_data, None
            if out:
                yield out
    if member:
        raise damaged_file(kind, "it ends in the middle of its data")
