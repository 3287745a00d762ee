"""Copies a file from any location to a folder or to S3, in bounded memory."""

import hashlib

from tokenmill import progress
from tokenmill.storage import objects, urls


def stored_sha256(url: str) -> str | None:
    """Reads a file and returns its hash, or None if it is missing."""
    if (file := objects.stat(url)) is None:
        return None
    digest = hashlib.sha256()
    for chunk in objects.stream(file):
        digest.update(chunk)
    return digest.hexdigest()


def copy_file(source: str, destination: str, sha256: str) -> bool:
    """Copies a file if it has this hash. Returns False, and writes nothing, if it has not."""
    if (file := objects.stat(source)) is None:
        return False
    with objects.draft(urls.split(destination)[0]) as draft:
        for chunk in objects.stream(file):
            draft.write(chunk)
            progress.advance(len(chunk))
        if draft.sha256 == sha256:
            draft.commit(destination)
        return draft.sha256 == sha256
