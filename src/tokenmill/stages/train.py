"""train: keeps the dataset's tokenizer, loads one, or trains one on a sample of the train split."""

import dataclasses
import functools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from tokenmill import progress, storage
from tokenmill.display import byte_size, redact
from tokenmill.documents.texts import Texts, chosen
from tokenmill.errors import DatasetError
from tokenmill.format.hashing import key, sha256
from tokenmill.format.manifest import Manifest
from tokenmill.format.roles import SpecialTokens
from tokenmill.recipe import TokenizerSettings, Training
from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.blocks import Block, read_rows, read_texts
from tokenmill.stages.build import Build, timed
from tokenmill.stages.jobs import Job, intact, receipt_path
from tokenmill.stages.select import TRAIN, Selected, read_verdicts
from tokenmill.storage import urls
from tokenmill.tokenizer import training
from tokenmill.tokenizer.files import tokenizer_files
from tokenmill.tokenizer.loading import load
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.validation import check_tokenizer

_MOST_COUNT_JOBS = 16
_LEAST_COUNT_BYTES = 32 << 20
_LEAST_DOCUMENTS = 16  # so that a sample of a few long documents is not left empty by chance
_LEAST_BLOCKS = 1024
_READ_AT_MOST = 64  # times the sample


class Made(Struct, frozen=True):
    """A tokenizer, as tasks pass it."""

    file: Blob
    special_tokens: SpecialTokens
    original_sha256: str | None


class Trained(NamedTuple):
    tokenizer: Tokenizer
    made: Made
    key: str
    receipt: str


class Sample(Struct, frozen=True):
    blocks: list[tuple[Block, Blob]]  # each with its verdicts
    share: float
    seed: int


class Counted(Struct, frozen=True):
    words: Blob


def tokenizer_key(settings: TokenizerSettings) -> str:
    """A dataset keeps its tokenizer for as long as this stays the same."""
    origin: object = None
    if settings.load and not settings.hub_model:
        if urls.is_local(settings.load):
            origin = {name: sha256(data) for name, data in tokenizer_files(settings).items()}
        else:
            origin = redact(settings.load)
    return key(settings.settings(), origin)


@timed("train")
def train(build: Build, selected: Selected, current: Manifest | None) -> Trained:
    settings = build.recipe.tokenizer
    wanted = tokenizer_key(settings)
    kept = current if current and current.tokenizer_key == wanted and not build.retrain else None
    receipt = ""
    if found := kept and published(build, kept):
        made, data = found
        if not intact(build.store, [made.file]):
            blobs.put(build.store, data)
        build.used.add(made.file.path)
        build.stages["train"].reused.add(wanted)
    else:
        job = _loading_job(build) if settings.load else _training_job(build, selected, wanted)
        (made,) = build.run("train", [job], again={job.receipt} if build.retrain else ())
        receipt = job.receipt or "train"
        if kept and made.file.sha256 != kept.tokenizer_sha256:
            raise DatasetError(
                f"{urls.join(build.folder, kept.tokenizer_path)} is missing or damaged, and making "
                "it again gives other ids. Restore the file, or accept new ids with --retrain."
            )
    if current and current.tokenizer_sha256 != made.file.sha256:
        build.warn("The tokenizer has changed: models trained on earlier versions have other ids.")
    tokenizer = open_tokenizer(build.store, made)
    tokenizer = dataclasses.replace(tokenizer, model_max_length=settings.model_max_length)
    check_tokenizer(tokenizer, settings, build.recipe.framing)
    return Trained(tokenizer, made, wanted, receipt)


def published(build: Build, manifest: Manifest) -> tuple[Made, bytes] | None:
    """A version's tokenizer. Its copy in work/ serves the tasks, and stands in for a lost one."""
    copy = f"work/blobs/{manifest.tokenizer_sha256}"
    for path in (f"{build.dataset_path}/{manifest.tokenizer_path}", copy):
        data = storage.read_if_present(urls.join(build.store, path))
        if data and sha256(data) == manifest.tokenizer_sha256:
            return Made(
                Blob(copy, len(data)), manifest.roles, manifest.tokenizer_original_sha256
            ), data
    return None


_read_file = functools.lru_cache(maxsize=2)(blobs.get)


