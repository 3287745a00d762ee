"""Leads from the current version back to the blocks that it was built from, for takedowns.

gc keeps those for as long as it keeps their version, but `work/` may have been deleted.
"""

from tokenmill.corpus.job import load_cached
from tokenmill.corpus.selection import ShardPlan
from tokenmill.corpus.store import Store, blobs_in
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import concealed
from tokenmill.dataset.manifest import Manifest
from tokenmill.manage.work_files import read_roots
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
    blocks = {
        (own.source, own.first_file, own.block.layers[0], own.block.columns): own
        for own in (part.selected for plan in plans for part in plan.slices)
    }
    present = store.present(set(blobs_in(list(blocks.values()))))
    intact = [block for block in blocks.values() if present.issuperset(blobs_in(block))]
    pairs = zip(manifest.sources, manifest.recipe["sources"], strict=True)
    sources = [
        SourceFiles(source.name, [file.sha256 for file in source.files], concealed(settings))
        for source, settings in pairs
    ]
    return Documents(intact, sources, is_new=False) if intact else None
