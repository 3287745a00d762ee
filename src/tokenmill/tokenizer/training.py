"""Trains byte-level BPE, with tokenmill's trainer or that of `tokenizers`. Both give one file."""

import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from tokenmill import progress
from tokenmill.documents.texts import Texts, batches, buffers, texts_of
from tokenmill.recipe import TokenizerSettings, Training
from tokenmill.recipe.tokenizer import NAMED_PATTERNS
from tokenmill.tokenizer import long_words, patterns
from tokenmill.tokenizer.added_tokens import AddedTokens, could_split_a_word
from tokenmill.tokenizer.bytelevel import LETTERS, token_bytes
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.preparing import normalized
from tokenmill.tokenizer.spec import spec_of

if TYPE_CHECKING:
    from tokenmill.tokenizer.bpe.count import WordCounts

# `tokenizers` gets through this much in about the time that compiling the kernels takes.
WORTH_COMPILING = 16 * 10**6
# So it does through long words whose squared sizes add up to this, such as one word of 100 kB.
_SQUARES_WORTH_COMPILING = 10**10
_BATCH_BYTES = 1 << 20


def suits_kernels(training: Training, sample_bytes: int) -> bool:
    """Says whether tokenmill's trainer is the faster one, whatever words this sample has."""
    return training.split_pattern in NAMED_PATTERNS and sample_bytes >= WORTH_COMPILING


def train(sample: Iterable[Texts], settings: TokenizerSettings) -> Tokenizer:
    """Trains in this process, after reading enough of the sample to choose a trainer.

    The time that `tokenizers` takes grows with the square of a word's size, and it cannot be
    stopped. So it gets only a sample that has been searched for long words to its end.
    """
    training = settings.training
    untrained = _assemble(training, models.BPE())
    unread = (batch for texts in sample for batch in batches(texts, _BATCH_BYTES))
    count = size = squares = 0
    with tempfile.SpooledTemporaryFile(4 * WORTH_COMPILING) as spool:
        for batch in unread:
            pickle.dump(batch.to_pylist(), spool)
            count, size = count + 1, size + len(buffers(batch)[0])
            if suits_kernels(training, size):
                break
            if training.split_pattern not in NAMED_PATTERNS or long_words.has_long_stretch(batch):
                squares += sum(word**2 for word in long_words.long_word_sizes(batch, untrained))
        spool.seek(0)
        whole = itertools.chain((texts_of(pickle.load(spool)) for _ in range(count)), unread)
        # In a large sample, a few long words cost less than splitting it all in one thread.
        has_long_words = squares > max(_SQUARES_WORTH_COMPILING, size * long_words.LONG_WORD)
        if has_long_words or suits_kernels(training, size):
            return train_on_counts([count_words(whole, training)], settings)
        return train_with_reference(whole, settings)


def train_with_reference(sample: Iterable[Texts], settings: TokenizerSettings) -> Tokenizer:
    """Trains with the trainer of `tokenizers`, which takes any split pattern."""
    training = settings.training
    # The recipe's limit is inclusive, and that of `tokenizers` is not.
    length_limit = training.max_token_length + 1 if training.max_token_length else None
    trainer = trainers.BpeTrainer(
        vocab_size=training.vocab_size - len(settings.added_tokens),
        min_frequency=training.min_frequency,
        special_tokens=_special_spellings(settings),
        initial_alphabet=list(LETTERS.values()),
        max_token_length=length_limit,
        show_progress=False,
    )
    failures: list[BaseException] = []

    def strings() -> Iterator[list[str]]:
        try:
            for texts in sample:
                for batch in batches(texts, _BATCH_BYTES):
                    progress.advance(0)  # This lets a cancelled build stop here.
                    yield [text.decode() for text in batch.to_pylist()]
        except BaseException as error:  # It is raised below, so as not to unwind through Rust.
            failures.append(error)

    untrained = _assemble(training, models.BPE())
    untrained.train_from_iterator(strings(), trainer)
    if failures:
        raise failures[0]
    return _with_roles(untrained, settings)


