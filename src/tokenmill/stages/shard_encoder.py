"""Turns the documents of one shard into framed ids, and keeps the accounts of what it drops."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.chat.conversation import BadChat
from tokenmill.display import byte_size, quoted
from tokenmill.documents.ledger import BAD, NOTHING_TO_TRAIN_ON, DropRecord
from tokenmill.documents.rendered import RenderedText
from tokenmill.documents.texts import Texts, batches, buffers, texts_of
from tokenmill.format.manifest import token_type_for
from tokenmill.format.roles import Framing
from tokenmill.stages.rendering import Rendering, SourceRenderer, renderer_for
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.model import Tokenizer, dedicated_unk_id, reserved_id_cause, reserved_ids
from tokenmill.tokenizer.preparing import lost_bytes
from tokenmill.tokenizer.spec import spec_of

_Engine = engines.GigatokenEngine | engines.ReferenceEngine
_Unusable = dict[int, tuple[str, str]]  # By row, this has the reason for a drop and its cause.


class ShardEncoder:
    """Encodes a shard's documents, batch by batch.

    Attributes:
        tokenizer: The tokenizer as the engine gets it, which parses the source's control tokens.
        masks: The loss mask of each batch, if the source has one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        framing: Framing,
        use_all_cores: bool,
        rendering: Rendering | None = None,
    ) -> None:
        renderer = renderer_for(tokenizer, rendering) if rendering else None
        self.tokenizer = renderer.encoder.tokenizer if renderer else tokenizer
        self._renderer = renderer if renderer and renderer.changes_text else None
        self._has_mask, self._use_all_cores = bool(rendering and rendering.has_mask), use_all_cores
        self._before, self._after = tokenizer.special_tokens.frame(framing)
        self._unk = dedicated_unk_id(tokenizer)
        self._is_reserved = np.zeros(tokenizer.vocab_size, bool)
        self._is_reserved[list(reserved_ids(self.tokenizer))] = True
        self._documents_seen = 0
        self.token_type = token_type_for(tokenizer.vocab_size)
        self.lengths: list[NDArray[np.int64]] = []
        self.masks: list[NDArray[np.bool_]] = []
        self.drops: list[DropRecord] = []
        self.counted: Counter[str] = Counter()
        self.text_bytes = 0

    def encode(self, texts: Texts) -> Iterator[NDArray[Any]]:
        """Yields the framed ids of the documents that are kept."""
        file = self.tokenizer.file
        for batch in batches(texts, engines.engine(file).batch_bytes):
            engine = engines.engine(file)  # It is renewed from time to time.
            # A document that is too large for anything is a batch of its own.
            size, reference_limit = len(buffers(batch)[0]), engines.ReferenceEngine.document_limit
            if size > engine.document_limit:
                self._drop(0, BAD, _too_large_cause(engine.document_limit))
            elif self._renderer and size > reference_limit:
                self._drop(0, BAD, _too_large_to_render_cause(reference_limit))
            else:
                try:
                    yield self._encode_batch(engine, batch)
                except engines.UncuttableDocument:
                    self._drop(0, BAD, _uncuttable_cause(reference_limit))
            self._documents_seen += len(batch)
            progress.advance(size)

    def _encode_batch(self, engine: _Engine, batch: Texts) -> NDArray[Any]:
        # To share one very large document among cores, gigatoken would hold its ids twice.
        parallel = self._use_all_cores and len(batch) > 1
        by_engine, unusable = partial(engine.encode, parallel=parallel), _Unusable()
        if self._renderer:
            rendered = self._render(self._renderer, batch, unusable)
            (ids, offsets), mask, forged = self._renderer.encoder.encode(rendered, by_engine)
            unusable |= {row: (BAD, _forged_cause(token)) for row, token in forged.items()}
            batch = texts_of([document.text.encode() for document in rendered])
        else:
            ids, offsets = by_engine(batch)
        may_hold_special = engine.may_yield_special or bool(self._renderer)
        kept = self._drop_unusable(ids, offsets, may_hold_special, unusable)
        lengths = np.diff(offsets)
        if self._has_mask:
            self.masks.append(mask[np.repeat(kept, lengths)])
        if not kept.all():
            ids, lengths = ids[np.repeat(kept, lengths)], lengths[kept]
        if self._unk is not None:
            self.counted["unknown_tokens"] += int(np.count_nonzero(ids == self._unk))
        self.counted["lost_bytes"] += lost_bytes(spec_of(self.tokenizer.file), batch)
        self.text_bytes += int(np.diff(buffers(batch)[1])[kept].sum())
        return self._frame(ids, lengths)

    def _render(
        self, renderer: SourceRenderer, batch: Texts, unusable: _Unusable
    ) -> list[RenderedText]:
        """Returns an empty text for each document that it adds to `unusable`."""
        rendered = []
        for row, text in enumerate(batch.to_pylist()):
            try:
                document = renderer.render(text.decode())
                if self._has_mask and not document.trained:
                    unusable[row] = NOTHING_TO_TRAIN_ON, ""
            except BadChat as cause:
                unusable[row] = BAD, str(cause)
            rendered.append(RenderedText("") if row in unusable else document)
            for notice in rendered[-1].notices:
                self.counted[notice] += 1
        return rendered

    def _drop(self, row: int, reason: str, cause: str) -> None:
        self.drops.append(DropRecord(reason, 0, None, self._documents_seen + row, cause=cause))

    def _drop_unusable(
        self,
        ids: NDArray[np.uint32],
        offsets: NDArray[np.int64],
        may_hold_special: bool,
        known: _Unusable,
    ) -> NDArray[np.bool_]:
        """Drops documents with no tokens or with a special one, and says which are kept."""
        if len(ids) and ids.max() >= len(self._is_reserved):  # It would wrap around as a uint16.
            raise RuntimeError(f"The engine gave id {ids.max()}, which is past the vocabulary.")
        unusable = {int(row): ("no_tokens", "") for row in np.flatnonzero(np.diff(offsets) == 0)}
        if may_hold_special:
            places = np.flatnonzero(self._is_reserved[ids])
            rows, firsts = np.unique(offsets.searchsorted(places, "right") - 1, return_index=True)
            for row, token in zip(rows.tolist(), ids[places[firsts]].tolist(), strict=True):
                unusable[row] = BAD, reserved_id_cause(self.tokenizer, token)
        unusable |= known
        for row in sorted(unusable):
            self._drop(row, *unusable[row])
        kept = np.ones(len(offsets) - 1, bool)
        kept[list(unusable)] = False
        return kept

    def _frame(self, ids: NDArray[np.uint32], lengths: NDArray[np.int64]) -> NDArray[Any]:
        """Narrows the ids to the shard's type, and puts the framing around each document."""
        ends = np.cumsum(lengths)
        places = [ends - lengths] * len(self._before) + [ends] * len(self._after)
        self.lengths.append(lengths + len(places))
        tokens = ids.astype(self.token_type)
        if not places:
            return tokens
        framing = np.tile(self._before + self._after, len(lengths))
        return np.insert(tokens, np.stack(places, axis=1).ravel(), framing)


def _too_large_cause(limit: int) -> str:
    return (
        f"the document is larger than {byte_size(limit)}, the limit for a tokenizer that only "
        "`tokenizers` can encode. Split it, or set max_length on its source."
    )


def _uncuttable_cause(limit: int) -> str:
    return (
        f"it has over {byte_size(limit)} with no space or full stop after a word, and in that a "
        "character that only `tokenizers` can encode. Split it, or set max_length on its source."
    )


def _too_large_to_render_cause(limit: int) -> str:
    return (
        f"it is larger than {byte_size(limit)}, the limit for a chat or with fim. Split it, or set "
        "max_length on its source."
    )


def _forged_cause(token: str) -> str:
    return (
        f"text in it encodes to the control token {quoted(token)}. Remove that text, or use a "
        "tokenizer that cannot spell the token."
    )
