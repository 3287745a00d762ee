"""The fast path gives the ids of `tokenizers` even for the characters that its engine disputes."""

import itertools
import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import InputError
from tokenmill.documents.texts import texts_of
from tokenmill.tokenizer import disputed, engines
from tokenmill.tokenizer.bytelevel import LETTERS
from tokenmill.tokenizer.spec import spec_of

PATTERNS = pytest.mark.parametrize(
    "pattern", ["gpt2", *engines.PROVEN_PATTERNS], ids=lambda pattern: str(len(pattern))
)
EVERY_CHARACTER = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
SIGN = "The sign \U000323b0's meaning"


def telltale(pattern, added=()):
    """A tokenizer that merges these marks with any neighbour, so that its ids show each split."""
    marks = [LETTERS[byte] for byte in b"a1.\t' \n"]
    merges = [(mark, letter) for mark in marks for letter in LETTERS.values()]
    merges += [(letter, mark) for mark in marks for letter in LETTERS.values()]
    merges = list(dict.fromkeys(merges))
    tokens = [*LETTERS.values(), *map("".join, merges)]
    trained = tokenmill.train_tokenizer(
        ["a"], vocab_size=256, split_pattern=pattern, special_tokens={}
    )
    tokenizer = tokenizers.Tokenizer.from_buffer(trained.file)
    tokenizer.model = tokenizers.models.BPE(dict(zip(tokens, itertools.count())), merges)
    tokenizer.add_tokens(list(added))
    return tokenizer.to_str().encode()


def packed(documents):
    return texts_of([document.encode() for document in documents])


def in_each_place(c):
    return f"a{c}1{c}.{c}\t{c}'{c}a"


def rows_that_differ(encode, file, documents):
    ours = encode(packed(documents), False)
    theirs = engines.ReferenceEngine(spec_of(file)).encode(packed(documents), False)
    if all(map(np.array_equal, ours, theirs)):
        return []
    pairs = zip(*(np.split(ids, offsets[1:-1]) for ids, offsets in (ours, theirs)), strict=True)
    return [row for row, pair in enumerate(pairs) if not np.array_equal(*pair)]


def split_differently(pattern, characters):
    file, found = telltale(pattern), set()
    for start in range(0, len(characters), 4096):
        some = characters[start : start + 4096]
        documents = list(map(in_each_place, some))
        rows = rows_that_differ(engines.engine(file).encode_unchecked, file, documents)
        found.update(some[row] for row in rows)
    return found


@pytest.mark.soak
@PATTERNS
def test_the_disputed_characters_are_all_that_the_engines_split_differently(pattern):
    assert split_differently(pattern, EVERY_CHARACTER) == disputed.DISPUTED


@PATTERNS
def test_the_engines_differ_on_each_disputed_character_and_not_on_its_neighbours(pattern):
    near = sorted({chr(ord(c) + step) for c in disputed.DISPUTED for step in (-1, 0, 1)})
    assert split_differently(pattern, near) == disputed.DISPUTED
    file = telltale(pattern)
    assert not rows_that_differ(engines.engine(file).encode, file, list(map(in_each_place, near)))


def test_only_documents_with_a_disputed_character_are_found():
    rows = disputed.disputed_rows(packed(["", *EVERY_CHARACTER])[1:])
    assert {EVERY_CHARACTER[row] for row in rows} == disputed.DISPUTED
    assert len(rows) == 4657


@pytest.mark.parametrize("before", range(9))
def test_a_character_is_found_across_the_steps_of_the_scan(monkeypatch, before):
    monkeypatch.setattr(disputed, "_SCAN_BYTES", 4)
    documents = ["a" * before, "\U000323b0", "🙂", "\u088f"]
    assert disputed.disputed_rows(packed(documents)).tolist() == [1, 3]


@PATTERNS
def test_cutting_a_document_changes_no_id(pattern, monkeypatch):
    monkeypatch.setattr(disputed, "PIECE_BYTES", 1)
    file = telltale(pattern, added=["a a", "1.", "  "])
    parts = [*"aa11..,  \n\n\r\t's東。，½é\xa0\u0301\u088f\U000323b0\U00011de0", "'ll"]

    @settings(max_examples=100)
    @given(st.lists(st.lists(st.sampled_from(parts), max_size=30).map("".join), min_size=1))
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
    monkeypatch.setattr(disputed, "PIECE_BYTES", 100)
    monkeypatch.setattr(engines.ReferenceEngine, "document_limit", 1000)
    monkeypatch.setattr(engines.GigatokenEngine, "batch_bytes", 500)
    spec = json.loads(telltale("gpt2"))
    load = {"load": write(tmp_path / "t", {"tokenizer.json": json.dumps(spec)})}
    documents = [f" {SIGN}".join(texts(30)), "a" * 2000, "a\u088f" * 1000, "last"]
    write(data, {"a.jsonl": jsonl(documents)})
    with pytest.raises(InputError, match="record 3: it has over 1 kB with no space or full stop"):
        build(store, data, tokenizer=load, framing="none")
    built = build(store, data, tokenizer=load, framing="none", max_bad_records=1)
    del documents[2]
    assert built.documents() == [found.ids for found in built.reference().encode_batch(documents)]
