"""Chooses the members of an archive that are data."""

from collections.abc import Iterable, Iterator

from tokenmill.detect import filenames
from tokenmill.readers.archives import ArchiveMember
from tokenmill.readers.stream import ByteStream

_MOST_HELD_BYTES = 16 << 20


def without_litter(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    return (member for member in members if not filenames.is_litter(member.name))


def without_litter_and_paperwork(members: Iterable[ArchiveMember]) -> Iterator[ArchiveMember]:
    """Holds READMEs back until the end, when it is known whether they lie beside records."""
    held: list[ArchiveMember] = []
    room, has_records = _MOST_HELD_BYTES, False
    for name, chunks in without_litter(members):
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
