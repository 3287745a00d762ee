"""Checks a published version, and names every damaged object."""

from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.checks.shards import Expected, content_problem, scan_shard, size_problem
from tokenmill.display import counted
from tokenmill.errors import DatasetError
from tokenmill.format.manifest import Manifest, ShardRecord, StoredObject, detail
from tokenmill.storage import urls
from tokenmill.store.datasets import read_manifest, version_url
from tokenmill.threads import available_cores, prefetch_map
from tokenmill.tokenizer.layout import misplaced_roles
from tokenmill.tokenizer.model import Tokenizer

Problems = Iterator[tuple[str, str | None]]


class Damage(Struct, frozen=True):
    path: str
    problem: str


class Verification(Struct, frozen=True):
    version: str
    quick: bool
    objects: int
    damaged: list[Damage]

    def require_whole(self, folder: str, named: int = 20) -> None:
        if self.damaged:
            names = "; ".join(f"{item.path} {item.problem}" for item in self.damaged[:named])
            in_log = all(item.path.startswith("log/") for item in self.damaged)
            raise DatasetError(
                f"Version {self.version[:12]} of {folder} has "
                f"{counted(len(self.damaged), 'damaged object')}{names and ': '}{names}."
                + ("" if in_log else " Mend it with `tokenmill build RECIPE --repair`.")
            )


def verify(folder: str, manifest: Manifest, quick: bool = False) -> Verification:
    """A quick check reads only the tokenizer, and looks at the sizes of the rest."""
    objects = {stored.path: stored for stored in manifest.objects()}
    sizes = storage.sizes(urls.join(folder, path) for path in objects)
    found = [(p, size_problem(sizes[urls.join(folder, p)], s.size)) for p, s in objects.items()]
    found += _version_file(folder, manifest)
    file = storage.read_if_present(urls.join(folder, manifest.tokenizer_path))
    problem = content_problem(file, manifest.tokenizer_sha256)
    tokenizer = None if problem or quick else Tokenizer(file or b"", manifest.roles)
    if tokenizer and (problem := _layout_problem(tokenizer, manifest)):
        tokenizer = None
    found.append((manifest.tokenizer_path, problem))
    if not quick:
        # Without the tokenizer, a shard's hash is all that can be checked.
        scanned = manifest.shards() if tokenizer else []
        for problems in prefetch_map(
            partial(_scan, folder, manifest, tokenizer), scanned, available_cores()
        ):
            found += problems
        rest = sorted(objects.keys() - {path for path, problem in found if problem})
        done = {path for shard in scanned for path in (shard.path, shard.index_path)}
        unread = [objects[path] for path in rest if path not in done]
        found += prefetch_map(
            partial(_hash, folder), unread, max(available_cores(), storage.io_concurrency(folder))
        )
    first = {path: problem for path, problem in reversed(found) if problem}
    damaged = [Damage(path, first[path]) for path in sorted(first)]
    return Verification(manifest.version, quick, len(objects), damaged)


def _version_file(folder: str, manifest: Manifest) -> Problems:
    url = version_url(folder, manifest.version)
    path = url.removeprefix(f"{folder}/")
    try:
        yield path, None if storage.stat(url) and read_manifest(url) else "is missing"
    except DatasetError:
        yield path, "is not this version's manifest"


def _layout_problem(tokenizer: Tokenizer, manifest: Manifest) -> str | None:
    if tokenizer.vocab_size != manifest.vocab_size:
        return f"has {tokenizer.vocab_size:,} ids, not {manifest.vocab_size:,}"
    misplaced = "; ".join(misplaced_roles(tokenizer))
    return (misplaced and f"disagrees with the manifest: {misplaced}") or None


def _hash(folder: str, stored: StoredObject) -> tuple[str, str | None]:
    data = storage.read_if_present(urls.join(folder, stored.path))
    return stored.path, content_problem(data, stored.sha256)


def _scan(
    folder: str, manifest: Manifest, tokenizer: Tokenizer | None, shard: ShardRecord
) -> list[tuple[str, str | None]]:
    assert tokenizer
    expected = Expected(shard.sha256, shard.index_sha256, shard.token_count, shard.document_count)
    url, index_url = urls.join(folder, shard.path), urls.join(folder, shard.index_path)
    scan = scan_shard(url, index_url, expected, tokenizer, manifest.framing)
    if scan.problems:
        return [
            (shard.path, scan.problems.get(url)),
            (shard.index_path, scan.problems.get(index_url)),
        ]
    made = {
        shard.chunks_path: scan.chunks,
        shard.statistics_path: msgspec.json.encode(scan.statistics),
    }
    return [
        (path, content_problem(data, detail(path).sha256) and "does not describe its shard")
        for path, data in made.items()
    ]
