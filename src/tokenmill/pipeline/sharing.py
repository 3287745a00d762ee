"""Takes a shard from another dataset of the store that has it, so that it is encoded only once.

validate reads such a shard back like any new one.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokenmill import storage
from tokenmill.corpus.job import load_cached, put_cached
from tokenmill.corpus.store import Blob, Store, blobs_in, in_dataset
from tokenmill.dataset import layout
from tokenmill.errors import StorageError
from tokenmill.manage.versions import dataset_names
from tokenmill.parallel import prefetch_map

if TYPE_CHECKING:
    from tokenmill.pipeline.encode import EncodeJob, EncodeResult

_LARGEST_COPY = 5 * 10**9  # S3 copies no more in one request.


def shards_elsewhere(
    store: Store, jobs: "list[EncodeJob]"
) -> "Iterator[tuple[EncodeJob, str, EncodeResult]]":
    """Yields each job whose result another dataset has, with that one's name and the result."""
    others, settings = [], jobs[0].settings
    tokenizer = layout.TOKENIZER.folder(sha256=settings.tokenizer.file.sha256)
    for name in dataset_names(store.url):
        with suppress(StorageError):  # This worker may not be allowed to read another dataset.
            if name != settings.dataset and storage.walk(store.url_of(in_dataset(name, tokenizer))):
                others.append(name)

    def find(job: "EncodeJob") -> "tuple[EncodeJob, str, EncodeResult] | None":
        for name in others:
            theirs = replace(job, settings=replace(job.settings, dataset=name))
            found = load_cached(store, theirs.cache_entry, job.result_type())
            blobs = set(blobs_in(found))
            if found and store.present(blobs) == blobs:
                return (job, name, found) if all(b.size < _LARGEST_COPY for b in blobs) else None
        return None

    return filter(None, prefetch_map(find, jobs if others else [], store.io_concurrency))


def link_shards(store: Store, jobs: "list[EncodeJob]") -> None:
    """Gives these jobs their files and their cache entries, where it can."""

    def link(found: "tuple[EncodeJob, str, EncodeResult]") -> None:
        job, name, result = found

        def ours(blob: Blob) -> Blob:
            path = blob.path.removeprefix(in_dataset(name, ""))
            return Blob(in_dataset(job.settings.dataset, path), blob.size)

        with suppress(StorageError):
            pairs = ((blob.path, ours(blob).path) for blob in blobs_in(result))
            if all(storage.link(*map(store.url_of, pair)) for pair in pairs):
                if files := result.files:
                    mask = files.mask and replace(files.mask, blob=ours(files.mask.blob))
                    tokens, index = ours(files.tokens), ours(files.index)
                    files = replace(files, tokens=tokens, index=index, mask=mask)
                put_cached(store, job.cache_entry, replace(result, files=files, linked_from=name))

    list(prefetch_map(link, shards_elsewhere(store, jobs), store.io_concurrency))
