"""The fast path gives the ids of `tokenizers`, for each shape of tokenizer and each character."""

import functools
import json
import random

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from support import shapes
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import InputError
from tokenmill.corpus.texts import texts_of
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.engines import fast_path as guards
from tokenmill.tokenizer.spec import LETTERS, spec_of

BYTE_LEVEL = pytest.mark.parametrize("shape", shapes.BYTE_LEVEL)
EVERY_SHAPE = pytest.mark.parametrize("shape", shapes.SHAPES)
EVERY_CHARACTER = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
SIGN = "The sign \U000323b0's meaning"
PARTS = [
    *"aaAAbK11123..,  \n\n\r\t'sSſ/<>!_▁",
    *"東かカ。，½①٣é\xa0\u0301\u0338\u212a\x04\x00ǅʰ🙂\u088f\U000323b0",
    *("'ll", "'RE", "</think>", "<|extra_id_10|>", "<｜tool▁sep｜>", "<unused6241>", "<\u212a>"),
    *(shapes.SPECIAL, "<unk>", "<0x0A>", "\U00011de0", "\U00050000", "    "),
]


def telltale(shape, added=()):
    """A tokenizer that merges these marks with any neighbour, so that its ids show each split."""
    marks = [LETTERS[byte] for byte in b"aA1.\t' \n"]
    merges = [(mark, letter) for mark in marks for letter in LETTERS.values()]
    merges += [(letter, mark) for mark in marks for letter in LETTERS.values()]
    tokenizer = tokenizers.Tokenizer.from_buffer(shapes.shaped(shape, list(dict.fromkeys(merges))))
    tokenizer.add_tokens(list(added))
    return tokenizer.to_str().encode()


def jumbles(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randrange(40))) for _ in range(count)]


@functools.cache
def jumbled_merges(byte_level):
    lines = [text.replace("<0x", "") for text in jumbles(3000, 0)]
    return shapes.merges_across_words(lines, 2000, byte_level)


def trained(shape):
    return shapes.shaped(shape, jumbled_merges(shape in shapes.BYTE_LEVEL))


def packed(documents):
    return texts_of([document.encode() for document in documents])


def in_each_place(c):
    return f"a{c}1{c}.{c}\t{c}'{c}aA{c}Aa{c}A{c}a {c}\n1{c}{c}1"


def rows_that_differ(encode, file, documents):
    ours = encode(packed(documents), False)
    theirs = engines.ReferenceEngine(spec_of(file)).encode(packed(documents), False)
    if all(map(np.array_equal, ours, theirs)):
        return []
    pairs = zip(*(np.split(ids, offsets[1:-1]) for ids, offsets in (ours, theirs)), strict=True)
    return [row for row, pair in enumerate(pairs) if not np.array_equal(*pair)]


def split_differently(shape, characters):
    """Returns the characters on which gigatoken alone would give other ids."""
    file, found = telltale(shape), set()
    lacking = bytes(spec_of(file).lacking_bytes.tolist())
    characters = [c for c in characters if c.encode().translate(None, lacking) == c.encode()]
    for start in range(0, len(characters), 4096):
        some = characters[start : start + 4096]
        documents = [spec_of(file).normalize(in_each_place(c)) for c in some]
        rows = rows_that_differ(engines.engine(file).encode_unchecked, file, documents)
        found.update(some[row] for row in rows)
    return found


@pytest.mark.soak
@EVERY_SHAPE
def test_every_character_has_the_ids_of_tokenizers(shape):
    file = telltale(shape) if shape in shapes.BYTE_LEVEL else trained(shape)
    for start in range(0, len(EVERY_CHARACTER), 4096):
        documents = list(map(in_each_place, EVERY_CHARACTER[start : start + 4096]))
        assert not rows_that_differ(engines.engine(file).encode, file, documents)


def test_the_engines_differ_on_each_disputed_character_and_not_on_its_neighbours():
    near = sorted({chr(ord(c) + step) for c in guards.DISPUTED for step in (-1, 0, 1)})
    found = [split_differently(shape, near) for shape in ("gpt-oss", "deepseek-v3")]
    assert set.union(*found) == guards.DISPUTED


