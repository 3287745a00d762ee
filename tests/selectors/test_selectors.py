"""Splits, copies, overlap with evaluation data, filters, and their accounts."""

import json
import random
from datetime import datetime

import pyarrow as pa
import pytest

from support.building import build, extracted
from support.corpora import delimited, jsonl, parquet, texts, write
from tokenmill import InputError


def test_the_holdout_follows_the_text_so_copies_stay_on_one_side(store, data):
    documents = texts(1000, words=3)
    write(data, {"a.jsonl": jsonl(documents)})
    first = build(store, data, holdout={"validation": 0.1})
    write(data, {"0.jsonl": jsonl(documents[::-1])})
    second = build(store, data, holdout={"test": "5%", "validation": 0.1})
    assert 70 < len(first.texts("validation")) < 130
    assert second.texts("validation") == first.texts("validation")[::-1] + first.texts("validation")
    assert set(second.texts("test")).isdisjoint(second.texts())
    assert second.source["counted"] == {"copies": 1000}


def test_an_empty_split_is_an_error_unless_it_is_the_default_holdout(store, data):
    write(data, {"a.txt": "a"})
    assert "no validation split" in build(store, data, holdout=None).result.warnings[0]
    with pytest.raises(InputError, match='Split "test" would be empty: 1 record read, 1 in train'):
        build(store, data, holdout={"test": 0.01})
    with pytest.raises(InputError, match='Split "train" would be empty'):
        build(store, {"path": str(data), "split": "test"})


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


def test_without_dedup_copies_are_counted_and_leaks_warned_of(store, copies):
    built = build(store, copies)
    assert [source["counted"] for source in built.manifest["sources"]] == [
        {"copies": 2},
        {"copies": 1},
        {"also_in_train": 1, "copies": 1},
    ]
    assert (
        'Source "exam" has 1 held-out document with a copy in train. Set dedup: true.'
        in built.result.warnings
    )


def test_dedup_over_many_partitions_and_blocks(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.selectors.dedup.PARTITION_DOCUMENTS", 64)
    monkeypatch.setattr("tokenmill.store.blocks.BLOCK_DOCUMENTS", 100)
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


def passage(seed, words=13):
    return [f"w{seed}x{number}" for number in range(words)]


def test_every_planted_passage_is_found_and_nothing_else(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.store.blocks.BLOCK_BYTES", 30_000)
    monkeypatch.setattr("tokenmill.selectors.decontaminate._BATCH_BYTES", 5000)
    rng, clean = random.Random(0), texts(400)
    questions = [" ".join(passage(n, 20)) for n in range(60)]
    write(
        data / "exam",
        {"a.csv": delimited(questions[:40]), "b.parquet": parquet([*questions[35:], "too short"])},
    )
    planted, near = [], []
    for n in range(60):
        words = passage(n, 20)[rng.randrange(8) :][:13]
        spelled = "".join(
            rng.choice([w, w.upper()]) + rng.choice([" ", ", ", "\n", " — ", "! "]) for w in words
        )
        planted.append(rng.choice(["", clean[n] + " "]) + spelled + rng.choice(["", clean[n + 1]]))
        near += [
            " ".join(words[:12]),
            " ".join([*words[:6], "other", *words[6:]]),
            " ".join(words)[:-1] + "z",
        ]
    near += [
        " ".join(passage(0, 20)[10:] + passage(1, 20)[:10]),
        " ".join(passage(2)[:7]),
        " ".join(passage(2)[7:]),
    ]
    documents = clean + near
    for text in planted:
        documents.insert(rng.randrange(len(clean)), text)
    write(data / "corpus", {"a.jsonl": jsonl(documents)})

    built = build(store, data / "corpus", decontaminate={"sources": [str(data / "exam")]})
    assert built.texts() == clean + near
    assert built.source["dropped"] == {"contaminated": 60}
    assert [
        (o["file"], o["documents"], o["short_records"]) for o in built.manifest["overlaps"]
    ] == [("a.csv", 40, 0), ("b.parquet", 25, 1)]
    examples = json.loads(built.read(built.manifest["examples_path"]))
    assert [example["evaluation_file"] for example in examples] == ["a.csv"] * 3 + ["b.parquet"] * 3
    assert all(e["text"][0] in "wW" and e["text"] in documents[e["record"] - 1] for e in examples)


@pytest.mark.parametrize(
    ("question", "document"),
    [
        ("Don't stop Éric", "dont STOP, éric"),
        ("ΟΔΟΣ один два", "οδος Один два"),
        ("東京都", "昨日、東京都へ"),
        ("it’s a b", "it's_a_b"),
    ],
)
def test_overlap_can_be_only_counted_and_spares_held_out_text(store, data, question, document):
    write(data, {"exam.txt": question, "a.jsonl": jsonl([document, "clean"]), "held.txt": question})
    sources = [data / "a.jsonl", {"path": str(data / "held.txt"), "split": "test"}]
    built = build(
        store,
        sources,
        decontaminate={"sources": [str(data / "exam.txt")], "words": 3, "action": "count"},
    )
    assert (built.texts(), built.texts("test")) == ([document, "clean"], [question])
    assert (built.source["counted"], built.manifest["overlaps"][0]["documents"]) == (
        {"contaminated": 1},
        1,
    )


ROWS = [
    {"text": "a", "language": "en", "score": 3, "safe": True},
    {"text": "bb", "language": "de", "score": 4.5, "safe": False},
    {"text": "ccc", "language": "en", "score": 2.9, "safe": True},
    {"text": "dddd", "language": "fr", "score": None, "safe": None},
]
CSV = "text,language,score,safe\na,en,3,true\nbb,de,4.5,False\nccc,en,2.9,TRUE\ndddd,fr,,\n"


@pytest.mark.parametrize(
    "content", [jsonl(ROWS), parquet(ROWS), CSV], ids=["jsonl", "parquet", "csv"]
)
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ([("language", "==", "en")], ["a", "ccc"]),
        ([("score", ">=", 3)], ["a", "bb"]),
        ([("score", "!=", 3)], ["bb", "ccc"]),
        ([("language", "not in", ["de", "fr"]), ("score", "<", 3)], ["ccc"]),
        ([("safe", "==", False)], ["bb"]),
    ],
)
def test_filters(store, data, content, where, kept):
    conditions = [
        dict(zip(("field", "op", "value"), condition, strict=True)) for condition in where
    ]
    assert extracted(store, {"path": write(data, {"a": content}), "where": conditions}) == kept


