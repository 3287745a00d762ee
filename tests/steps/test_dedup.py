"""Exact duplicates are dropped or counted, across sources and splits."""

import random

import numpy as np
import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill.steps.dedup.exact import HASH_FIELDS, find_duplicates
from tokenmill.steps.dedup.precedence import IN_TRAIN, Precedence


@pytest.fixture
def copies(data):
    files = {"one": ["a", "b", "a", "held"], "two": ["b", "c", "A"], "exam": ["held", "own", "own"]}
    write(data, {name: jsonl(documents) for name, documents in files.items()})
    return [
        {"name": n, "path": str(data / n), "split": "test" if n == "exam" else None} for n in files
    ]


def test_dedup_keeps_the_first_copy_or_a_held_out_one(store, copies):
    built = build(store, copies, dedup=True)
    assert (built.texts(), built.texts("test")) == (["a", "b", "c", "A"], ["held", "own"])
    assert [source["dropped"] for source in built.manifest["sources"]] == [
        {"duplicate": n} for n in (2, 1, 1)
    ]


@pytest.mark.parametrize("group_documents", [2, 1 << 21])
def test_by_default_only_the_copies_in_train_of_held_out_documents_go(
    store, copies, monkeypatch, group_documents
):
    monkeypatch.setattr("tokenmill.corpus.selection.GROUP_DOCUMENTS", group_documents)
    built = build(store, copies)
    assert (built.texts(), built.texts("test")) == (list("ababcA"), ["held", "own", "own"])
    assert [(source["dropped"], source["counted"]) for source in built.manifest["sources"]] == [
        ({"duplicate": 1}, {"copies": 1}),
        ({}, {"copies": 1}),
        ({}, {"copies": 1}),
    ]


def test_with_dedup_turned_off_copies_are_counted_and_leaks_warned_of(store, copies):
    built = build(store, copies, dedup=False)
    assert [source["counted"] for source in built.manifest["sources"]] == [
        {"copies": 2},
        {"copies": 1},
        {"also_in_train": 1, "copies": 1},
    ]
    assert (
        'Source "exam" has 1 held-out document with a duplicate in train. Set dedup: true.'
        in built.result.warnings
    )


def test_dedup_over_many_partitions_and_blocks(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.corpus.selection.GROUP_DOCUMENTS", 64)
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_ROWS", 100)
    documents = random.Random(0).choices(texts(1500, words=2), k=3000)
    assert build(store, write(data, {"a.jsonl": jsonl(documents)}), dedup=True).texts() == list(
        dict.fromkeys(documents)
    )


def test_dedup_comes_before_training(store, data):
    built = build(store, write(data, {"a.jsonl": jsonl(["qz"] * 500 + texts(20))}), dedup=True)
    assert "qz" not in built.reference().get_vocab()


def test_with_dedup_a_new_file_re_encodes_only_the_shards_that_it_affects(store, data):
    write(data, {f"{n}.jsonl": jsonl(texts(300, n)) for n in range(1, 7)})
    first = build(store, data, dedup=True, shard_size="30kB")
    write(data, {"0.jsonl": jsonl(["new", texts(300, 4)[100]])})
    assert (
        2
        <= build(store, data, dedup=True, shard_size="30kB").ran["encode"]
        <= 5
        < len(first.shards()) / 5
    )


def test_documents_that_share_only_half_of_their_hash_are_not_copies():
    entries = np.array(
        [(1, 2, 0), (1, 3, 1), (4, 2, 2), (1, 2, 3)], Precedence().dtype(*HASH_FIELDS)
    )
    entries["rank"] += IN_TRAIN
    assert find_duplicates(entries).redundant["rank"].tolist() == [IN_TRAIN + 3]
