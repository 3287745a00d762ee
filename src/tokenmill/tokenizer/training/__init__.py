"""Trains byte-level BPE, with the file that the trainer of `tokenizers` would give."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tokenmill.corpus.texts import Texts, batches, buffers, texts_of
from tokenmill.tokenizer.load.added_tokens import AddedTokens, could_split_a_word
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.preparing import normalized
from tokenmill.tokenizer.settings import NAMED_PATTERNS, TokenizerSettings, Training
from tokenmill.tokenizer.spec import GPT4, LETTERS, spec_of, token_bytes

if TYPE_CHECKING:
    from tokenmill.tokenizer.training.count import WordCounts

_BATCH_BYTES = 1 << 20


def train(sample: Iterable[Texts], settings: TokenizerSettings) -> Tokenizer:
    return train_on_counts([count_words(sample, settings.training)], settings)


def count_words(sample: Iterable[Texts], training: Training) -> "WordCounts":
    """Counts the words of a sample, or of one part of it, for `train_on_counts`."""
    from tokenmill.tokenizer.training.count import WordCounter, WordCounts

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
    from tokenmill.tokenizer.engines.scanning import cut_at_digits
    from tokenmill.tokenizer.training.count import character_classes

    return cut_at_digits(read_only(data), offsets, character_classes(), 1, True)[0]


def _split_into_words(texts: Texts, untrained: tokenizers.Tokenizer) -> Texts:
    split = _word_splitter(untrained).pre_tokenize_str
    documents = (text.decode() for text in texts.to_pylist())
    return texts_of([word.encode() for document in documents for word, _ in split(document)])


def train_on_counts(parts: Iterable["WordCounts"], settings: TokenizerSettings) -> Tokenizer:
    """Trains on the word counts of all parts of a sample."""
    from tokenmill.tokenizer.training.count import sum_counts
    from tokenmill.tokenizer.training.merge import learn_merges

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
        pattern = GPT4 if training.split_pattern == "gpt4" else training.split_pattern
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


def _word_splitter(untrained: tokenizers.Tokenizer) -> pre_tokenizers.PreTokenizer:
    """Returns the part of a pre-tokenizer that splits, which comes before any that spells bytes."""
    whole = untrained.pre_tokenizer
    parts = list(whole) if isinstance(whole, pre_tokenizers.Sequence) else [whole]  # type: ignore[call-overload]
    return pre_tokenizers.Sequence(parts if parts[-1].use_regex else parts[:-1])
