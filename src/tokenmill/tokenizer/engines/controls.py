"""Encodes text that has control tokens inside it, and finds the tokens of its trained spans.

To an engine, a control token is an ordinary added token of a changed tokenizer.json. Text in which
some spellings must stay text goes to `tokenizers`, with the real ones under other names.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, texts_of, with_replaced
from tokenmill.dataset.roles import token_byte_counts
from tokenmill.tokenizer.chat import RenderedText, Span
from tokenmill.tokenizer.engines import EncodedBatch
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.preparing import normalization_changes
from tokenmill.tokenizer.spec import spec_of

_ALIAS = "\U0010fffdcontrol{}\U0010fffd"


@functools.lru_cache(maxsize=4)
def _file_with(file: bytes, ordinary: frozenset[str], special: frozenset[str]) -> bytes:
    content = spec_of(file).json
    flags = dict.fromkeys(special, True) | dict.fromkeys(ordinary, False)
    added = [
        t | {"special": flags.get(t["content"], t["special"])} for t in content["added_tokens"]
    ]
    # A post-processor would move the offsets of tokens.
    return msgspec.json.encode(content | {"added_tokens": added, "post_processor": None})


def parsing(tokenizer: Tokenizer, spellings: Collection[str]) -> Tokenizer:
    """Returns the tokenizer that turns these special tokens' spellings into their ids."""
    if not spellings:
        return tokenizer
    file = _file_with(tokenizer.file, frozenset(spellings), frozenset())
    return dataclasses.replace(tokenizer, file=file)


class ForgedToken(Exception):
    """Text that must stay text gives a control token. The argument is that token's spelling."""


