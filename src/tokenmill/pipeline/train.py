"""train: keeps, loads or trains the tokenizer, and settles its chat template."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, structs

from tokenmill import progress
from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import TRAIN, CorpusBlock
from tokenmill.corpus.store import Blob, Store
from tokenmill.corpus.texts import Texts, texts_of
from tokenmill.dataset.hashing import key
from tokenmill.dataset.manifest import Manifest
from tokenmill.display import byte_size, redact
from tokenmill.errors import InputError
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.guards import require_same_places
from tokenmill.pipeline.keeping import (
    GROWING,
    TokenizerRef,
    kept_settings,
    kept_templates,
    merges_to_gain,
    require_same_as_folder,
    require_same_ids,
    reuse_published,
    shares_documents,
    tokenizer_key,
)
from tokenmill.recipe import Recipe
from tokenmill.steps.corpus_step import Selection
from tokenmill.storage import urls
from tokenmill.tokenizer import training
from tokenmill.tokenizer.chat import without_heading_marks
from tokenmill.tokenizer.load import load, with_new_tokens
from tokenmill.tokenizer.load.files import (
    ChatTemplates,
    template_named_by,
    templates_in,
    tokenizer_files,
)
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.rendering import Rendering, plan_rendering, rendering_warnings
from tokenmill.tokenizer.settings import TokenizerSettings, Training
from tokenmill.tokenizer.training.extend import extend, require_extensible, splitter_of
from tokenmill.tokenizer.validation import check_tokenizer

if TYPE_CHECKING:
    from tokenmill.tokenizer.training.count import WordCounts

T = TypeVar("T")

_MAX_COUNT_JOBS = 16
_MIN_COUNT_BYTES = 32 << 20
_MIN_DOCUMENTS = 16  # A sample of a few long documents must not come out empty by chance.
_MIN_BLOCKS = 1024
_MAX_READ_PER_SAMPLED_BYTE = 64


class TrainingSample(Struct, frozen=True):
    """A share of the train documents in some blocks, drawn by their hashes."""

    blocks: list[CorpusBlock]
    share: float
    seed: int
    chat_sources: list[int] = []

    def block_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def texts(self, store: Store) -> Iterator[Texts]:
        factor = np.uint64(int(key(self.seed)[:16], 16) | 1)
        for selected in self.blocks:
            draws = (selected.block.read_hashes(store).hashes[:, 1] * factor) >> np.uint64(11)
            wanted = (selected.read_splits(store) == TRAIN) & (draws < int(self.share * 2**53))
            if wanted.any():
                texts = selected.block.read_texts(store, np.flatnonzero(wanted))
                if selected.source in self.chat_sources:
                    texts = texts_of(without_heading_marks(texts.to_pylist()))
                yield texts
            progress.advance(selected.block.size)


class MadeTokenizer(Struct, frozen=True):
    ref: TokenizerRef
    warnings: list[str] = []
    templates: dict[str, str] = {}  # Those of a model that was loaded.


class LoadTokenizerJob(Job[MadeTokenizer], frozen=True):
    stage = "train"
    kind = "load tokenizer"
    activity = "Loading the tokenizer"
    cached = False  # What it loads may have changed.

    settings: TokenizerSettings

    def describe(self) -> str:
        where = self.settings.load or ""
        return f"load {where if self.settings.hub_model else urls.split(where)[1]}"

    def run(self, store: Store) -> MadeTokenizer:
        tokenizer, warnings = load(tokenizer_files(self.settings), self.settings)
        if self.settings.extend:
            require_extensible(tokenizer)
        return MadeTokenizer(
            TokenizerRef.put(store, tokenizer), warnings, dict(tokenizer.chat_templates)
        )


class CountWordsJob(Job[Blob], frozen=True):
    """Counts the words in part of the sample."""

    stage = "train"
    kind = "count words"
    activity = "Counting words"

    sample: TrainingSample
    splitter: str  # A tokenizer.json without a vocabulary.

    def describe(self) -> str:
        return f"count words in {byte_size(self.input_bytes())}"

    def input_bytes(self) -> int:
        return self.sample.block_bytes()

    def run(self, store: Store) -> Blob:
        words = training.count_words(self.sample.texts(store), self.splitter.encode())
        return store.put_arrays(*words)


class LearnMergesJob(Job[TokenizerRef], frozen=True):
    """Learns the merges from the counted words."""

    stage = "train"
    kind = "learn merges"
    activity = "Learning merges"

    word_counts: list[Blob]
    settings: TokenizerSettings

    def describe(self) -> str:
        return f"learn {self.settings.training.vocab_size:,} tokens"

    def run(self, store: Store) -> TokenizerRef:
        parts = _read_counts(store, self.word_counts)
        return TokenizerRef.put(store, training.train_on_counts(parts, self.settings))


class ExtendJob(Job[TokenizerRef], frozen=True):
    """Learns more merges on top of a tokenizer."""

    stage = "train"
    kind = "extend tokenizer"
    activity = "Learning merges"

    word_counts: list[Blob]
    base: TokenizerRef
    count: int

    def describe(self) -> str:
        return f"learn {self.count:,} more tokens"

    def run(self, store: Store) -> TokenizerRef:
        parts = _read_counts(store, self.word_counts)
        return TokenizerRef.put(store, extend(self.base.open(store), parts, self.count))


def _read_counts(store: Store, blobs: list[Blob]) -> Iterator["WordCounts"]:
    from tokenmill.tokenizer.training.count import WordCounts  # Numba takes a while to load.

    return (WordCounts._make(store.get_arrays(blob)) for blob in blobs)


class BuildTokenizer(NamedTuple):
    """The tokenizer that a build uses."""

    tokenizer: Tokenizer
    ref: TokenizerRef
    settings: TokenizerSettings  # These have the special tokens of earlier versions too.
    key: str
    renderings: list[Rendering | None]  # There is one for each source.
    is_kept: bool = False
    is_for_other_documents: bool = False  # It was trained for a corpus of which nothing is left.


def prepare_tokenizer(
    recipe: Recipe,
    settings: TokenizerSettings,
    ref: TokenizerRef,
    tokenizer: Tokenizer,
    own_templates: ChatTemplates,
) -> BuildTokenizer:
    """`own_templates` are those of the model that is loaded, as far as they are known."""
    templates = _chat_templates(recipe, own_templates)
    tokenizer = dataclasses.replace(
        tokenizer, model_max_length=settings.model_max_length, chat_templates=templates
    )
    check_tokenizer(tokenizer, settings, recipe.framing)
    renderings = [plan_rendering(source, tokenizer) for source in recipe.sources]
    return BuildTokenizer(tokenizer, ref, settings, tokenizer_key(settings), renderings)


def _chat_templates(recipe: Recipe, own: ChatTemplates) -> ChatTemplates:
    chats, settings = recipe.chats(), recipe.tokenizer
    if not chats:
        return own
    if not settings.load or all(chat.template for chat in chats):
        return template_named_by(chats[0])
    own = own or templates_in(tokenizer_files(settings), settings.load)
    if chats[0].template:
        named = template_named_by(chats[0])
        if own not in ({}, named):
            raise InputError(
                "A tokenizer has one chat template. Some sources name one, and others would take "
                f"that of {redact(settings.load)}. Set the same chat.template on every source of "
                "chats, or on none."
            )
        return named
    if "default" not in own:
        raise InputError(
            f"The recipe has chats, and the tokenizer {redact(settings.load)} has no chat "
            "template. Set chat.template to a Jinja file, or to chatml."
        )
    return own


def count_jobs(selection: Selection, training: Training, splitter: bytes) -> list[CountWordsJob]:
    """Samples every block, or evenly spaced ones if the corpus is very large."""
    blocks, size = selection.blocks_in(TRAIN), selection.bytes_in(TRAIN)
    share = max(training.sample_bytes / size, _MIN_DOCUMENTS / selection.documents_in(TRAIN))
    share = min(1.0, share)
    stride = min(int(1 / (share * _MAX_READ_PER_SAMPLED_BYTE)), len(blocks) // _MIN_BLOCKS)
    stride = max(1, stride)
    blocks = blocks[training.seed % stride :: stride]
    chats = [n for n, source in enumerate(selection.sources) if source.listing.source.chat]
    read = sum(selected.block.size for selected in blocks)
    count = min(_MAX_COUNT_JOBS, len(blocks), 1 + read // _MIN_COUNT_BYTES)
    samples = (
        TrainingSample(blocks[n::count], share * stride, training.seed, chats) for n in range(count)
    )
    return [CountWordsJob(sample, splitter.decode()) for sample in samples]


def train(build: Build, selection: Selection, current: Manifest | None) -> BuildTokenizer:
    """Keeps the current version's tokenizer if its settings stand, and otherwise makes one."""
    with build.runner.stage("train"):
        settings, is_other = build.recipe.tokenizer_settings(), False
        kept = kept_settings(settings, current) if current and not build.options.retrain else None
        if current and kept:
            settings, outcome = kept, "kept"
            is_other = not (kept.load or shares_documents(build.store, selection, current))
            if is_other:
                require_same_places(build, current)
            made = _keep_tokenizer(build, selection, kept, current)
        else:
            made = _make_tokenizer(build, selection, settings)
            outcome = "extended" if settings.extend else "loaded" if settings.load else "trained"
            if current and current.tokenizer_sha256 != made.ref.file.sha256:
                build.warn(
                    "The tokenizer has changed: models trained on earlier versions have other ids."
                )
        tokenizer = made.ref.open(build.store)
        chosen = prepare_tokenizer(build.recipe, settings, made.ref, tokenizer, made.templates)
        for warning in made.warnings:
            build.warn(warning)
        for rendering in filter(None, chosen.renderings):
            for warning in rendering_warnings(chosen.tokenizer, rendering):
                build.warn(warning)
    build.runner.end_stage("train", f"{outcome} a tokenizer of {tokenizer.vocab_size:,} tokens")
    return chosen._replace(is_kept=bool(kept), is_for_other_documents=is_other)


