"""One split of a dataset: its documents, its tokens and its loaders."""

import importlib.util
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.buckets import bucket_name
from tokenmill.dataset.loader.files import ReadPass
from tokenmill.dataset.loader.loader import EvaluationLoader, Loader
from tokenmill.dataset.loader.order import require_int, require_seed
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.dataset.loader.samples import RowSettings, SampleOrder
from tokenmill.dataset.loader.stream import Origin, TokenStream, shards_of
from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    import pyarrow

__all__ = ["Origin", "Split"]


class _SplitSource(NamedTuple):
    stream: TokenStream

    def order(self, rows: RowSettings) -> SampleOrder:
        return rows.orders([self.stream])[0]

    def in_versions(self, saved: Any) -> "_SplitSource":
        if isinstance(saved, list):
            raise UsageError("Cannot resume. The state is of a mixture, and this is one split.")
        return _SplitSource(self.stream.in_version(self.stream.files.of_version(saved)))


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
        stream = self._stream
        return Split(TokenStream(stream.files, stream.split, name, stream.bucket))

    def bucket(self, /, **key: Any) -> "Split":
        """Returns some buckets of one source as a split, as in `bucket(quality=4)`.

        Args:
            key: For one attribute or several, the value, or the bucket's number from 0.
        """
        stream, (source, *others) = self._stream, self.sources
        if others:
            raise UsageError(f"Buckets belong to a source. Call .source({source!r}).bucket(...).")
        key = {name: getattr(v, "item", lambda v=v: v)() for name, v in key.items()}  # NumPy's.
        is_narrower = key and not key.keys() & stream.bucket.keys()
        if not (
            is_narrower and shards_of(stream.manifest, stream.split, source, stream.bucket | key)
        ):
            buckets = stream.manifest.source(source).buckets
            own = dict.fromkeys(s.bucket for s in stream.shards if s.bucket is not None)
            names = listed(bucket_name(buckets[number].key) for number in own)
            raise UsageError(
                f"Split {quoted(self.name)} has no bucket {quoted(bucket_name(key))}. "
                + (f"It has {names}." if buckets else "Give its source `buckets` in the recipe.")
            )
        return Split(TokenStream(stream.files, stream.split, source, stream.bucket | key))

    def attributes(self) -> "pyarrow.Table":
        """Returns the attributes, with a row for each document. It needs the package `pyarrow`."""
        if "pyarrow" not in sys.modules and importlib.util.find_spec("pyarrow") is None:
            raise UsageError("Attributes are read with pyarrow. Run: pip install pyarrow")
        from tokenmill.dataset.loader.attributes import attributes_of

        return attributes_of(self._stream.files, self._stream.shards)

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
        """Returns how many chats have more than `seq_len` tokens, and so need `long_chats`."""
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
        rank: int | None = None,
        world_size: int = 1,
        seed: int = 0,
        start: int = 0,
        epochs: int | None = None,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
        boundaries: bool | None = None,
    ) -> Loader:
        """Returns a loader of shuffled batches for one rank of a training job.

        Args:
            seq_len: The number of inputs in a row.
            global_batch_size: The number of rows in one step, over all ranks. It must be a multiple
                of `world_size`.
            rank: This process's data-parallel rank, from 0. Ranks take consecutive slices of each
                step's rows. It is required in a job of several processes.
            world_size: The number of ranks.
            seed: The seed of the shuffle, which must be the same on every rank.
            start: How many samples to skip. It is refused if the version may not be the one that
                it was counted in. To resume, use `Loader.load_state_dict`.
            epochs: How many passes to make over the split. By default the loader never ends.
            packing: Whether rows hold whole documents and then padding. By default they do if the
                split has chats, and are otherwise windows that run across the ends of documents.
            long_chats: What to do with a chat that is longer than a row: "truncate", "drop" or
                "split". It is required if there is such a chat.
            boundaries: Whether batches have `position_ids` and `cu_seqlens`, with which a model can
                keep attention within each document. By default, packed rows have them.
        """
        rows = RowSettings.checked(seq_len, require_seed(seed), packing, long_chats)
        source = _SplitSource(self._stream)
        return Loader(source, rows, global_batch_size, rank, world_size, start, epochs, boundaries)

    def evaluation(
        self,
        seq_len: int,
        global_batch_size: int,
        *,
        rank: int | None = None,
        world_size: int = 1,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
        boundaries: bool | None = None,
    ) -> Loader:
        """Returns a loader that makes one pass, and starts anew each time it is iterated.

        In plain text, it goes in order, and every token but the first is a target exactly once.
        Chats are packed. The arguments are those of `loader`.
        """
        rows = RowSettings.checked(seq_len, None, packing, long_chats)
        source = _SplitSource(self._stream)
        return EvaluationLoader(source, rows, global_batch_size, rank, world_size, 0, 1, boundaries)


def stream_of(split: Split) -> TokenStream:
    """Returns a split's stream, which is not part of the public API."""
    return split._stream
