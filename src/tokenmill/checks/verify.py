"""Checks a published version, and names every damaged object."""

from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.checks.shards import (
    ExpectedShard,
    content_problem,
    scan_mask,
    scan_shard,
    size_problem,
)
from tokenmill.display import counted
from tokenmill.errors import DatasetError
from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest, ShardRecord, StoredObject, detail_object
from tokenmill.machine import available_cores
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.datasets import read_manifest, version_url
from tokenmill.threads import prefetch_map
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.validation import misplaced_roles


class Damage(Struct, frozen=True):
    """A file's path in the dataset's folder, and a clause that says what is wrong with it."""

    path: str
    problem: str


class Verification(Struct, frozen=True):
    """The result of checking a version, which `tokenmill verify --json` prints."""

    version: str
    quick: bool
    objects: int
    damaged: list[Damage]

    def require_whole(self, folder: str, named: int = 20) -> None:
        """Raises DatasetError if anything is damaged, and names up to `named` objects in it."""
        if not self.damaged:
            return
        count = counted(len(self.damaged), "damaged object")
        message = f"Version {self.version[:12]} of {folder} has {count}"
        if named:
            message += ": " + "; ".join(f"{d.path} {d.problem}" for d in self.damaged[:named])
        if all(layout.LOG_ENTRY.parse(damage.path) for damage in self.damaged):
            raise DatasetError(f"{message}.")  # A repair cannot make log entries again.
        raise DatasetError(f"{message}. Mend it with `tokenmill build RECIPE --repair`.")


def verify(folder: str, manifest: Manifest, quick: bool = False) -> Verification:
    """Checks every object of a version, and reports the first problem of each.

    A quick check reads only the manifest and the tokenizer, and looks at the sizes of the rest.
    """
    objects = {stored.path: stored for stored in manifest.objects()}
    found = [*_check_sizes(folder, objects), *_check_manifest(folder, manifest)]
    file = storage.read_if_present(urls.join(folder, manifest.tokenizer_path))
    tokenizer_problem = content_problem(file, manifest.tokenizer_sha256)
    scanned: set[str] = set()
    if not (quick or tokenizer_problem):
        tokenizer = Tokenizer(file or b"", manifest.roles)
        tokenizer_problem = _disagreement(tokenizer, manifest)
        if not tokenizer_problem:  # Otherwise a shard's hash is all that can be checked.
            found += _scan_shards(folder, manifest, tokenizer)
            scanned = {path for s in manifest.shards() for path in (s.path, s.index_path)}
    if tokenizer_problem:
        found.append(Damage(manifest.tokenizer_path, tokenizer_problem))
    if not quick:
        unread = objects.keys() - scanned - {damage.path for damage in found}
        found += _check_hashes(folder, [objects[path] for path in sorted(unread)])
    first: dict[str, Damage] = {}
    for damage in found:
        first.setdefault(damage.path, damage)
    return Verification(manifest.version, quick, len(objects), [first[p] for p in sorted(first)])


def _check_sizes(folder: str, objects: dict[str, StoredObject]) -> Iterator[Damage]:
    sizes = storage.sizes(urls.join(folder, path) for path in objects)
    for path, stored in objects.items():
        if problem := size_problem(sizes[urls.join(folder, path)], stored.size):
            yield Damage(path, problem)


def _check_manifest(folder: str, manifest: Manifest) -> Iterator[Damage]:
    """Checks the version's own manifest file, since `manifest` may come from the current copy."""
    path = layout.VERSION_MANIFEST.path(version=manifest.version)
    url = version_url(folder, manifest.version)
    if not storage.stat(url):
        yield Damage(path, "is missing")
        return
    try:
        read_manifest(url)
    except DatasetError:
        yield Damage(path, "is not this version's manifest")


def _disagreement(tokenizer: Tokenizer, manifest: Manifest) -> str | None:
    """Says how the tokenizer's file differs from what the manifest says of it, if it does."""
    if tokenizer.vocab_size != manifest.vocab_size:
        return f"has {tokenizer.vocab_size:,} ids, not {manifest.vocab_size:,}"
    if misplaced := list(misplaced_roles(tokenizer)):
        return f"disagrees with the manifest: {'; '.join(misplaced)}"
    return None


def _check_hashes(folder: str, objects: list[StoredObject]) -> Iterator[Damage]:
    def check(stored: StoredObject) -> tuple[str, str | None]:
        data = storage.read_if_present(urls.join(folder, stored.path))
        return stored.path, content_problem(data, stored.sha256)

    concurrency = max(available_cores(), storage.io_concurrency(folder))
    for path, problem in prefetch_map(check, objects, concurrency):
        if problem:
            yield Damage(path, problem)


def _scan_shards(folder: str, manifest: Manifest, tokenizer: Tokenizer) -> Iterator[Damage]:
    check = partial(_check_shard, folder, manifest, tokenizer)
    for damaged in prefetch_map(check, manifest.shards(), available_cores()):
        yield from damaged


def _check_shard(
    folder: str, manifest: Manifest, tokenizer: Tokenizer, shard: ShardRecord
) -> list[Damage]:
    """Checks a shard and its index, and then that its detail files are the ones that it gives."""
    source = next(source for source in manifest.sources if source.name == shard.source)
    counts = shard.token_count, shard.document_count
    expected = ExpectedShard(shard.sha256, shard.index_sha256, *counts, source.control_token_ids)
    url, index_url = urls.join(folder, shard.path), urls.join(folder, shard.index_path)
    scan = scan_shard(url, index_url, expected, tokenizer, manifest.framing_of(source.name))
    if scan.problems:
        paths = {url: shard.path, index_url: shard.index_path}
        return [Damage(paths[where], problem) for where, problem in scan.problems.items()]
    details = {
        shard.chunks_path: scan.chunks,
        shard.statistics_path: msgspec.json.encode(scan.statistics),
    }
    if mask := shard.mask:
        problem, details[mask.chunks_path] = scan_mask(
            urls.join(folder, mask.path), mask.sha256, shard.token_count, mask.trained_token_count
        )
        if problem:
            return [Damage(mask.path, problem)]
    return [
        Damage(path, "does not describe its shard")
        for path, data in details.items()
        if sha256(data) != detail_object(path).sha256
    ]
