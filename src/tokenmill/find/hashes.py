"""Gets a document's text from the store's work files, where its tokens cannot give it back.

That is so for a chat, and with a tokenizer that normalizes or loses text. gc keeps these files for
as long as it keeps their version.
"""

from contextlib import suppress
from functools import cached_property

from tokenmill.errors import RestartBuild, TokenmillError
from tokenmill.format.details import Origins
from tokenmill.format.manifest import ShardRecord
from tokenmill.history import roots
from tokenmill.history.leases import path_in_store, store_containing
from tokenmill.jobs.receipts import load_cached
from tokenmill.loader.files import VersionFiles
from tokenmill.stages.shard import ShardPlan
from tokenmill.store import layout
from tokenmill.store.store import Store


class WorkFiles:
    def __init__(self, files: VersionFiles) -> None:
        self._files, self._store = files, Store(store_containing(path_in_store(files.folder)))

    @cached_property
    def _plans(self) -> list[ShardPlan]:
        manifest, plans = self._files.manifest, list[ShardPlan]()
        recorded = roots.read(self._store.url, manifest.name, manifest.version)
        for path in recorded.paths if recorded else ():
            if (layout.RECEIPT.parse(path) or {}).get("stage") == "shard":
                plans += load_cached(self._store, path, list[ShardPlan]) or ()
        return plans

    def text_of(self, split: str, shard: ShardRecord, row: int) -> bytes | None:
        """Returns the text of a shard's document, or None if its work files are gone."""
        origin = self._files.origins(shard).find(row)
        with suppress(TokenmillError, RestartBuild):
            for plan in self._plans:
                is_same_part = plan.label.startswith(f"{shard.source}/{split}, ")
                if is_same_part and plan.first_file == shard.first_file:
                    # Encoding may have dropped some documents, so the plan's rows may be others.
                    planned = self._store.get_record(plan.origins, Origins).document_from(*origin)
                    if planned is not None:
                        return self._text_in(plan, planned)
        return None

    def _text_in(self, plan: ShardPlan, number: int) -> bytes | None:
        for part in plan.slices:
            rows = part.read_rows(self._store)
            if number < len(rows):
                row = int(rows[number])
                return bytes(part.selected.block.read_texts(self._store, row, row + 1)[0].as_py())
            number -= len(rows)
        return None