def count_words(sample: Iterable[Texts], training: Training) -> "WordCounts":
    """Counts the words of a sample, or of one part of it, for `train_on_counts`."""
    from tokenmill.tokenizer.bpe.count import WordCounter, WordCounts

    untrained = spec_of(_assemble(training, models.BPE()).to_str().encode())
    counter = WordCounter()
    for texts in sample:
        for batch in batches(texts, _BATCH_BYTES):
            normal = normalized(untrained, batch) if untrained.normalizers else batch
            if training.split_pattern in NAMED_PATTERNS:
                data, offsets = buffers(normal)
                offsets = _around_digits(data, offsets) if training.split_digits else offsets
                counter.add_text(data, offsets, gpt4=training.split_pattern == "gpt4")
            else:
                data, bounds = buffers(_split_into_words(normal, untrained.reference))
                once = np.ones(len(bounds) - 1, np.int64)
                counter.add(WordCounts(data, bounds.astype(np.uint32), once))
    return counter.words()


def _around_digits(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    from tokenmill.kernels import read_only
    from tokenmill.tokenizer.bpe.split import character_classes
    from tokenmill.tokenizer.scanning import cut_at_digits

    return cut_at_digits(read_only(data), offsets, character_classes(), 1, True)[0]


def _split_into_words(texts: Texts, untrained: tokenizers.Tokenizer) -> Texts:
    split = long_words.word_splitter(untrained).pre_tokenize_str
    documents = (text.decode() for text in texts.to_pylist())
    return texts_of([word.encode() for document in documents for word, _ in split(document)])


def train_on_counts(parts: Iterable["WordCounts"], settings: TokenizerSettings) -> Tokenizer:
    """Trains with tokenmill's trainer on the word counts of all parts of a sample."""
    from tokenmill.tokenizer.bpe.count import sum_counts
    from tokenmill.tokenizer.bpe.merge import learn_merges

    training = settings.training
    tokens = [*_special_spellings(settings), *LETTERS.values()]
    words = sum_counts(parts)
    pa.default_memory_pool().release_unused()  # Merging needs the memory that reading used.
    learned = learn_merges(
        words,
        [token_bytes(token) or b"" for token in _special_spellings(settings)],
        training.vocab_size - len(settings.added_tokens),
        training.min_frequency,
        training.max_token_length,
    )
    merges = []
    for left, right, merged in learned:
        merges.append((tokens[left], tokens[right]))
        if merged == len(tokens):  # Otherwise it spells a special token, and has that id.
            tokens.append(tokens[left] + tokens[right])
    model = models.BPE({token: number for number, token in enumerate(tokens)}, merges)
    trained = _assemble(training, model)
    trained.add_special_tokens(_special_spellings(settings))
    return _with_roles(trained, settings)


def _special_spellings(settings: TokenizerSettings) -> list[str]:
    return [*settings.spellings.values(), *settings.extra_special_tokens]


def _assemble(training: Training, model: models.BPE) -> tokenizers.Tokenizer:
    """Returns a model with the normalizer, pre-tokenizer and decoder that the recipe asks for."""
    built = tokenizers.Tokenizer(model)
    if training.normalizer != "none":
        built.normalizer = normalizers.NFC() if training.normalizer == "nfc" else normalizers.NFKC()
    is_gpt2 = training.split_pattern == "gpt2"
    splitters: list[pre_tokenizers.PreTokenizer] = []
    if training.split_digits:
        splitters.append(pre_tokenizers.Digits(individual_digits=True))
    if not is_gpt2:
        pattern = patterns.GPT4 if training.split_pattern == "gpt4" else training.split_pattern
        splitters.append(pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=is_gpt2)
    built.pre_tokenizer = pre_tokenizers.Sequence([*splitters, to_bytes]) if splitters else to_bytes
    built.decoder = decoders.ByteLevel()
    return built


def _with_roles(trained: tokenizers.Tokenizer, settings: TokenizerSettings) -> Tokenizer:
    file = trained.to_str(pretty=True).encode()
    if settings.added_tokens:
        AddedTokens(file, spec_of(file), "").add_ordinary(settings.added_tokens)  # It checks them.
        trained.add_tokens(
            [
                tokenizers.AddedToken(t, single_word=could_split_a_word(t), normalized=False)
                for t in settings.added_tokens
            ]
        )
        file = trained.to_str(pretty=True).encode()
    return Tokenizer(file, spec_of(file).roles(settings.spellings), settings.model_max_length)
