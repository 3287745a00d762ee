"""Says which tokens each sample number stands for."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol

from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.loader.order import Ints, StripeLayout, key_of, windows_at
from tokenmill.loader.stream import TokenStream

if TYPE_CHECKING:
    from tokenmill.loader.rows import RowSettings

# A span is (stream, start, stop, continues). Its inputs are the tokens from `start` up to `stop`.
# If it continues, the token at `stop` is its last target, and otherwise that target is masked.
# A row is the spans of one sample. Both are plain tuples, which are the quickest to make.
TokenSpan = tuple[TokenStream, int, int, bool]
BatchRow = tuple[TokenSpan, ...]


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


def identity_of(stream: TokenStream, order: str, seed: int | None) -> dict[str, Any]:
    """Returns the `identity` of an order over one stream. Checkpoints store it as it is."""
    return {"version": stream.manifest.version, "split": stream.name, "order": order, "seed": seed}


def require_tokens(stream: TokenStream, needed: int, seq_len: int) -> None:
    if stream.token_count < needed:
        raise UsageError(
            f"Split {quoted(stream.name)} has {stream.token_count:,} tokens, but seq_len "
            f"{seq_len:,} needs at least {needed:,}. Use a shorter seq_len, or add data."
        )


class ShuffledWindows:
    """The `SampleOrder` that gives each window once an epoch, in a new order each time.

    A window has seq_len + 1 tokens, and its last token is the first of the next window.
    """

    def __init__(self, stream: TokenStream, seq_len: int, seed: int) -> None:
        require_tokens(stream, seq_len + 1, seq_len)
        self._stream, self._seq_len, self._key = stream, seq_len, key_of(seed, stream.name)
        count = (stream.token_count - 1) // seq_len
        self._layout = StripeLayout.for_items(count, seq_len * stream.token_size, stream.page_size)
        self.streams, self.identity = [stream], identity_of(stream, "windows", seed)
        self.lookahead = self._layout.group_size // 2

    def epoch_size(self) -> int:
        return self._layout.total

    def epochs_at(self, samples: Ints) -> list[Ints]:
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        stream, length = self._stream, self._seq_len
        starts = windows_at(samples, self._layout, self._key) * length
        return (((stream, start, start + length, True),) for start in starts.tolist())


class SequentialWindows:
    """The `SampleOrder` for evaluation, in which every token but the first is a target once.

    It gives the windows as they are stored, and the last of them may be short.
    """

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        require_tokens(stream, 2, seq_len)
        self._stream, self._seq_len = stream, seq_len
        self.streams, self.identity = [stream], identity_of(stream, "evaluation", None)
        self.lookahead = 16 * stream.page_size // (seq_len * stream.token_size)

    def epoch_size(self) -> int:
        return -(-(self._stream.token_count - 1) // self._seq_len)

    def epochs_at(self, samples: Ints) -> list[Ints]:
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        stream, length = self._stream, self._seq_len
        starts = (samples % self.epoch_size() * length).tolist()
        return (
            ((stream, start, min(start + length, stream.token_count - 1), True),)
            for start in starts
        )
