"""Says which documents two versions do not share, and why. They are matched by their hashes."""

from typing import Literal

from msgspec import Struct

from tokenmill.manage.query import Version, open_database

MAX_LISTED = 1000
NOT_READ, UNKNOWN = "not_read", "unknown"

_BY_HASH = """
    SELECT sha256, count(tokens) AS kept, min(dropped) AS why, min(split) AS split,
        min("origin:text") FILTER (dropped IS NULL) AS text,
        min((source, "origin:file", "origin:record", "origin:member", id))
            FILTER (dropped IS NULL) AS origin
    FROM {}_origins WHERE sha256 IS NOT NULL GROUP BY sha256
"""
_CHANGES = f"""
    WITH pairs AS (
        SELECT sha256, a, b, coalesce(b.kept, 0) - coalesce(a.kept, 0) AS gain
        FROM ({_BY_HASH.format("old")}) a FULL JOIN ({_BY_HASH.format("new")}) b USING (sha256)
    ), changes AS (
        SELECT 'removed' AS change, b.why AS reason, -gain AS count, a.origin, sha256
            FROM pairs WHERE gain < 0
        UNION ALL SELECT 'added', a.why, gain, b.origin, sha256 FROM pairs WHERE gain > 0
        UNION ALL SELECT 'edited', 'steps', least(a.kept, b.kept), b.origin, sha256
            FROM pairs WHERE a.text != b.text
        UNION ALL SELECT 'moved', a.split || ' to ' || b.split, least(a.kept, b.kept), b.origin,
            sha256 FROM pairs WHERE a.split != b.split
    )
    SELECT change, reason, sum(count) AS total, min((origin, sha256), {MAX_LISTED})
    FROM changes GROUP BY ALL ORDER BY total DESC, change, reason
"""


class ChangedDocument(Struct, frozen=True):
    sha256: str
    source: str
    file: str
    member: str | None
    record: int
    id: str | None


class DocumentChange(Struct, frozen=True):
    change: Literal["removed", "added", "edited", "moved"]
    reason: str  # For the first two, why the other version lacks them.
    count: int
    documents: list[ChangedDocument]  # The first of them.


def changed_documents(
    old: Version, new: Version, *, memory_limit: str | None = None
) -> list[DocumentChange] | None:
    """Returns None if the hashes of one cannot be had, or are not comparable with the other's."""
    with open_database({"old": old, "new": new}, memory_limit=memory_limit) as database:
        for name in database.lacks_dropped:
            unhashed = database.select(f"SELECT 1 FROM {name} WHERE sha256 IS NULL LIMIT 1")[1]
            sources = (*old.manifest.sources, *new.manifest.sources)
            has_edits = any(step.documents_changed for own in sources for step in own.steps)
            if list(unhashed) or (has_edits and len(database.lacks_dropped) == 1):
                return None
        changes = []
        for change, reason, count, listed in database.select(_CHANGES)[1]:
            holder, other = (old, "new") if change == "removed" else (new, "old")
            documents = [
                ChangedDocument(
                    sha256, name, holder.manifest.source(name).files[file].path, member, record, id_
                )
                for (name, file, record, member, id_), sha256 in listed
            ]
            reason = reason or (UNKNOWN if other in database.lacks_dropped else NOT_READ)
            changes.append(DocumentChange(change, reason, count, documents))
        return changes
