"""A job is one task's work: a frozen record of its inputs, and a `run` method."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.store import Blob, Store, blobs_in
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import key, sha256
from tokenmill.display import counted
from tokenmill.parallel import prefetch_map
from tokenmill.settings import Section

R_co = TypeVar("R_co", covariant=True)
R = TypeVar("R")
T = TypeVar("T")

_COST_OF_OPENING = 8 << 10  # A small file takes about as long as this many bytes of a large one.
_MIN_JOB_BYTES = 512 << 10
_USUAL_BATCH_BYTES = 128 << 20
_MIN_BATCHES_FOR_A_WORKER = 6
_MAX_BATCHES_FOR_A_WORKER = 16


class Job(Struct, Generic[R_co], frozen=True, dict=True):
    """The base of all jobs. Its fields are small, so that it can be sent to any worker.

    `run` sees only the job's fields and the store, and the key is the hash of those fields. So a
    cached result is reused only for the same inputs. A field is hashed by its value, or by its
    `fingerprint()` if it has one: a record that says where content lies is known by that content.
    """

    stage: ClassVar[str]
    kind: ClassVar[str]  # Tells its keys from those of every other job.
    activity: ClassVar[str]  # What a progress bar says while such jobs run.
    revision: ClassVar[int] = 1  # Raise it whenever the same fields would give another result.
    unkeyed: ClassVar[tuple[str, ...]] = ()  # Fields that cannot make a cached result wrong.
    cached: ClassVar[bool] = True

    def run(self, store: Store) -> R_co:
        raise NotImplementedError

    def describe(self) -> str:
        """Names the job for a person, as in "web/train, shard 3"."""
        raise NotImplementedError

    def input_bytes(self) -> int:
        """Returns how many bytes `run` reports as progress. Larger jobs are started first."""
        return 0

    def model_memory(self) -> int:
        """Returns the bytes that its models take in each process that runs such a job."""
        return 0

    def holds_gil(self) -> bool:
        """Says whether it spends most of its time in Python, so that threads would take turns."""
        return False

    def input_paths(self) -> Iterable[str]:
        """Returns the stored files that it waits for, which become edges in Prefect's graph."""
        return (blob.path for blob in blobs_in(self))

    def key(self) -> str:
        names = [name for name in self.__struct_fields__ if name not in self.unkeyed]
        return key(self.kind, self.revision, [hashed(getattr(self, name)) for name in names])

    @functools.cached_property
    def cache_entry(self) -> str:
        """The path of the file that caches the job's result."""
        return layout.CACHE_ENTRY.path(stage=self.stage, key=self.key())

    @classmethod
    @functools.cache
    def result_type(cls) -> Any:
        return get_type_hints(cls.run)["return"]


def hashed(value: Any) -> Any:
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    if isinstance(value, Section):
        return value.model_dump(mode="json")
    if isinstance(value, Struct):
        return hashed(msgspec.structs.astuple(value))
    return list(map(hashed, value)) if isinstance(value, list | tuple) else value


def describe_files(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {counted(len(names) - 1, 'more file')}"


def group_by_content(
    blobs: Sequence[Blob], size: int, ends_a_group: Callable[[int], bool] = lambda number: False
) -> Iterator[slice]:
    """Groups consecutive blobs into jobs of about `size` bytes.

    The blobs' hashes decide where a group ends, so adding one changes only its own group, and the
    other jobs are reused.
    """
    start = total = 0
    for number, blob in enumerate(blobs):
        weight = max(blob.size, _COST_OF_OPENING)
        is_large = 2 * weight > size
        if start < number and is_large:
            yield slice(start, number)
            start, total = number, 0
        total += weight
        is_chosen = int(blob.digest[:12], 16) % size < weight or ends_a_group(number)
        if is_large or is_chosen or total > 3 * size or number == len(blobs) - 1:
            yield slice(start, number + 1)
            start, total = number + 1, 0


def share_out(jobs: Sequence[Job[R]], workers: int) -> list[list[Job[R]]]:
    """Divides jobs into batches, the largest first. Where small jobs are many, a batch has several.

    One process hands out the batches of the whole cluster. So beyond some size, a build gets larger
    batches and not more of them.
    """
    sizes = [max(job.input_bytes(), _MIN_JOB_BYTES) for job in jobs]
    share = sum(sizes) // workers
    limit = min(_USUAL_BATCH_BYTES, share // _MIN_BATCHES_FOR_A_WORKER)
    limit = max(limit, share // _MAX_BATCHES_FOR_A_WORKER)
    batches: list[list[Job[R]]] = []
    totals: list[int] = []
    for job, size in zip(jobs, sizes, strict=True):
        if not batches or totals[-1] + size > limit:
            batches.append([])
            totals.append(0)
        batches[-1].append(job)
        totals[-1] += size
    return [batches[number] for number in sorted(range(len(batches)), key=lambda n: -totals[n])]


class _CacheEntry(Struct):
    sha256: str
    result: msgspec.Raw


def run_and_cache(job: Job[R], store: Store) -> R:
    """Runs a job and caches its result. A worker does both, so the flow's death loses neither."""
    result = job.run(store)
    if job.cached:
        put_cached(store, job.cache_entry, result)
    return result


def put_cached(store: Store, entry: str, result: object) -> None:
    body = msgspec.json.encode(result)
    data = msgspec.json.encode(_CacheEntry(sha256(body), msgspec.Raw(body)))
    storage.write(store.url_of(entry), data, durable=False)


def load_cached(store: Store, entry: str, result_type: type[R]) -> R | None:
    """Returns a job's cached result, or None if its cache entry is missing or damaged."""
    data = storage.read_if_present(store.url_of(entry)) or b""
    try:
        found = msgspec.json.decode(data, type=_CacheEntry)
        if sha256(memoryview(found.result)) != found.sha256:
            return None
        return msgspec.json.decode(found.result, type=result_type)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


class CacheFolders:
    """Reads whole folders of cache entries, and each only once while it stays unchanged.

    Sources that lie side by side share a folder, and each of them asks for all of it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._results: dict[storage.FileInfo, Any] = {}

    def load(self, folder: str, result_type: type[R]) -> dict[str, R]:
        """Returns the result in each intact cache entry of a folder, by its path, oldest first."""
        files = storage.walk(self._store.url_of(folder))
        names = sorted(files, key=lambda name: files[name].modified)

        def read(name: str) -> R | None:
            return load_cached(self._store, f"{folder}/{name}", result_type)

        unread = [name for name in names if self._results.get(files[name]) is None]
        results = prefetch_map(read, unread, self._store.io_concurrency)
        self._results.update(zip(map(files.__getitem__, unread), results, strict=True))
        found = {f"{folder}/{name}": self._results[files[name]] for name in names}
        return {path: result for path, result in found.items() if result is not None}


def forget(job: Job[Any], store: Store) -> None:
    """Removes a job's entry, so that the next build runs it again."""
    storage.remove(store.url_of(job.cache_entry))
