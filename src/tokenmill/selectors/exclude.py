"""Drops every copy of the documents whose hashes a list names."""

import json
import re
from typing import Any

import numpy as np

from tokenmill import storage
from tokenmill.display import counted, listed, quoted, redact
from tokenmill.errors import InputError
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.selector import Selection, Selector, VerdictJob
from tokenmill.selectors.verdicts import OpenBlock, VerdictChanges, judge_blocks
from tokenmill.settings import Location
from tokenmill.storage import access
from tokenmill.store.store import Store

EXCLUDED = "excluded"
_MOST_BYTES = 64 * 10**6
_PREFIX_BYTES = 16  # A block's table has this much of each hash.
_LINE = re.compile(r"([0-9a-fA-F]{64})(?:[\s#].*)?")


class ExcludeSelector(Selector):
    exclude: Location | None = None
    """A text file with the SHA-256 of each document to drop, as `tokenmill find` prints it."""

    def hashed_settings(self) -> dict[str, Any]:
        return {"exclude": True} if self.exclude else {}  # The manifest holds no location.

    def check_inputs(self) -> None:
        self._listed_hashes()

    def _listed_hashes(self) -> list[str]:
        if not self.exclude:
            return []
        access.require("SOURCES", self.exclude)
        data = storage.read_small(self.exclude, _MOST_BYTES, "list to exclude")
        hashes = set()
        lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "replace"))
        for number, line in enumerate(map(str.strip, lines), 1):
            if found := _LINE.fullmatch(line):
                hashes.add(found[1].lower())
            elif line and not line.startswith("#"):
                raise InputError(
                    f"{redact(self.exclude)}, line {number}: {quoted(line)} does not start with a "
                    "SHA-256. Take it from `tokenmill find`, or start a comment with #."
                )
        return sorted(hashes)

    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        if not (hashes := self._listed_hashes()):
            return
        prefixes = b"".join(bytes.fromhex(text)[:_PREFIX_BYTES] for text in hashes)
        results = selection.judge(
            map_jobs, lambda part: ExcludeJob(selection.blocks[part], prefixes)
        )
        matched = {number for changes in results for number in changes.matched}
        if unmatched := [text for number, text in enumerate(hashes) if number not in matched]:
            selection.warnings.append(
                f"No document matches {counted(len(unmatched), 'line')} of the list to exclude: "
                f"{listed(unmatched, 3)}. Either it is gone from its source, or a changed setting "
                "has changed its text. Look for it again with `tokenmill find`."
            )


class ExcludeJob(VerdictJob, frozen=True):
    prefixes: bytes  # These are sorted.

    def run(self, store: Store) -> VerdictChanges:
        prefixes, matched = np.frombuffer(self.prefixes, f"S{_PREFIX_BYTES}"), set[int]()

        def judge(block: OpenBlock) -> None:
            hashes = np.frombuffer(block.table.hashes.astype(">u8").tobytes(), prefixes.dtype)
            places = prefixes.searchsorted(hashes).clip(max=len(prefixes) - 1)
            is_listed = prefixes[places] == hashes
            matched.update(places[is_listed].tolist())
            block.drop(is_listed, EXCLUDED, examples=False)  # An excerpt would publish it.

        changes = judge_blocks(store, self.blocks, judge)
        changes.matched.extend(sorted(matched))
        return changes
