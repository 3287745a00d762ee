"""train: keeps the dataset's tokenizer, loads one, or trains one on a sample of the train split."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct, structs

from tokenmill import progress, storage
from tokenmill.chat.conversation import without_heading_marks
from tokenmill.display import byte_size, redact
from tokenmill.documents.texts import Texts, filter_texts, texts_of
from tokenmill.errors import DatasetError, InputError, TokenmillError
from tokenmill.format.hashing import key, sha256
from tokenmill.format.manifest import Manifest
from tokenmill.format.roles import SpecialTokens
from tokenmill.jobs.job import Job
from tokenmill.jobs.receipts import load_cached, run_and_cache
from tokenmill.jobs.runner import Runner
from tokenmill.recipe import TokenizerSettings, Training
from tokenmill.selectors.selector import Selection
from tokenmill.selectors.verdicts import TRAIN, SelectedBlock
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store, in_dataset
from tokenmill.tokenizer import training
from tokenmill.tokenizer.files import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    MODEL_CONFIG,
    TOOL_TEMPLATE,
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


def tokenizer_key(settings: TokenizerSettings) -> str:
    """Hashes the tokenizer's settings. A dataset keeps its tokenizer while this stays the same."""
    origin: object = None
    if settings.load and not settings.hub_model:
        if urls.is_local(settings.load):
            # The key is part of a version, and tokenmill-v1 left these files out of it.
            # `review_loaded` notices if they change the tokenizer's ids.
            origin = {
                name: sha256(data)
                for name, data in tokenizer_files(settings).items()
                if name not in (ADDED_TOKENS, MODEL_CONFIG, CHAT_TEMPLATE, TOOL_TEMPLATE)
            }
        else:
            origin = redact(settings.load)
    return key(settings.settings(), origin)


def find_published(
    store: Store, dataset: str, manifest: Manifest
) -> tuple[TokenizerRef, bytes] | None:
    """Reads a version's tokenizer, or its copy among the blobs if the published one is lost."""
    copy = layout.BLOB.path(sha256=manifest.tokenizer_sha256)
    for path in (in_dataset(dataset, manifest.tokenizer_path), copy):
        data = storage.read_if_present(store.url_of(path))
        if data and sha256(data) == manifest.tokenizer_sha256:
            file = Blob(copy, len(data))
            return TokenizerRef(file, manifest.roles, manifest.tokenizer_original_sha256), data
    return None


def reuse_published(runner: Runner, dataset: str, manifest: Manifest) -> TokenizerRef | None:
    """Makes a version's tokenizer available to jobs. Returns None if it is lost."""
    if (found := find_published(runner.store, dataset, manifest)) is None:
        return None
    ref, data = found
    if not runner.intact([ref.file]):
        runner.store.put(data)
    runner.record_reuse("train", manifest.tokenizer_key, [ref.file.path])
    return ref


def require_same_ids(folder: str, manifest: Manifest, remade: TokenizerRef) -> None:
    """Refuses to replace a lost tokenizer with one that gives other ids."""
    if remade.file.sha256 != manifest.tokenizer_sha256:
        url = urls.join(folder, manifest.tokenizer_path)
        raise DatasetError(
            f"{url} is missing or damaged, and making it again gives other ids. Restore the file, "
            "or accept new ids with --retrain."
        )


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


class ReviewTokenizerJob(Job[list[str]], frozen=True):
    """Compares a dataset's tokenizer with a remote one, and returns the warnings to give.

    Its receipt spares later builds the download, so they see no later change to a Hub model.
    """

    stage = "train"
    unkeyed = ("settings",)  # A URL's signature may change, and `tokenizer_key` has the rest.

    settings: TokenizerSettings
    tokenizer_key: str
    ignore_class: bool
    tokenizer: TokenizerRef

    def run(self, store: Store) -> list[str]:
        files = tokenizer_files(self.settings)
        try:
            loaded = load(files, self.settings)
        except InputError as error:
            return [f"The dataset keeps a tokenizer that would now be refused. {error}"]
        if difference := _difference(self.tokenizer, loaded.tokenizer, self.settings):
            return [difference]
        return loaded.warnings


def review_loaded(
    runner: Runner, settings: TokenizerSettings, ref: TokenizerRef, afresh: bool
) -> list[str]:
    """Checks that loading gives the build's tokenizer, which an earlier release may have misread.

    A difference from local files stops the build. A remote tokenizer may itself have changed,
    which a dataset must outlast, so a difference from that is among the warnings returned.
    """
    if not settings.load:
        return []
    if urls.is_local(settings.load) and not settings.hub_model:
        loaded = load(tokenizer_files(settings), settings)
        if difference := _difference(ref, loaded.tokenizer, settings):
            raise InputError(difference)
        return loaded.warnings
    job = ReviewTokenizerJob(settings, tokenizer_key(settings), settings.ignore_class, ref)
    runner.roots.add(job.receipt)
    cached = None if afresh else load_cached(runner.store, job.receipt, list[str])
    try:
        return run_and_cache(job, runner.store) if cached is None else cached
    except TokenmillError as error:
        return [f"The dataset's tokenizer could not be compared with its origin. {error}"]


def _difference(ref: TokenizerRef, loaded: Tokenizer, settings: TokenizerSettings) -> str | None:
    """Says how a dataset's tokenizer differs from one that was just loaded, if it does."""
    if ref.special_tokens.ids != loaded.special_tokens.ids:
        what = f"the roles {loaded.special_tokens.ids}, not {ref.special_tokens.ids}"
    elif ref.file.sha256 != loaded.sha256:
        what = "other tokens or settings"
    else:
        return None
    return (
        f"The dataset keeps a tokenizer that is not the one at {redact(settings.load or '')}, "
        f"which has {what}. Either that has changed, or an earlier release misread it. Pass "
        "--retrain to take the new ids, or set tokenizer.load to the dataset to keep the old ones."
    )


class TrainOnSampleJob(Job[TokenizerRef], frozen=True):
    """Trains in one job, with the trainer that suits the sample's words."""

    stage = "train"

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
