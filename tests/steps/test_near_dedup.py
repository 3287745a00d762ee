"""Near-deduplication, against similarities that are computed exactly."""

import html
import random

import numpy as np
import pytest

from support.building import build
from support.cleaning import similarity
from support.corpora import WORDS, jsonl, write
from tokenmill import storage
from tokenmill.steps.dedup import near as jobs

PLAIN = [word for word in WORDS if word.isalpha() and word.isascii()]


def words(seed, count=300):
    return random.Random(seed).choices(PLAIN, k=count)


def edited(seed, edits, count=300):
    changed, rng = words(seed, count), random.Random(f"{seed} {edits}")
    for at in rng.sample(range(count), edits):
        changed[at] = f"other{at}"
    return " ".join(changed)


@pytest.fixture
def deduplicated(store, data, small_tokenizer):
    def run(documents, store=store, near=0.8, **settings):
        source = write(data, {"a.jsonl": jsonl(documents)})
        return build(store, source, dedup={"near": near}, tokenizer=small_tokenizer, **settings)

    return run


@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.soak)])
def test_recall_and_precision(deduplicated, count):
    sizes = [(seed, 1 + seed % 22, 300 if seed % 3 else 100) for seed in range(count)]
    pairs = [(edited(seed, 0, size), edited(seed, edits, size)) for seed, edits, size in sizes]
    kept = set(deduplicated([text for pair in pairs for text in pair]).texts())
    assert all(first in kept for first, _ in pairs)
    high = [second not in kept for first, second in pairs if similarity(first, second) > 0.9]
    low = [second not in kept for first, second in pairs if similarity(first, second) < 0.6]
    assert min(len(high), len(low)) > count // 12
    assert (np.mean(high) >= 0.99, sum(low)) == (True, 0)


def test_a_document_is_dropped_only_for_a_copy_that_is_kept(deduplicated):
    stream = words(0, 2000)
    chain = [" ".join(stream[start : start + 400]) for start in range(0, 1600, 10)]
    kept = deduplicated(chain).texts()
    assert (kept[0], 20 < len(kept) < 60) == (chain[0], True)
    assert all(max(similarity(text, other) for other in kept) > 0.7 for text in chain)


def test_a_held_out_copy_wins_and_the_report_shows_both(store, data):
    write(data, {"a.jsonl": jsonl([edited(0, 0), edited(1, 0)]), "b.jsonl": jsonl([edited(0, 1)])})
    sources = [f"{data}/a.jsonl", {"path": f"{data}/b.jsonl", "split": "test"}]
    built = build(store, sources, dedup={"near": 0.8})
    assert (built.texts(), built.texts("test")) == ([edited(1, 0)], [edited(0, 1)])
    assert built.source["dropped"] == {"near_duplicate": 1}
    report = html.unescape(storage.read(built.result.report).decode())
    assert "It is a near-duplicate of source-2, b.jsonl, record 1." in report
    assert report.partition('class="pair"')[2].count(edited(0, 0)[:20]) >= 2


@pytest.mark.parametrize("first", [0x4E00, 0x0E01], ids=["chinese", "thai"])
def test_text_without_spaces(deduplicated, first):
    one, other = (
        "".join(chr(first + n) for n in random.Random(seed).choices(range(40), k=400))
        for seed in (0, 1)
    )
    assert deduplicated([one, one[:200] + one[201:], other]).texts() == [one, other]


def test_case_and_punctuation_do_not_count_and_texts_without_words_are_kept(deduplicated):
    built = deduplicated(["Hello, world!", "hello world", "hello there", "!!!", "???", "???"])
    assert built.texts() == ["Hello, world!", "hello there", "!!!", "???"]
    assert built.source["dropped"] == {"duplicate": 1, "near_duplicate": 1}


def test_groups_give_the_same_version_and_signatures_are_reused(deduplicated, store, monkeypatch):
    documents = [edited(seed % 40, seed // 40, 200) for seed in range(200)]
    settings = {"holdout": {"validation": 0.2}}
    whole = deduplicated(documents, f"{store}-whole", **settings)
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_ROWS", 20)
    monkeypatch.setattr("tokenmill.corpus.selection.GROUP_DOCUMENTS", 600)
    assert deduplicated(documents, **settings).version == whole.version
    signed, sign = [], jobs.SignatureJob.run
    monkeypatch.setattr(jobs.SignatureJob, "run", lambda job, s: signed.append(job) or sign(job, s))
    deduplicated([*documents, "One more."], **settings)
    assert [job.block.rows for job in signed] == [1]


def test_a_bucket_of_any_size_gives_at_most_four_pairs_for_each_document():
    entries = np.zeros(200_000, jobs.Precedence().dtype(jobs._KEY))
    entries["rank"] = np.arange(len(entries))
    pairs = jobs._pairs_in_buckets(entries)
    assert (pairs["earlier"] < pairs["later"]).all()
    assert set(np.bincount(pairs["later"])[4:]) <= {3, 4}
    assert len(pairs[pairs["later"] < 4]) == 6
