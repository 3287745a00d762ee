"""Chooses how a stream is cut into rows, so that no reply is parted from its prompt unasked."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from tokenmill.display import counted, listed, quoted
from tokenmill.errors import UsageError
from tokenmill.loader.arguments import require_int
from tokenmill.loader.packing import LongChats, PackedSamples
from tokenmill.loader.samples import SampleOrder, SequentialWindows, ShuffledWindows
from tokenmill.loader.stream import TokenStream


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
                raise UsageError(
                    f"No chat of {quoted(stream.name)} fits in {self.seq_len:,} tokens. Raise "
                    'seq_len, or pass long_chats="truncate".'
                )
            return PackedSamples(stream, self.seq_len, self.seed or 0, self.long_chats or "split")
        if self.seed is None:
            return SequentialWindows(stream, self.seq_len)
        return ShuffledWindows(stream, self.seq_len, self.seed)