class ControlEncoder:
    """Encodes rendered text. `controls` are written by a renderer, and `parsed` by anyone."""

    def __init__(
        self, tokenizer: Tokenizer, controls: Collection[str], parsed: Collection[str]
    ) -> None:
        self._original, self._controls, self._parsed = tokenizer.file, controls, parsed
        self.tokenizer = parsing(tokenizer, [*controls, *parsed])
        self._spec = spec_of(self.tokenizer.file)
        self._byte_counts = token_byte_counts(self.tokenizer.file, tokenizer.vocab_size)
        added = self._spec.plain_added
        self._stripping_ids = {t["id"] for t in added if t["lstrip"] or t["rstrip"]}
        # Without a space that the tokenizer adds or takes, tokens' sizes give their places.
        marks_spaces = self._spec.normalizers == ["Replace"] and self._spec.model["byte_fallback"]
        adds_space = any(splitter.get("add_prefix_space") for splitter in self._spec.splitters)
        is_plain = self._spec.byte_level and self._spec.normalizers in ([], ["NFC"], ["NFKC"])
        self._sizes_tell = (is_plain or marks_spaces) and not (adds_space or self._stripping_ids)

    def encode(
        self, rendered: Sequence[RenderedText], by_engine: Callable[[Texts], EncodedBatch]
    ) -> tuple[EncodedBatch, NDArray[np.bool_], dict[int, str]]:
        """Returns the ids, their mask, and by row the token that a text forges. That has no ids."""
        texts = texts_of([document.text.encode() for document in rendered])
        masked = [row for row, document in enumerate(rendered) if document.trained]
        slow = {row for row, document in enumerate(rendered) if document.controls is not None}
        if not self._sizes_tell:
            slow.update(masked)
        elif self._spec.byte_level and self._spec.normalizers and masked:
            slow.update(normalization_changes(self._spec, texts))
        encoded = by_engine(with_replaced(texts, dict.fromkeys(slow, b"")))
        ends = np.concatenate([[0], np.cumsum(self._byte_counts[encoded.ids])])
        is_exact = np.diff(ends[encoded.offsets]) == np.diff(buffers(texts)[1])
        slow.update(row for row in masked if not is_exact[row])

        starts = ends[encoded.offsets].tolist()
        spans = [
            (starts[row] + start, starts[row] + stop)
            for row in masked
            if row not in slow
            for start, stop in _in_bytes(rendered[row])
        ]
        mask = _overlapping(ends[:-1], ends[1:], spans)
        if not masked:
            mask[:] = True
        if not slow:
            return encoded, mask, {}
        ids, masks = encoded.by_document(), np.split(mask, encoded.offsets[1:-1])
        forged = {}
        for row in slow:
            try:
                ids[row], masks[row] = self.by_reference(rendered[row])
            except ForgedToken as error:
                ids[row], masks[row], forged[row] = ids[row][:0], masks[row][:0], str(error)
        offsets = np.cumsum([0, *map(len, ids)], dtype=np.int64)
        return EncodedBatch(np.concatenate(ids), offsets), np.concatenate(masks), forged

    def by_reference(self, rendered: RenderedText) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
        """Returns one text's ids and mask, as `tokenizers` and its offsets give them."""
        text, spans = rendered.text, rendered.trained
        if rendered.controls is None:
            encoding = self._spec.reference.encode(text, add_special_tokens=False)
            ids = encoding.ids
        else:
            reference, real_ids = self._with_aliases
            text, spans = _aliased(rendered, self._spec.vocabulary)
            encoding = reference.encode(text, add_special_tokens=False)
            ids = [real_ids.get(number, number) for number in encoding.ids]
            self._require_no_forgery(rendered, ids)
        offsets = encoding.offsets
        for place, number in enumerate(ids if self._stripping_ids else ()):
            if number in self._stripping_ids:  # Its offsets cover the white space that it took.
                start, stop = offsets[place]
                piece = text[start:stop]
                offsets[place] = stop - len(piece.lstrip()), start + len(piece.rstrip())
        starts, stops = np.array(offsets, np.int64).reshape(-1, 2).T
        mask = np.ones(len(ids), bool) if spans is None else _overlapping(starts, stops, spans)
        return np.array(ids, np.uint32), mask

    def _require_no_forgery(self, rendered: RenderedText, ids: list[int]) -> None:
        written = [rendered.text[start:stop] for start, stop in rendered.controls or ()]
        for token in self._controls:
            if ids.count(self._spec.vocabulary[token]) != written.count(token):
                raise ForgedToken(token)

    @functools.cached_property
    def _with_aliases(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Gives a tokenizer that knows the control tokens only by aliases, and their real ids."""
        file = _file_with(self._original, frozenset(self._parsed), frozenset(self._controls))
        content = msgspec.json.decode(file)
        entries = [token for token in content["added_tokens"] if token["content"] in self._controls]
        reference = tokenizers.Tokenizer.from_buffer(file)
        reference.encode_special_tokens = True
        real_ids: dict[Any, int] = {}
        for entry in entries:
            flags = {
                name: entry[name] for name in ("single_word", "lstrip", "rstrip", "normalized")
            }
            reference.add_tokens([tokenizers.AddedToken(_ALIAS.format(entry["id"]), **flags)])
            real_ids[reference.token_to_id(_ALIAS.format(entry["id"]))] = entry["id"]
        return reference, real_ids


def _aliased(rendered: RenderedText, ids: dict[str, int]) -> tuple[str, list[Span] | None]:
    """Returns the text with each control token under its alias, and its trained spans there."""
    parts, at, growth = [], 0, []
    for start, stop in rendered.controls or ():
        parts += [rendered.text[at:start], _ALIAS.format(ids[rendered.text[start:stop]])]
        growth.append(len(parts[-1]) - (stop - start))
        at = stop
    text = "".join([*parts, rendered.text[at:]])
    if rendered.trained is None:
        return text, None
    edges = np.array(rendered.trained, np.int64).reshape(-1, 2)
    before = np.searchsorted([stop for _, stop in rendered.controls or ()], edges, "right")
    return text, list(map(tuple, (edges + np.cumsum([0, *growth])[before]).tolist()))


def _in_bytes(rendered: RenderedText) -> Sequence[Span]:
    text, spans = rendered.text, rendered.trained or ()
    if text.isascii():
        return spans
    edges = [0, *itertools.chain.from_iterable(spans)]
    sizes = (len(text[start:stop].encode()) for start, stop in itertools.pairwise(edges))
    offsets = list(itertools.accumulate(sizes))
    return list(zip(offsets[::2], offsets[1::2], strict=True))


def _overlapping(
    starts: NDArray[np.int64], stops: NDArray[np.int64], spans: Sequence[Span]
) -> NDArray[np.bool_]:
    """Marks the tokens that have any of their text in a span."""
    edges, changes = np.array(spans, np.int64).reshape(-1, 2), np.zeros(len(starts) + 1, np.int32)
    np.add.at(changes, stops.searchsorted(edges[:, 0], "right"), 1)
    np.add.at(changes, starts.searchsorted(edges[:, 1]), -1)
    return np.cumsum(changes[:-1]) > 0
