"""Streams a split's documents for an export, in their stored order or shuffled by a seed."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.dataset.loader import Dataset, Loader, Mixture, Split
from tokenmill.dataset.loader.batch import token_mask
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.order import key_of, permute
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.dataset.loader.samples import LongChatsError
from tokenmill.dataset.loader.split import stream_of
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.display import counted
from tokenmill.errors import UsageError
from tokenmill.parallel import prefetch_map

Tokens = NDArray[Any]

BATCH_TOKENS = 4 << 20
_SHUFFLED_AT_ONCE = 1 << 16


class TokenBatch(NamedTuple):
    """The tokens of some whole documents, and the length of each document."""

    tokens: Tokens
    lengths: NDArray[np.int64]
    mask: NDArray[np.bool_] | None


class ExportSource(NamedTuple):
    """The version to export, and the options of the export."""

    files: VersionFiles
    seed: int | None
    seq_len: int
    tokenizer_folder: str  # The exported tokenizer will be here once the export is complete.
    with_masks: bool
    is_mixed: bool
    loaders: dict[str, Loader]  # The rows of each stand for the split of its name.

    def batches(self, split: str) -> Iterator[TokenBatch]:
        """Yields all documents of a split, shuffled if there is a seed."""
        stream = TokenStream(self.files, split)
        masks = self.with_masks
        if split in self.loaders:
            batches = _in_rows(self.loaders[split], stream, masks)
        elif self.seed is None or self.is_mixed:
            batches = in_order(stream, masks)
        else:
            batches = _shuffled(stream, self.seed, masks)
        for batch in batches:
            yield batch
            progress.advance(batch.tokens.nbytes)

    def token_count(self, split: str) -> int:
        """Counts any padding of rows too."""
        if split in self.loaders:
            return self.loaders[split].samples_per_epoch * self.seq_len
        return self.files.manifest.splits[split].token_count

    def has_chats(self, split: str) -> bool:
        return TokenStream(self.files, split).has_chats

    def tokens(self, split: str) -> Iterator[Tokens]:
        return (batch.tokens for batch in self.batches(split))


def rows_in_a_batch(seq_len: int) -> int:
    return -(-BATCH_TOKENS // seq_len)


def _group_into_batches(lengths: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Returns the indexes of these documents, in groups of about `BATCH_TOKENS` tokens."""
    batch_numbers = (np.cumsum(lengths) - lengths) // BATCH_TOKENS
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(batch_numbers)) + 1)


def in_order(stream: TokenStream, with_masks: bool) -> Iterator[TokenBatch]:
    def spans() -> Iterator[NDArray[np.int64]]:
        for shard, first in zip(stream.shards, stream.token_starts, strict=False):
            offsets = stream.files.offsets(shard) + first
            yield from (
                offsets[group[0] : group[-1] + 2] for group in _group_into_batches(np.diff(offsets))
            )

    def read(offsets: NDArray[np.int64]) -> TokenBatch:
        span = int(offsets[0]), int(offsets[-1])
        return TokenBatch(
            stream.tokens(*span), np.diff(offsets), stream.mask(*span) if with_masks else None
        )

    return prefetch_map(read, spans(), min(4, storage.io_concurrency(stream.files.folder)))


def _in_rows(loader: Loader, stream: TokenStream, with_masks: bool) -> Iterator[TokenBatch]:
    """Yields the inputs of each sample. A document that a sample cuts ends there."""
    for batch in loader.share(0, 1):
        assert batch.cu_seqlens is not None
        is_token = token_mask(batch)
        tokens = batch.inputs[is_token].astype(stream.token_type)
        is_document = is_token.ravel()[batch.cu_seqlens[:-1]]
        lengths = np.diff(batch.cu_seqlens)[is_document].astype(np.int64)
        mask = (is_token if batch.loss_mask is None else batch.loss_mask)[is_token]
        yield TokenBatch(tokens, lengths, mask if with_masks else None)


def _shuffled(stream: TokenStream, seed: int, with_masks: bool) -> Iterator[TokenBatch]:
    count, key = stream.document_starts[-1], key_of(seed, stream.name, "export")
    concurrency = storage.io_concurrency(stream.files.folder)

    def gather(read: Callable[[int, int], Tokens], spans: NDArray[np.int64]) -> Tokens:
        return np.concatenate(
            list(prefetch_map(lambda span: read(*span), spans.tolist(), concurrency))
        )

    for first in range(0, count, _SHUFFLED_AT_ONCE):
        documents = permute(np.arange(first, min(count, first + _SHUFFLED_AT_ONCE)), count, key)
        order = np.argsort(documents)  # Looking them up in order opens each index once.
        spans = np.empty((len(documents), 2), np.int64)
        spans[order] = [stream.document_span(document) for document in documents[order].tolist()]
        lengths = spans[:, 1] - spans[:, 0]
        for group in _group_into_batches(lengths):
            tokens = gather(stream.tokens, spans[group])
            mask = gather(stream.mask, spans[group]) if with_masks else None
            yield TokenBatch(tokens, lengths[group], mask)