def _keep_tokenizer(
    build: Build, selection: Selection, settings: TokenizerSettings, current: Manifest
) -> MadeTokenizer:
    if (ref := reuse_published(build.runner, build.recipe.name, current)) is None:
        stored = current.recipe["tokenizer"]
        before = settings.model_copy(update={name: stored.get(name) for name in GROWING})
        ref = _make_tokenizer(build, selection, before).ref
        require_same_ids(build.folder, current, ref)
    kept = ref.open(build.store)
    if (tokenizer := with_new_tokens(kept, settings)) is not kept:
        ref = TokenizerRef.put(build.store, tokenizer)
        build.runner.roots.add(ref.file.path)
    if more := merges_to_gain(settings, current):
        ref = extended(build, selection, ref, more)
        tokenizer = ref.open(build.store)
    if tokenizer.vocab_size > kept.vocab_size:
        build.warn(
            f"The tokenizer has grown from {kept.vocab_size:,} to {tokenizer.vocab_size:,} tokens, "
            "and no id has changed. A model of an earlier version needs its embeddings resized."
        )
    return as_kept(build.store, ref, tokenizer, settings, current)


def as_kept(
    store: Store, ref: TokenizerRef, kept: Tokenizer, settings: TokenizerSettings, current: Manifest
) -> MadeTokenizer:
    """A local tokenizer is loaded again. A dataset must outlast any change to a remote one."""
    if not settings.load or settings.hub_model or not urls.is_local(settings.load):
        return MadeTokenizer(ref, [], dict(kept_templates(store, settings, current)))
    loaded, warnings = load(tokenizer_files(settings), settings)
    require_same_as_folder(kept, loaded, settings)
    return MadeTokenizer(ref, warnings, dict(loaded.chat_templates))


