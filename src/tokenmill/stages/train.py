"""train: loads a tokenizer, or trains one on a sample of the train split."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs

from tokenmill import progress
from tokenmill.chat.conversation import without_heading_marks
from tokenmill.display import byte_size
from tokenmill.documents.texts import Texts, filter_texts, texts_of
from tokenmill.format.hashing import key
from tokenmill.format.roles import SpecialTokens
from tokenmill.jobs.job import Job
from tokenmill.recipe import TokenizerSettings, Training
from tokenmill.selectors.selector import Selection
from tokenmill.selectors.verdicts import TRAIN, SelectedBlock
from tokenmill.storage import urls
from tokenmill.store.store import Blob, Store
from tokenmill.tokenizer import training
from tokenmill.tokenizer.files import (
    tokenizer_files,
)
from tokenmill.tokenizer.loading import load
from tokenmill.tokenizer.model import Tokenizer

_MOST_COUNT_JOBS = 16
_LEAST_COUNT_BYTES = 32 << 20
_LEAST_DOCUMENTS = 16  # A sample of a few long documents must not come out empty by chance.
_LEAST_BLOCKS = 1024
_MOST_READ_PER_SAMPLED_BYTE = 64

_read_tokenizer_file = functools.lru_cache(maxsize=2)(Store.get)


class TokenizerRef(Struct, frozen=True):
    """A tokenizer in the store, as jobs refer to it."""

    file: Blob
    special_tokens: SpecialTokens
    original_sha256: str | None

    @classmethod
    def put(cls, store: Store, tokenizer: Tokenizer) -> "TokenizerRef":
        # It keeps only what a manifest holds, so that a kept tokenizer gives jobs the same keys.
        roles = SpecialTokens(tokenizer.special_tokens.ids, tokenizer.special_tokens.spellings)
        return cls(store.put(tokenizer.file), roles, tokenizer.original_sha256)

    def open(self, store: Store) -> Tokenizer:
        file = _read_tokenizer_file(store, self.file)
        return Tokenizer(file, self.special_tokens, None, self.original_sha256)


class TrainingSample(Struct, frozen=True, omit_defaults=True):
    """A share of the train documents in some blocks, drawn by their hashes."""

    blocks: list[SelectedBlock]
    share: float
    seed: int
    chat_sources: list[int] = []

    def block_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def texts(self, store: Store) -> Iterator[Texts]:
        factor = np.uint64(int(key(self.seed)[:16], 16) | 1)
        for selected in self.blocks:
            draws = (selected.block.read_table(store).hashes[:, 1] * factor) >> np.uint64(11)
            wanted = (selected.read_verdicts(store) == TRAIN) & (draws < int(self.share * 2**53))
            if wanted.any():
                texts = filter_texts(selected.block.read_texts(store), wanted)
                if selected.source in self.chat_sources:
                    texts = texts_of(without_heading_marks(texts.to_pylist()))
                yield texts
            progress.advance(selected.block.size)


class LoadTokenizerJob(Job[TokenizerRef], frozen=True):
    stage = "train"
    cached = False  # What it loads may have changed.

    settings: TokenizerSettings

    def describe(self) -> str:
        where = self.settings.load or ""
        return f"load {where if self.settings.hub_model else urls.split(where)[1]}"

    def run(self, store: Store) -> TokenizerRef:
        loaded = load(tokenizer_files(self.settings), self.settings)
        return TokenizerRef.put(store, loaded.tokenizer)


class TrainOnSampleJob(Job[TokenizerRef], frozen=True):
    """Trains in one job, with the trainer that suits the sample's words."""

    stage = "train"
    revision = 2

    sample: TrainingSample
    sample_bytes: int
    settings: TokenizerSettings

    def describe(self) -> str:
        return f"{self.settings.training.vocab_size:,} tokens on {byte_size(self.sample_bytes)}"

    def input_bytes(self) -> int:
        return self.sample.block_bytes()

    def run(self, store: Store) -> TokenizerRef:
        return TokenizerRef.put(store, training.train(self.sample.texts(store), self.settings))


class CountWordsJob(Job[Blob], frozen=True):
    """Counts the words in part of the sample, which is the first step of our own trainer."""

    stage = "train"

    sample: TrainingSample
    settings: Training

    def describe(self) -> str:
        return f"count words in {byte_size(self.input_bytes())}"

    def input_bytes(self) -> int:
        return self.sample.block_bytes()

    def run(self, store: Store) -> Blob:
        return store.put_arrays(*training.count_words(self.sample.texts(store), self.settings))


class LearnMergesJob(Job[TokenizerRef], frozen=True):
    """Learns the merges from the counted words, which is the second step of our own trainer."""

    stage = "train"
    revision = 2

    word_counts: list[Blob]
    settings: TokenizerSettings

    def describe(self) -> str:
        return f"learn {self.settings.training.vocab_size:,} tokens"

    def run(self, store: Store) -> TokenizerRef:
        from tokenmill.tokenizer.bpe.count import WordCounts  # It loads Numba, which takes a while.

        parts = (WordCounts._make(store.get_arrays(blob)) for blob in self.word_counts)
        return TokenizerRef.put(store, training.train_on_counts(parts, self.settings))


def plan_training(selection: Selection, settings: TokenizerSettings) -> TrainOnSampleJob:
    """Samples every block, or evenly spaced ones if the corpus is very large."""
    blocks, size = selection.blocks_in(TRAIN), selection.bytes_in(TRAIN)
    wanted, seed = settings.training.sample_bytes, settings.training.seed
    share = min(1.0, max(wanted / size, _LEAST_DOCUMENTS / selection.documents_in(TRAIN)))
    stride = min(int(1 / (share * _MOST_READ_PER_SAMPLED_BYTE)), len(blocks) // _LEAST_BLOCKS)
    stride = max(1, stride)
    chats = [
        n for n, source in enumerate(selection.sources) if source.listing.source.chat_settings()
    ]
    sample = TrainingSample(blocks[seed % stride :: stride], share * stride, seed, chats)
    return TrainOnSampleJob(sample, int(share * size), settings.shaping())


def plan_word_counts(whole: TrainOnSampleJob) -> list[CountWordsJob]:
    """Splits training into jobs for our own trainer. Returns none if one job should do it all."""
    is_worth_it = training.suits_kernels(whole.settings.training, whole.sample_bytes)
    return count_jobs(whole) if is_worth_it else []


def count_jobs(whole: TrainOnSampleJob) -> list[CountWordsJob]:
    sample, settings = whole.sample, whole.settings.training
    count = min(_MOST_COUNT_JOBS, len(sample.blocks), 1 + whole.input_bytes() // _LEAST_COUNT_BYTES)
    # The counts depend on these settings alone, so another vocab_size reuses them.
    counting = Training(
        **settings.model_dump(include={"normalizer", "split_pattern", "split_digits"})
    )
    parts = [structs.replace(sample, blocks=sample.blocks[n::count]) for n in range(count)]
    return [CountWordsJob(part, counting) for part in parts]
