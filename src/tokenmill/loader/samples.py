"""Which tokens each sample number stands for."""

from collections.abc import Iterable
from typing import Any, Protocol

from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.loader.order import Ints, Layout, key_of, windows_at
from tokenmill.loader.stream import TokenStream

# The inputs from one token to another, and whether the token after them is the last one's target.
Span = tuple[TokenStream, int, int, bool]
Row = tuple[Span, ...]


class Samples(Protocol):
    @property
    def tapes(self) -> list[TokenStream]: ...

    @property
    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""

    @property
    def lookahead(self) -> int:
        """How many samples ahead to fetch, without crowding the cache."""

    def epoch_size(self) -> int: ...

    def rows(self, samples: Ints) -> Iterable[Row]:
        """Best made one by one: thousands held at once set off full garbage collections."""


def identity_of(tape: TokenStream, order: str, seed: int | None) -> dict[str, Any]:
    return {"version": tape.manifest.version, "split": tape.name, "order": order, "seed": seed}


def require_tokens(tape: TokenStream, needed: int, seq_len: int) -> None:
    if tape.token_count < needed:
        raise UsageError(
            f"Split {quoted(tape.name)} has {tape.token_count:,} tokens, but seq_len {seq_len:,} "
            f"needs at least {needed:,}. Use a shorter seq_len, or add data."
        )


class Windows:
    """Windows of seq_len + 1 tokens that overlap by one; each once an epoch."""

    def __init__(self, tape: TokenStream, seq_len: int, seed: int) -> None:
        require_tokens(tape, seq_len + 1, seq_len)
        self._tape, self._seq_len, self._key = tape, seq_len, key_of(seed, tape.name)
        count = (tape.token_count - 1) // seq_len
        self._layout = Layout.of(count, seq_len * tape.token_size, tape.page)
        self.tapes, self.identity = [tape], identity_of(tape, "windows", seed)
        self.lookahead = self._layout.group // 2

    def epoch_size(self) -> int:
        return self._layout.total

    def rows(self, samples: Ints) -> Iterable[Row]:
        tape, length = self._tape, self._seq_len
        starts = windows_at(samples, self._layout, self._key) * length
        return (((tape, start, start + length, True),) for start in starts.tolist())


class InOrder:
    """The windows in order, and a short last one: every token but the first is a target."""

    def __init__(self, tape: TokenStream, seq_len: int) -> None:
        require_tokens(tape, 2, seq_len)
        self._tape, self._seq_len = tape, seq_len
        self.tapes, self.identity = [tape], identity_of(tape, "evaluation", None)
        self.lookahead = 16 * tape.page // (seq_len * tape.token_size)

    def epoch_size(self) -> int:
        return -(-(self._tape.token_count - 1) // self._seq_len)

    def rows(self, samples: Ints) -> Iterable[Row]:
        tape, length = self._tape, self._seq_len
        starts = (samples % self.epoch_size() * length).tolist()
        return (
            ((tape, start, min(start + length, tape.token_count - 1), True),) for start in starts
        )
