"""Our trainer writes the file that the trainer of `tokenizers` writes."""

import numpy as np
import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from support.shapes import trained_by_tokenizers
from tokenmill.corpus.texts import buffers, texts_of
from tokenmill.kernels import read_only
from tokenmill.tokenizer import engines, training
from tokenmill.tokenizer import spec as patterns
from tokenmill.tokenizer.settings import TokenizerSettings
from tokenmill.tokenizer.training.count import (
    WordCounts,
    character_classes,
    sum_counts,
    word_bounds,
)
from tokenmill.tokenizer.training.merge import learn_merges

TRICKY = [*"ab sStTdlLrRevm'1٣½\n\r\t.!\xa0\u3000\x85\x1céſK東🙂\u0301", "'ll", "'RE", "  "]


def our_words(text, pattern):
    data, offsets = buffers(texts_of([text.encode()]))
    bounds = word_bounds(
        read_only(data), read_only(offsets), character_classes(), pattern == "gpt4"
    )
    return np.diff(bounds).tolist()


def their_words(text, pattern):
    if pattern == "gpt2":
        return [
            len(word)
            for word, _ in tokenizers.pre_tokenizers.ByteLevel(
                add_prefix_space=False
            ).pre_tokenize_str(text)
        ]
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(patterns.GPT4), "isolated")
    return [len(word.encode()) for word, _ in split.pre_tokenize_str(text)]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(TRICKY), max_size=12).map("".join))
def test_words_are_split_as_the_patterns_split_them(text):
    for pattern in ("gpt2", "gpt4"):
        assert our_words(text, pattern) == their_words(text, pattern)


def test_every_code_point_has_the_class_that_the_pattern_gives_it():
    """A class's members form one word with a known member. White space breaks any such word."""
    points = np.array([point for point in range(0x110000) if not 0xD800 <= point < 0xE000])
    for kind, known in enumerate(".a1\t"):
        members = "".join(map(chr, points[character_classes()[points] == kind]))
        for start in range(0, len(members), 5000):
            assert len(their_words(known + members[start : start + 5000], "gpt2")) == 1


@pytest.mark.soak
@pytest.mark.parametrize("pattern", ["gpt2", "gpt4"])
def test_every_code_point_splits_alike_in_every_place(pattern):
    points = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    for start in range(0, len(points), 200):
        text = "".join(
            f"a{c}1{c}.{c} {c}\n'{c}e'l{c}'{c}l'r{c}" for c in points[start : start + 200]
        )
        assert our_words(text, pattern) == their_words(text, pattern)


def both(documents, special=("<eos>",), **settings):
    checked = TokenizerSettings(
        train=settings, special_tokens=[], extra_special_tokens=list(special)
    )
    parts = [texts_of([text.encode() for text in documents[n::2]]) for n in range(2)]
    ours = training.train_on_counts(
        [training.count_words([part], training.untrained(checked.training)) for part in parts],
        checked,
    )
    return ours.file.decode(), trained_by_tokenizers(documents, checked)


@settings(max_examples=300)
@given(
    documents=st.lists(
        st.text("aaab c\n", max_size=40)
        | st.lists(st.sampled_from(TRICKY), max_size=30).map("".join),
        min_size=1,
        max_size=12,
    ),
    special=st.lists(
        st.sampled_from(["<eos>", "aa", "ab", "aaa", "Ġa", "aab"]), unique=True, max_size=3
    ),
    vocab_size=st.integers(260, 330),
    min_frequency=st.integers(1, 3),
    max_token_length=st.none() | st.integers(2, 7),
    normalizer=st.sampled_from(["none", "nfc", "nfkc"]),
    split_pattern=st.sampled_from(["gpt2", "gpt4", r"\S+", r"[^\n]+\n?", r"b*|\d\d"]),
)
@example(["a" * n for n in range(1, 40)], [], 300, 1, 5, "none", "gpt2")
@example(["abc", "abc", "xbc", "abx", "ab", "bc", "abcabc"], ["abc"], 300, 1, None, "none", "gpt2")
def test_the_files_are_equal(
    documents, special, vocab_size, min_frequency, max_token_length, normalizer, split_pattern
):
    ours, theirs = both(
        documents,
        special,
        vocab_size=vocab_size,
        min_frequency=min_frequency,
        max_token_length=max_token_length,
        normalizer=normalizer,
        split_pattern=split_pattern,
    )
    assert ours == theirs


