"""Chooses the members of an archive that are data."""

import re
from collections.abc import Iterable, Iterator

from tokenmill.detect import filenames
from tokenmill.readers.archives import ArchiveMember
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.stream import ByteStream

_MOST_HELD_BYTES = 16 << 20
_MANAGED_FOLDER_MARKERS = {
    "a Delta table": re.compile(r"(^|/)_delta_log/"),
    "an Iceberg table": re.compile(r"(^|/)metadata/[^/]+\.metadata\.json$"),
    "a Hudi table": re.compile(r"(^|/)\.hoodie/"),
    "a cache of `datasets`": re.compile(r"(^|/)cache-[0-9a-f]+\w*\.arrow$"),
}


def without_litter(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    return (member for member in members if not filenames.is_litter(member.name))


def _refuse_managed_folder(member: ArchiveMember) -> ArchiveMember:
    for tool, marker in _MANAGED_FOLDER_MARKERS.items():
        if marker.search(member.name):
            raise UnreadableFile(
                f"it holds {tool}, in which not every file is data. Unpack it, and read the folder."
            )
    return member


def without_litter_and_paperwork(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    """Holds READMEs back until the end, when it is known whether they lie beside records."""
    held: list[ArchiveMember] = []
    room, has_records = _MOST_HELD_BYTES, False
    for name, chunks in without_litter(map(_refuse_managed_folder, members)):
        stream = ByteStream(chunks)
        if filenames.may_be_paperwork(name) and (size := len(stream.peek(room))) < room:
            held.append(ArchiveMember(name, list(stream)))
            room -= size
        else:
            has_records = has_records or filenames.holds_records(name)
            yield ArchiveMember(name, stream)
    paperwork = filenames.paperwork([member.name for member in held])
    data = [member for member in held if member.name not in paperwork]
    yield from data if has_records or data else held
