"""One split of a dataset: its documents, its tokens and its loaders."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.display import counted, listed, quoted
from tokenmill.errors import UsageError
from tokenmill.loader.arguments import require_int
from tokenmill.loader.files import ReadPass
from tokenmill.loader.loader import EvaluationLoader, Loader
from tokenmill.loader.packing import PackedSamples
from tokenmill.loader.samples import SampleOrder, SequentialWindows, ShuffledWindows
from tokenmill.loader.stream import Origin, TokenStream

__all__ = ["Origin", "Split"]


def shuffled_order(stream: TokenStream, seq_len: int, seed: int, packing: bool) -> SampleOrder:
    """Checks a training loader's arguments, and returns the order of its samples."""
    seq_len, seed = require_int("seq_len", seq_len, 1), require_int("seed", seed, 0, 2**64 - 1)
    if packing:
        return PackedSamples(stream, seq_len, seed)
    return ShuffledWindows(stream, seq_len, seed)


def warn_of_long_chats(streams: list[TokenStream], seq_len: int) -> None:
    """Says, for a loader that packs, how many chats it has to cut."""
    if count := sum(stream.count_long_chats(int(seq_len)) for stream in streams):
        warnings.warn(
            f"Packing cuts {counted(count, 'chat')} of over {int(seq_len):,} tokens into several "
            "rows, in which a reply may lack its prompt. Raise seq_len, or set max_length on the "
            "source.",
            stacklevel=3,
        )


class Split:
    """The documents of one split, end to end. Documents and tokens are both numbered from 0.

    Two splits are equal if they have the same name and version, wherever they were opened.

    Attributes:
        name: The split's name, such as "train", or "train/web" for one source's part of it.
        token_count: The number of tokens, including the special tokens around each document.
        document_count: The number of documents.
    """

    def __init__(self, stream: TokenStream) -> None:
        self._stream = stream
        self.name = stream.name
        self.token_count = stream.token_count
        self.document_count = stream.document_starts[-1]

    def _identity(self) -> tuple[str, str]:
        return self._stream.manifest.version, self._stream.name

    def __eq__(self, other: object) -> bool:
        return self._identity() == other._identity() if isinstance(other, Split) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return (
            f"<Split {self.name}: {self.document_count:,} documents, {self.token_count:,} tokens>"
        )

    @property
    def sources(self) -> list[str]:
        """The names of the sources that have documents in this split."""
        return list(dict.fromkeys(shard.source for shard in self._stream.shards))

    def source(self, name: str) -> "Split":
        """Returns the part that came from the source `name`, as a split that is numbered from 0."""
        if name not in self.sources:
            raise UsageError(
                f"Split {quoted(self.name)} has no source {quoted(name)}. "
                f"It has {listed(self.sources)}."
            )
        return Split(TokenStream(self._stream.files, self.name.partition("/")[0], name))

    def document(self, number: int) -> NDArray[Any]:
        """Returns the ids of the document with this number, including any bos and eos around it."""
        return self.tokens(*self.document_span(number))

    def text(self, number: int) -> str:
        """Returns a document's text, without its framing. It needs the package `tokenizers`.

        Control tokens inside it, such as those of a chat, are spelled out.
        """
        manifest, ids = self._stream.manifest, self.document(number)
        source = self._stream.shard_of(int(number)).source
        before, after = manifest.roles.frame(manifest.framing_of(source))
        return self._stream.files.tokenizer.decode(
            ids[len(before) : len(ids) - len(after)].tolist()
        )

    def loss_mask(self, number: int) -> NDArray[np.bool_]:
        """Says for each token of `document(number)` whether it is trained on."""
        return self._stream.mask(*self.document_span(number), ReadPass())

    def count_long_chats(self, seq_len: int) -> int:
        """Returns how many chats have more than `seq_len` tokens, so that packing cuts them."""
        return self._stream.count_long_chats(require_int("seq_len", seq_len, 1))

    def document_span(self, number: int) -> tuple[int, int]:
        """Returns the token offsets at which the document with this number starts and stops."""
        return self._stream.document_span(self._require_document(number))

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        """Returns a copy of the ids from the offset `start` up to, but not including, `stop`."""
        start = require_int("start", start, 0, self.token_count)
        stop = require_int("stop", stop, start, self.token_count)
        return self._stream.tokens(start, stop, ReadPass())

    def document_at(self, token: int) -> int:
        """Returns the number of the document that holds the token at this offset."""
        return self._stream.document_at(
            require_int("The token's offset", token, 0, self.token_count - 1)
        )

    def origin(self, document: int) -> Origin:
        """Returns the source, file and record that the document with this number came from."""
        return self._stream.origin(self._require_document(document))

    def _require_document(self, number: int) -> int:
        return require_int("The document's number", number, 0, self.document_count - 1)

    def loader(
        self,
        seq_len: int,
        global_batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        start: int = 0,
        epochs: int | None = None,
        packing: bool = False,
        boundaries: bool = False,
    ) -> Loader:
        """Returns a loader of shuffled batches for one rank of a training job.

        Args:
            seq_len: The number of inputs in a row.
            global_batch_size: The number of rows in one step, over all ranks. It must be a multiple
                of `world_size`.
            rank: This process's number, from 0. Ranks take consecutive slices of each step's rows.
            world_size: The number of ranks.
            seed: The seed of the shuffle, which must be the same on every rank.
            start: How many samples to skip. To resume, pass the last batch's `consumed`.
            epochs: How many passes to make over the split. By default the loader never ends.
            packing: Whether rows hold whole documents and then padding. By default they are windows
                that run across the ends of documents.
            boundaries: Whether batches have `position_ids` and `cu_seqlens`, with which a model can
                keep attention within each document.
        """
        order = shuffled_order(self._stream, seq_len, seed, packing)
        warn_of_long_chats([self._stream] * bool(packing), seq_len)
        return Loader(
            order, int(seq_len), global_batch_size, rank, world_size, start, epochs, boundaries
        )

    def evaluation(
        self,
        seq_len: int,
        global_batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        boundaries: bool = False,
    ) -> Loader:
        """Returns a loader that makes one pass in order, and starts anew each time it is iterated.

        Every token but the first is a target exactly once. The arguments are those of `loader`.
        """
        order = SequentialWindows(self._stream, require_int("seq_len", seq_len, 1))
        return EvaluationLoader(
            order, int(seq_len), global_batch_size, rank, world_size, 0, 1, boundaries
        )


def stream_of(split: Split) -> TokenStream:
    """Returns a split's stream, which is not part of the public API."""
    return split._stream