@pytest.mark.parametrize("pattern", ["gpt2", "gpt4"])
def test_split_digits_equals_tokenizers_and_keeps_the_fast_path(pattern, fuzz):
    settings = {"vocab_size": 400, "split_pattern": pattern, "split_digits": True}
    documents = [*texts(50), "12 12 12 ٣٣ ٣٣ ½½ a1 a1 1. 1. 1\n 1\n" * 9]
    tokenizer = tokenmill.train_tokenizer(documents, **settings)
    reference = tokenizers.Tokenizer.from_buffer(tokenizer.file)
    assert len(reference.encode("1999").ids) == 4
    assert engines.fallback_reason(tokenizer.file) is None

    @fuzz
    def check(data):
        text = data.draw(st.lists(st.sampled_from([*TRICKY, "12", " 1"])).map("".join))
        ours, theirs = both([text, "a"], **settings)
        assert ours == theirs
        encoded = engines.engine(tokenizer.file).encode(texts_of([text.encode()]), False)
        assert encoded.ids.tolist() == reference.encode(text, add_special_tokens=False).ids


def test_the_files_are_equal_when_the_tables_have_to_grow():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), rng.integers(2, 40))) for _ in range(70_000)]
    ours, theirs = both([" ".join(words), ""], vocab_size=500)
    assert ours == theirs


def test_the_length_limit_is_inclusive():
    ours, _ = both(["a" * 64] * 4, vocab_size=300, max_token_length=8)
    assert max(map(len, tokenizers.Tokenizer.from_str(ours).get_vocab())) == 8


def test_counts_past_32_bits():
    data, bounds = np.frombuffer(b"abcd", np.uint8), np.array([0, 2, 4], np.uint32)
    words = sum_counts([WordCounts(data, bounds, np.array([9, 2**31]))] * 2)
    assert words.counts.tolist() == [18, 2**32]
    assert learn_merges(words, [], 257, 2, None) == [(ord("c") - 33, ord("d") - 33, 256)]


def test_a_build_gives_one_version_however_many_jobs_count_its_words(tmp_path, data, monkeypatch):
    write(data, {f"{n}.jsonl": jsonl(texts(200, n)) for n in range(3)})
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_BYTES", 20_000)
    one = build(tmp_path / "a", data)
    monkeypatch.setattr("tokenmill.pipeline.train._MIN_COUNT_BYTES", 50_000)
    several = build(tmp_path / "b", data)
    assert (several.version, one.ran["train"]) == (one.version, 2)
    assert several.ran["train"] > 3


@pytest.mark.parametrize("pattern", ["gpt2", "gpt4", r"\w+|\W+"])
@pytest.mark.parametrize("unit", ["ab", "東", " \xa0", "\n", "!?"], ids=ascii)
def test_a_long_word_gives_the_same_file(monkeypatch, pattern, unit):
    monkeypatch.setattr(training, "_BATCH_BYTES", 1000)
    documents, train = [*texts(5), unit * 9000], {"vocab_size": 300, "split_pattern": pattern}
    ours = tokenmill.train_tokenizer(iter(documents), **train)
    assert ours.file.decode() == trained_by_tokenizers(documents, TokenizerSettings(train=train))


@pytest.mark.parametrize("pattern", ["gpt2", r"[^\n]+"])
def test_a_build_trains_on_one_word_of_a_megabyte(store, data, pattern):
    train = {"vocab_size": 264, "split_pattern": pattern}
    built = build(store, write(data, {"a.txt": "a" * 10**6}), tokenizer={"train": train})
    assert built.reference().decode([263]) == "a" * 8
    assert built.documents() == [[263] * 125_000 + [3]]