def recut(arrays: Iterable[Tokens], sizes: Iterable[int]) -> Iterator[tuple[int, Tokens]]:
    """Cuts arrays of tokens at the ends of parts of these sizes.

    It yields each slice with the number of its part, so no part has to be held in memory.
    """
    parts = enumerate(sizes)
    number = room = 0
    for tokens in arrays:
        while len(tokens):
            if not room:
                number, room = next(parts)
            piece, tokens = tokens[:room], tokens[room:]
            room -= len(piece)
            yield number, piece


# The trainers of the other formats read windows, wherever those start.
_KEEP_CHATS_WHOLE = ("hf", "olmo")


class ExportOptions(NamedTuple):
    format: str
    seed: int | None
    seq_len: int
    without_masks: bool
    mixture: bool | None
    long_chats: LongChats | None


def plan_rows(
    dataset: Dataset, manifest: Manifest, asked: ExportOptions
) -> tuple[bool, dict[str, Loader]]:
    """Says whether train follows the mixture, and returns the loader of each split that has one."""
    if asked.format == "text":
        if asked.mixture or asked.seed is not None:
            raise UsageError(
                "The format text has each document once, in its stored order. Leave out --mixture "
                "and --shuffle-seed."
            )
        return False, {}
    is_mixed, packs = _follows_mixture(manifest, asked), asked.format in _KEEP_CHATS_WHOLE
    if not packs:
        _require_leave_to_cut_chats(manifest, asked)
    if asked.format == "megatron":
        return is_mixed, {}
    # OLMo-core packs whole documents itself, and truncates those that are too long.
    wants_rows = asked.format == "hf" or (packs and asked.long_chats is not None)
    parts: dict[str, Split | Mixture] = {
        name: split for name, split in dataset.items() if wants_rows and stream_of(split).has_chats
    }
    if is_mixed:
        parts["train"] = dataset.mixture()
    return is_mixed, {name: _loader(part, asked, packs) for name, part in parts.items()}


def _follows_mixture(manifest: Manifest, asked: ExportOptions) -> bool:
    phases = len(manifest.recipe.get("mixture", ()))
    if asked.mixture and not phases:
        raise UsageError(f"{manifest.name} has no mixture. Leave out --mixture.")
    if asked.mixture is None and phases > 1:
        remedy = (
            "to get a list for each phase, and one that blends them"
            if asked.format == "megatron"
            else "and tell the trainer not to shuffle"
        )
        raise UsageError(
            f"The mixture has {phases} phases, which a trainer loses when it shuffles. Pass "
            f"--mixture {remedy}, or --no-mixture for each document once."
        )
    return bool(phases) and asked.mixture is not False


def _require_leave_to_cut_chats(manifest: Manifest, asked: ExportOptions) -> None:
    if manifest.has_masks() and not asked.without_masks:
        raise UsageError(
            f"This dataset has loss masks, which the format {asked.format} cannot hold. Use hf or "
            "olmo, or pass --without-masks to train on chats as on any text, with their prompts, "
            "in windows that start anywhere."
        )
    is_accepted = asked.long_chats == "split" or (asked.without_masks and not asked.long_chats)
    if any(source.framing for source in manifest.sources) and not is_accepted:
        raise UsageError(
            f"The format {asked.format} is read in windows, which start inside replies. Use hf or "
            "olmo, or pass --long-chats split to train on replies without their prompts."
        )


def _loader(part: Split | Mixture, asked: ExportOptions, packs: bool) -> Loader:
    options: dict[str, Any] = {"epochs": 1} if isinstance(part, Split) else {}
    options |= {"long_chats": asked.long_chats} if packs else {"packing": False}
    rows, seed = rows_in_a_batch(asked.seq_len), asked.seed or 0
    try:
        return part.loader(asked.seq_len, rows, rank=0, seed=seed, boundaries=True, **options)
    except LongChatsError as error:
        raise UsageError(
            f"A row of {asked.seq_len:,} tokens is too short for {counted(error.count, 'chat')}. "
            "Raise --seq-len, or pass --long-chats truncate, drop or split."
        ) from None