def test_a_float32_equals_the_number_that_it_shows(store, data):
    table = pa.table(
        {"text": ["a"], "meta": pa.array([{"p": 0.7}], pa.struct({"p": pa.float32()}))}
    )
    source = {
        "path": write(data, {"a": parquet(table)}),
        "where": [{"field": "meta.p", "op": ">=", "value": 0.7}],
    }
    assert extracted(store, source) == ["a"]


@pytest.mark.parametrize(
    ("kind", "op", "value", "kept"),
    [
        (pa.timestamp("us"), ">=", "2024-01-01T12:00:00", "bc"),
        (pa.timestamp("ns"), "<", "2024-01-01 12:00", "a"),
        (pa.timestamp("s"), "!=", "2024-01-01T08:00:00", "bc"),
        (pa.timestamp("ms", "Asia/Tokyo"), "<=", "2024-01-01T21:00:00+01:00", "ab"),
        (pa.timestamp("us"), ">=", "2024-01-02", "c"),
        (pa.date32(), "in", ["2024-01-01", "1999-01-01"], "ab"),
    ],
    ids=str,
)
def test_times_are_compared_as_times(store, data, kind, op, value, kept):
    times = [datetime(2024, 1, 1, 8), datetime(2024, 1, 1, 20), datetime(2024, 1, 2, 8), None]
    table = pa.table({"text": list("abcd"), "at": pa.array(times).cast(kind)})
    source = {"path": write(data, {"a": parquet(table)})}
    test = {"field": "at", "op": op, "value": value}
    assert extracted(store, source | {"where": [test]}) == list(kept)
    with pytest.raises(InputError, match="holds times, but the filter's value is 'May'"):
        extracted(store, source | {"where": [{"field": "at", "value": "May"}]})


def test_no_evaluation_record_is_skipped(store, data, tmp_path):
    screening = {"sources": [write(tmp_path / "evals", {"a.jsonl": jsonl(["a"]) + b"{"})]}
    with pytest.raises(InputError, match=r"a.jsonl, line 2: .*This is evaluation data"):
        build(store, write(data, {"a.txt": "a"}), decontaminate=screening, max_bad_records=9)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"field": "lang", "value": "en"}, 'no field "lang" .*Correct where'),
        ({"field": "score", "value": "3"}, "has another type"),
    ],
)
@pytest.mark.parametrize("container", [jsonl, parquet])
def test_a_filter_that_cannot_apply_is_not_a_silent_drop(
    store, data, container, condition, message
):
    with pytest.raises(InputError, match=message):
        build(store, {"path": write(data, {"a": container(ROWS)}), "where": [condition]})


def test_every_drop_is_in_the_accounts(store, data):
    write(data, {"a.jsonl": jsonl([*ROWS, ROWS[2], ROWS[0] | {"text": ""}]) + b"bad"})
    source = {
        "path": str(data),
        "min_length": 2,
        "max_length": 3,
        "where": [{"field": "language", "op": "!=", "value": "de"}],
    }
    built = build(store, source, dedup=True, max_bad_records=1)
    assert (built.texts(), built.source["records_read"]) == (["ccc"], 7)
    assert built.source["dropped"] == dict.fromkeys(
        ["bad", "duplicate", "empty", "filtered", "too_long", "too_short"], 1
    )
    examples = json.loads(built.read(built.manifest["examples_path"]))
    assert {e["reason"]: e["record"] for e in examples} == {
        "too_short": 1,
        "filtered": 2,
        "too_long": 4,
        "duplicate": 5,
        "empty": 6,
        "bad": 7,
    }
