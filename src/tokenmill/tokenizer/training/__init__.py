"""Trains byte-level BPE, with the file that the trainer of `tokenizers` would give."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers

from tokenmill.corpus.texts import Texts, batches, buffers, texts_of
from tokenmill.tokenizer.engines.fast_path import DigitCuts, NoFastPath, word_rules
from tokenmill.tokenizer.load.added_tokens import AddedTokens, could_split_a_word
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.preparing import normalized
from tokenmill.tokenizer.settings import TokenizerSettings, Training
from tokenmill.tokenizer.spec import GPT4, LETTERS, QWEN, TokenizerSpec, spec_of, token_bytes

if TYPE_CHECKING:
    from tokenmill.tokenizer.training.count import WordCounts

_BATCH_BYTES = 1 << 20


def train(sample: Iterable[Texts], settings: TokenizerSettings) -> Tokenizer:
    return train_on_counts([count_words(sample, untrained(settings.training))], settings)


def untrained(training: Training) -> bytes:
    """Returns a tokenizer.json that splits text as the trained one will."""
    return str(_assemble(training, models.BPE()).to_str()).encode()


def count_words(sample: Iterable[Texts], tokenizer: bytes) -> "WordCounts":
    """Counts the words that a byte-level tokenizer's model would get, in some of a sample."""
    from tokenmill.tokenizer.training.count import WordCounter, WordCounts

    spec, counter = spec_of(tokenizer), WordCounter()
    rule = _own_rule(spec)
    added = sorted((token["content"] for token in spec.plain_added), key=len, reverse=True)
    pattern = "|".join("".join(f"\\x{byte:02x}" for byte in own.encode()) for own in added)
    for batch in (own for texts in sample for own in batches(texts, _BATCH_BYTES)):
        if rule and spec.normalizers:
            batch = normalized(spec, batch)
        if added:
            batch = pc.split_pattern_regex(batch, pattern).flatten()
        if rule:
            data, offsets = buffers(batch)
            cuts = _cut_at_digits(data, offsets, rule.digits) if rule.digits else offsets
            counter.add_text(data, cuts, rule.is_gpt4)
        else:
            counts = _words_by_tokenizers(batch, spec)
            data, bounds = buffers(texts_of([token_bytes(word) or b"" for word in counts]))
            counter.add(
                WordCounts(data, bounds.astype(np.uint32), np.array([*counts.values()], int))
            )
    return counter.words()


class _Rule(NamedTuple):
    is_gpt4: bool
    digits: DigitCuts | None


def _own_rule(spec: TokenizerSpec) -> _Rule | None:
    """Says how our kernel can split as this tokenizer does, if it can."""
    with suppress(NoFastPath):
        regexes, digits = word_rules(spec.splitters)
        if regexes == (QWEN,):
            regexes, digits = (GPT4,), digits or DigitCuts(1, around_runs=False)
        if regexes in ((), (GPT4,)) and spec.normalizers in ([], ["NFC"], ["NFKC"]):
            return _Rule(bool(regexes), digits)
    return None


def _cut_at_digits(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], cuts: DigitCuts
) -> NDArray[np.int64]:
    from tokenmill.kernels import read_only
    from tokenmill.tokenizer.engines.scanning import cut_at_digits
    from tokenmill.tokenizer.training.count import character_classes

    return cut_at_digits(read_only(data), offsets, character_classes(), *cuts)[0]


def _words_by_tokenizers(texts: Texts, spec: TokenizerSpec) -> Counter[str]:
    split = spec.reference.pre_tokenizer.pre_tokenize_str
    documents = (spec.normalize(text.decode()) for text in texts.to_pylist())
    return Counter(word for document in documents for word, _ in split(document))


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