@EVERY_SHAPE
@pytest.mark.parametrize("count", [1500, pytest.param(100_000, marks=pytest.mark.soak)])
def test_each_shape_is_on_the_fast_path_and_exact(shape, count):
    file = trained(shape)
    assert engines.fallback_reason(file) is None
    assert not rows_that_differ(engines.engine(file).encode, file, jumbles(count, 1))


def test_normalizing_neither_makes_nor_breaks_an_added_token():
    file = trained("qwen-3")
    documents = ["a</think>\u0338", "<\u212a>", "<\u212a><K>\u0338", "e\u0301</think>"]
    ids = engines.engine(file).encode(packed(documents), False).by_document()
    added = {spec_of(file).vocabulary[token] for token in ("</think>", "<K>")}
    assert [len(added.intersection(found.tolist())) for found in ids] == [1, 0, 1, 1]
    assert not rows_that_differ(engines.engine(file).encode, file, documents)


@pytest.mark.parametrize(
    ("shape", "added", "reason"),
    [
        ("gpt-2", ["text|>a"], "of its added tokens"),
        ("deepseek-v3", [tokenizers.AddedToken("sep", normalized=False)], "of its added tokens"),
        ("gpt-2", [tokenizers.AddedToken("<x>", lstrip=True)], "of its added tokens"),
        ("smollm-2", ["<x1>"], "it splits digits, and has added tokens with digits"),
        ("qwen-3", ["e\u0301"], "its normalizer changes one of its added tokens"),
    ],
)
def test_added_tokens_that_the_engines_could_match_differently(shape, added, reason):
    assert engines.fallback_reason(telltale(shape, added)) == reason


def test_a_merge_that_is_listed_twice_has_its_later_rank():
    file = json.loads(shapes.shaped("gpt-2", [("a", "b"), ("b", "c")]))
    file["model"]["merges"].append(["a", "b"])
    file = json.dumps(file).encode()
    assert not rows_that_differ(engines.engine(file).encode, file, ["abc"])


def test_only_documents_with_a_disputed_character_are_found():
    rows = guards.disputed_rows(packed(["", *EVERY_CHARACTER])[1:])
    assert {EVERY_CHARACTER[row] for row in rows} == guards.DISPUTED


@pytest.mark.parametrize("before", range(9))
def test_a_character_is_found_across_the_steps_of_the_scan(monkeypatch, before):
    monkeypatch.setattr(guards, "_SCAN_BYTES", 4)
    documents = ["a" * before, "\U000323b0", "🙂", "\u088f"]
    assert guards.disputed_rows(packed(documents)).tolist() == [1, 3]


@BYTE_LEVEL
def test_cutting_a_document_changes_no_id(shape, monkeypatch):
    monkeypatch.setattr(guards, "PIECE_BYTES", 1)
    file = telltale(shape, added=["a a", "A.", "  "])

    @settings(max_examples=30)
    @given(st.lists(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), min_size=1))
    def check(documents):
        assert not rows_that_differ(engines.engine(file).encode, file, documents)

    check()


def test_a_build_gives_gpt2s_ids_for_a_disputed_character(store, data, pretrained):
    folder = pretrained("openai-community/gpt2")
    built = build(store, write(data, {"a.jsonl": jsonl(["A", SIGN])}), tokenizer={"load": folder})
    ids = [464, 1051, 220, 172, 110, 236, 108, 6, 82, 3616]
    assert built.documents() == [[32, 50256], [*ids, 50256]]


def test_a_document_past_the_limit_of_the_reference_is_encoded_in_pieces(
    store, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(guards, "PIECE_BYTES", 100)
    monkeypatch.setattr(engines.ReferenceEngine, "document_limit", 1000)
    monkeypatch.setattr(engines.GigatokenEngine, "batch_bytes", 500)
    spec = json.loads(telltale("gpt-2"))
    load = {"load": write(tmp_path / "t", {"tokenizer.json": json.dumps(spec)})}
    documents = [f" {SIGN}".join(texts(30)), "a" * 2000, "a\u088f" * 1000, "last"]
    write(data, {"a.jsonl": jsonl(documents)})
    with pytest.raises(InputError, match="record 3: it has over 1 kB with no space or full stop"):
        build(store, data, tokenizer=load, framing="none")
    built = build(store, data, tokenizer=load, framing="none", max_bad_records=1)
    del documents[2]
    assert built.documents() == [found.ids for found in built.reference().encode_batch(documents)]
