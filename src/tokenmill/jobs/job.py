"""A job is one task's work: a frozen record of its inputs, and a `run` method."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

from msgspec import Struct

from tokenmill.display import counted
from tokenmill.format import hashing
from tokenmill.settings import Section
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store, blobs_in

R = TypeVar("R", covariant=True)
T = TypeVar("T")

_COST_OF_OPENING = 8 << 10  # A small file takes about as long as this many bytes of a large one.
_LEAST_JOB_BYTES = 512 << 10
_USUAL_TASK_BYTES = 128 << 20
_LEAST_TASKS_FOR_A_WORKER = 6
_MOST_TASKS_FOR_A_WORKER = 16


class Job(Struct, Generic[R], frozen=True, dict=True):
    """The base of all jobs. Its fields are small, so that it can be sent to any worker.

    `run` sees only the job's fields and the store, and the key is the hash of those fields. So a
    cached result is reused only for the same inputs. A field is hashed by its value, or by its
    `fingerprint()` if it has one: a record that says where content lies is known by that content.
    """

    stage: ClassVar[str]
    # Raise this whenever the same fields would give another result.
    revision: ClassVar[int] = 1
    # These fields cannot change the result, and stay out of the key.
    unkeyed: ClassVar[tuple[str, ...]] = ()
    # A job that is not cached leaves no receipt, and runs every time.
    cached: ClassVar[bool] = True

    def run(self, store: Store) -> R:
        raise NotImplementedError

    def describe(self) -> str:
        """Names the job for a person, as in "web/train, shard 3"."""
        raise NotImplementedError

    def input_bytes(self) -> int:
        """Returns how many bytes `run` reports as progress. Larger jobs are started first."""
        return 0

    def input_paths(self) -> Iterable[str]:
        """Returns the stored files that it waits for, which become edges in Prefect's graph."""
        return (blob.path for blob in blobs_in(self))

    def key(self) -> str:
        names = [name for name in self.__struct_fields__ if name not in self.unkeyed]
        kind = type(self).__name__.removesuffix("Job").lower()
        return hashing.key(kind, self.revision, [_hashed(getattr(self, name)) for name in names])

    @functools.cached_property
    def receipt(self) -> str:
        """This is the path of the file that caches the job's result."""
        return layout.RECEIPT.path(stage=self.stage, key=self.key())

    @classmethod
    @functools.cache
    def result_type(cls) -> Any:
        return get_type_hints(cls.run)["return"]


def _hashed(value: Any) -> Any:
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    if isinstance(value, Section):
        return value.hashed_settings()
    if isinstance(value, list):
        return list(map(_hashed, value))
    return value


def describe_files(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {counted(len(names) - 1, 'more file')}"


def group_by_content(items: Iterable[tuple[T, Blob]], size: int) -> Iterator[list[T]]:
    """Groups items into jobs of about `size` bytes, given the blob of each.

    The blobs' hashes decide where a group ends, so adding an item changes only its own group, and
    the other jobs are reused.
    """
    group: list[T] = []
    total = 0
    for item, blob in items:
        weight = max(blob.size, _COST_OF_OPENING)
        is_large = 2 * weight > size
        if group and is_large:
            yield group
            group, total = [], 0
        group.append(item)
        total += weight
        if is_large or total > 3 * size or int(blob.sha256[:12], 16) % size < weight:
            yield group
            group, total = [], 0
    if group:
        yield group


def share_out(jobs: Sequence[Job[R]], workers: int) -> list[list[Job[R]]]:
    """Divides jobs among tasks, the largest first. Where small jobs are many, a task gets several.

    A task costs Prefect about as much as some megabytes of text cost a job, and one process pays
    that for the whole cluster. So beyond some size, a build gets larger tasks and not more of them.
    """
    sizes = [max(job.input_bytes(), _LEAST_JOB_BYTES) for job in jobs]
    share = sum(sizes) // workers
    limit = min(_USUAL_TASK_BYTES, share // _LEAST_TASKS_FOR_A_WORKER)
    limit = max(limit, share // _MOST_TASKS_FOR_A_WORKER)
    tasks: list[list[Job[R]]] = []
    totals: list[int] = []
    for job, size in zip(jobs, sizes, strict=True):
        if not tasks or totals[-1] + size > limit:
            tasks.append([])
            totals.append(0)
        tasks[-1].append(job)
        totals[-1] += size
    return [tasks[number] for number in sorted(range(len(tasks)), key=lambda n: -totals[n])]
