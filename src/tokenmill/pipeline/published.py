"""Leads from the current version back to the blocks that it was built from, for takedowns.

gc keeps those for as long as it keeps their version, but `work/` may have been deleted.
"""

from contextlib import suppress

from tokenmill.corpus.job import load_cached
from tokenmill.corpus.selection import BlockSlice, ShardPlan
from tokenmill.corpus.store import Store, blobs_in
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import concealed
from tokenmill.dataset.manifest import Manifest
from tokenmill.errors import DamagedBlobError
from tokenmill.manage.work_files import read_roots
from tokenmill.parallel import prefetch_map
from tokenmill.steps.corpus_step import Documents, SourceFiles


def published_documents(store: Store, manifest: Manifest) -> Documents | None:
    """Returns the blocks that hold a version's documents, as far as they are in the store."""
    recorded = read_roots(store.url, manifest.name, manifest.version)
    entries = [
        path
        for path in (recorded.paths if recorded else ())
        if (layout.CACHE_ENTRY.parse(path) or {}).get("stage") == "shard"
    ]
    plans = [plan for path in entries for plan in load_cached(store, path, list[ShardPlan]) or ()]
    plans.sort(key=lambda plan: (plan.source, plan.first_file))

    def slices_of(plan: ShardPlan) -> list[BlockSlice]:
        with suppress(DamagedBlobError):
            return plan.read_slices(store)
        return []

    slices = (part for own in prefetch_map(slices_of, plans, store.io_concurrency) for part in own)
    blocks = {
        (own.source, own.first_file, own.block.layers[0], own.block.columns): own
        for own in (part.selected for part in slices)
    }
    present = store.present(set(blobs_in(list(blocks.values()))))
    intact = [block for block in blocks.values() if present.issuperset(blobs_in(block))]
    pairs = zip(manifest.sources, manifest.recipe["sources"], strict=True)
    sources = [
        SourceFiles(source.name, [file.sha256 for file in source.files], concealed(settings))
        for source, settings in pairs
    ]
    return Documents(intact, sources, is_new=False) if intact else None