def _make_tokenizer(
    build: Build, selection: Selection, settings: TokenizerSettings
) -> MadeTokenizer:
    if not settings.load:
        return MadeTokenizer(trained(build, selection, [settings])[0])
    [made] = build.runner.map([LoadTokenizerJob(settings)])
    if not settings.extend:
        return made
    return structs.replace(made, ref=extended(build, selection, made.ref, settings.extend))


def trained(
    build: Build, selection: Selection, candidates: list[TokenizerSettings]
) -> list[TokenizerRef]:
    """Trains tokenizers that split text alike, from one count of the words."""
    settings = candidates[0].training
    counts = _run(build, count_jobs(selection, settings, training.untrained(settings)))
    return _run(build, [LearnMergesJob(counts, own.shaping()) for own in candidates])


def extended(build: Build, selection: Selection, ref: TokenizerRef, count: int) -> TokenizerRef:
    require_extensible(base := ref.open(build.store))
    counts = _run(build, count_jobs(selection, Training(), splitter_of(base)))
    [grown] = _run(build, [ExtendJob(counts, ref, count)])
    if (found := grown.open(build.store).vocab_size - base.vocab_size) < count:
        build.warn(
            f"The corpus gives only {found:,} of the {count:,} merges that tokenizer.extend asks "
            "for. Add text, or ask for fewer."
        )
    return grown


def _run(build: Build, jobs: Sequence[Job[T]]) -> list[T]:
    return build.runner.map(jobs, rerun=jobs if build.options.retrain else ())