def open_tokenizer(store: str, made: Made) -> Tokenizer:
    return Tokenizer(_read_file(store, made.file), made.special_tokens, None, made.original_sha256)


def _stored(store: str, tokenizer: Tokenizer) -> Made:
    file = blobs.put(store, tokenizer.file)
    roles = tokenizer.special_tokens  # only as a manifest gives them, since jobs are keyed by this
    return Made(file, SpecialTokens(roles.ids, roles.spellings), tokenizer.original_sha256)


def _loading_job(build: Build) -> Job[Made]:
    settings = build.recipe.tokenizer
    name = settings.load if settings.hub_model else urls.split(settings.load or "")[1]
    return Job(f"load {name}", partial(_load, build.store, settings), Made, None)


def _load(store: str, settings: TokenizerSettings) -> Made:
    return _stored(store, load(tokenizer_files(settings), settings))


def _training_job(build: Build, selected: Selected, wanted: str) -> Job[Made]:
    settings = build.recipe.tokenizer
    sample, size = _sample(selected, settings.training)
    label = f"{settings.training.vocab_size:,} tokens on {byte_size(size)}"
    receipt = receipt_path("train", wanted, sample)
    read = sum(block.size for block, _ in sample.blocks)
    if not training.suits_kernels(settings.training, size):
        work = partial(_train_whole, build.store, sample, settings)
        return Job(label, work, Made, receipt, read, [selected.receipt])
    pieces = min(_MOST_COUNT_JOBS, len(sample.blocks), 1 + read // _LEAST_COUNT_BYTES)
    jobs = []
    for number in range(pieces):
        piece = Sample(sample.blocks[number::pieces], sample.share, sample.seed)
        jobs.append(
            Job(
                f"count words, part {number + 1}",
                partial(_count, build.store, piece, settings.training),
                Counted,
                receipt_path("train", settings.training.model_dump(include=_COUNTING), piece),
                sum(block.size for block, _ in piece.blocks),
                [selected.receipt],
            )
        )
    counts = build.run("train", jobs, {job.receipt for job in jobs} if build.retrain else ())
    work = partial(_merge, build.store, counts, settings)
    return Job(label, work, Made, receipt, 0, [job.receipt or "" for job in jobs])


_COUNTING = {"normalizer", "split_pattern"}


def _sample(selected: Selected, settings: Training) -> tuple[Sample, int]:
    """Draws from every block; of a very large corpus, from evenly spaced ones."""
    selection = selected.selection
    judged = zip(selected.parts, selection.verdicts, selection.present, strict=True)
    blocks = [(part.block, verdicts) for part, verdicts, present in judged if TRAIN in present]
    size, documents = selection.sizes[TRAIN], selection.documents[TRAIN]
    share = min(1.0, max(settings.sample_bytes / size, _LEAST_DOCUMENTS / documents))
    stride = max(1, min(int(1 / (share * _READ_AT_MOST)), len(blocks) // _LEAST_BLOCKS))
    spaced = blocks[settings.seed % stride :: stride]
    return Sample(spaced, share * stride, settings.seed), int(share * size)


def _texts(store: str, sample: Sample) -> Iterator[Texts]:
    factor = np.uint64(int(key(sample.seed)[:16], 16) | 1)
    for block, verdicts in sample.blocks:
        draws = (read_rows(store, block).hashes[:, 1] * factor) >> np.uint64(11)
        wanted = (read_verdicts(store, verdicts) == TRAIN) & (draws < int(sample.share * 2**53))
        if wanted.any():
            yield chosen(read_texts(store, block), wanted)
        progress.advance(block.size)


def _train_whole(store: str, sample: Sample, settings: TokenizerSettings) -> Made:
    return _stored(store, training.train_with_reference(_texts(store, sample), settings))


def _count(store: str, sample: Sample, settings: Training) -> Counted:
    return Counted(blobs.put_columns(store, *training.count_words(_texts(store, sample), settings)))


def _merge(store: str, counts: list[Counted], settings: TokenizerSettings) -> Made:
    from tokenmill.tokenizer.bpe.count import WordCounts

    columns: Iterator[Any] = (blobs.get_columns(store, counted.words) for counted in counts)
    return _stored(store, training.train_on_counts(map(WordCounts._make, columns), settings))
