"""What an order of samples is, and which one a loader's settings call for."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, get_args

from tokenmill.dataset.loader.order import require_int
from tokenmill.dataset.loader.packing import LongChats, PackedSamples, no_chat_fits
from tokenmill.dataset.loader.ranges import Ints
from tokenmill.dataset.loader.stream import BatchRow, StreamPart, TokenStream
from tokenmill.dataset.loader.windows import SequentialWindows, ShuffledWindows
from tokenmill.display import counted, listed, quoted
from tokenmill.errors import UsageError

# An order with epochs of its own, over a split, a source or a bucket. Others interleave these.
Shuffle = ShuffledWindows | PackedSamples


class SampleOrder(Protocol):
    """An endless sequence of samples, any of which can be found from its number alone."""

    @property
    def streams(self) -> list[TokenStream]:
        """The streams that the samples are read from."""

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide the order. A saved state must have the same ones."""

    @property
    def lookahead(self) -> int:
        """How many samples can be prefetched without crowding the cache."""

    @property
    def separate_plans(self) -> int:
        """How many orders `rows` must ask, each at some fixed cost."""

    def epoch_size(self) -> int:
        """Returns the number of samples in one pass over the data."""

    def epochs_at(self, samples: Ints) -> list[Ints]:
        """Returns, for each stream, the epoch that it is in at each of these rising numbers."""

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        """Returns the row of each sample number.

        Rows are best made lazily, since holding thousands sets off full garbage collections.
        """


class OrderSource(Protocol):
    """A split or a mixture, as a loader needs it."""

    def order(self, rows: "RowSettings") -> SampleOrder: ...

    def in_versions(self, saved: Any) -> "OrderSource":
        """Returns the same data in the version or versions that a state names."""


def _require_tokens(stream: TokenStream, needed: int, seq_len: int) -> None:
    if stream.token_count < needed:
        raise UsageError(
            f"Split {quoted(stream.name)} has {stream.token_count:,} tokens, but seq_len "
            f"{seq_len:,} needs at least {needed:,}. Use a shorter seq_len, or add data."
        )


class LongChatsError(UsageError):
    count = 0


class RowSettings(NamedTuple):
    seq_len: int
    seed: int | None  # An evaluation has none.
    packing: bool | None  # With None, only a stream that has chats is packed.
    long_chats: LongChats | None

    @classmethod
    def checked(
        cls, seq_len: int, seed: int | None, packing: bool | None, long_chats: LongChats | None
    ) -> "RowSettings":
        if long_chats not in (None, *get_args(LongChats)):
            raise UsageError(
                f"long_chats must be one of {listed(get_args(LongChats))}. It is {long_chats!r}."
            )
        packing = None if packing is None else bool(packing)
        if packing is False and long_chats not in (None, "split"):
            raise UsageError("long_chats is for rows that are packed. Leave out packing=False.")
        return cls(require_int("seq_len", seq_len, 1), seed, packing, long_chats)

    def packs(self, stream: TokenStream) -> bool:
        return stream.has_chats if self.packing is None else self.packing

    def orders(self, streams: Sequence[TokenStream]) -> list[SampleOrder]:
        if self.long_chats is None:
            self._require_that_chats_fit(list(filter(self.packs, streams)))
        return list(map(self._order, streams))

    def _require_that_chats_fit(self, streams: Sequence[TokenStream]) -> None:
        if count := sum(stream.count_long_chats(self.seq_len) for stream in streams):
            error = LongChatsError(
                f"A row of {self.seq_len:,} tokens is too short for {counted(count, 'chat')}. "
                'Raise seq_len, or choose: long_chats="truncate" keeps the start of each, '
                'long_chats="drop" leaves them out, and long_chats="split" goes on in other rows, '
                "without the prompt."
            )
            error.count = count
            raise error

    def _order(self, stream: TokenStream) -> SampleOrder:
        if self.packs(stream):
            is_dropped = self.long_chats == "drop"
            if is_dropped and stream.count_long_chats(self.seq_len) == stream.document_starts[-1]:
                raise no_chat_fits(stream.name, self.seq_len)
        elif self.seed is None:
            _require_tokens(stream, 2, self.seq_len)
            return SequentialWindows(stream, self.seq_len)
        else:
            _require_tokens(stream, self.seq_len + 1, self.seq_len)
        return self.shuffle(StreamPart.all_of(stream))

    def shuffle(self, part: StreamPart) -> Shuffle:
        if self.packs(part.stream):
            return PackedSamples(part, self.seq_len, self.seed or 0, self.long_chats or "split")
        return ShuffledWindows(part, self.seq_len, self.seed or 0)
