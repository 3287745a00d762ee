"""One split of a dataset: its documents, its tokens and its loaders."""

from typing import Any

from numpy.typing import NDArray

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError
from tokenmill.loader.arguments import require_int
from tokenmill.loader.loader import Evaluation, Loader
from tokenmill.loader.packing import Packed
from tokenmill.loader.samples import InOrder, Samples, Windows
from tokenmill.loader.stream import Origin, TokenStream

__all__ = ["Origin", "Split"]


def shuffled(tape: TokenStream, seq_len: int, seed: int, packing: bool) -> Samples:
    order = Packed if packing else Windows
    return order(tape, require_int("seq_len", seq_len, 1), require_int("seed", seed, 0, 2**64 - 1))


class Split:
    def __init__(self, tape: TokenStream) -> None:
        self._tape = tape
        self.name = tape.name
        self.token_count = tape.token_count
        self.document_count = tape.document_starts[-1]

    def __repr__(self) -> str:
        return (
            f"<Split {self.name}: {self.document_count:,} documents, {self.token_count:,} tokens>"
        )

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(shard.source for shard in self._tape.shards))

    def source(self, name: str) -> "Split":
        """The part that came from one source. It numbers its documents and tokens from 0."""
        if name not in self.sources:
            raise UsageError(
                f"Split {quoted(self.name)} has no source {quoted(name)}. "
                f"It has {listed(self.sources)}."
            )
        return Split(TokenStream(self._tape.files, self.name.partition("/")[0], name))

    def document(self, number: int) -> NDArray[Any]:
        """A document's ids, with its framing."""
        return self.tokens(*self.document_span(number))

    def document_span(self, number: int) -> tuple[int, int]:
        """The offsets at which a document's tokens start and stop."""
        return self._tape.document_span(self._document(number))

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        start = require_int("start", start, 0, self.token_count)
        return self._tape.tokens(start, require_int("stop", stop, start, self.token_count))

    def document_at(self, token: int) -> int:
        """The number of the document that holds a token."""
        return self._tape.document_at(
            require_int("The token's offset", token, 0, self.token_count - 1)
        )

    def origin(self, document: int) -> Origin:
        return self._tape.origin(self._document(document))

    def _document(self, number: int) -> int:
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
        """Shuffled batches, without end unless `epochs` is set."""
        samples = shuffled(self._tape, seq_len, seed, packing)
        return Loader(
            samples, int(seq_len), global_batch_size, rank, world_size, start, epochs, boundaries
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
        """One pass in order, in which every token but the first is a target once."""
        samples = InOrder(self._tape, require_int("seq_len", seq_len, 1))
        return Evaluation(
            samples, int(seq_len), global_batch_size, rank, world_size, 0, 1, boundaries
        )


def tape_of(split: Split) -> TokenStream:
    return split._tape
