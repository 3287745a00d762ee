"""Train documents that overlap evaluation data are found, and no others."""

import json
import random
import unicodedata
from pathlib import Path

import pytest

from support.building import build
from support.corpora import delimited, jsonl, parquet, texts, write
from tokenmill import InputError
from tokenmill.steps.decontaminate import ngrams


def passage(seed, words=13):
    return [f"w{seed}x{number}" for number in range(words)]


def test_every_planted_passage_is_found_and_nothing_else(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_BYTES", 30_000)
    monkeypatch.setattr("tokenmill.steps.decontaminate._BATCH_BYTES", 5000)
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
    assert not any(example["text"] for example in examples)
    private = Path(store, "work", "reports", "test", f"{built.version}.json")
    examples = json.loads(private.read_text())["drops"]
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


def test_no_evaluation_record_is_skipped(store, data, tmp_path):
    screening = {"sources": [write(tmp_path / "evals", {"a.jsonl": jsonl(["a"]) + b"{"})]}
    with pytest.raises(InputError, match=r"a.jsonl, line 2: .*This is evaluation data"):
        build(store, write(data, {"a.txt": "a"}), decontaminate=screening, max_bad_records=9)


@pytest.mark.parametrize(
    ("limits", "kept"),
    [({"min_length": 6}, ["a b c", "z"]), ({"max_length": 5}, ["dd ee ff", "z"])],
)
def test_the_lengths_of_an_evaluation_source_choose_what_is_looked_for(store, data, limits, kept):
    write(data, {"a.jsonl": jsonl(["a b c", "dd ee ff", "z"]), "e": jsonl(["a b c", "dd ee ff"])})
    screening = {"sources": [{"path": str(data / "e"), **limits}], "words": 3}
    assert build(store, data / "a.jsonl", decontaminate=screening).texts() == kept
    screening["sources"][0] = {"path": str(data / "e"), "min_length": 99}
    with pytest.raises(InputError, match="No evaluation record lies within min_length"):
        build(store, data / "a.jsonl", decontaminate=screening)


def test_passages_that_share_only_their_hash_do_not_overlap(store, data, monkeypatch):
    rolling = ngrams._rolling_hashes
    monkeypatch.setattr(ngrams, "_rolling_hashes", lambda *arguments: rolling(*arguments) & 1)
    question, other = (" ".join(passage(seed)) for seed in (0, 1))
    write(data, {"exam.jsonl": jsonl([question]), "corpus.jsonl": jsonl([question, other])})
    exam = {"sources": [str(data / "exam.jsonl")]}
    assert build(store, data / "corpus.jsonl", decontaminate=exam).texts() == [other]


def kept_of(store, data, records, documents, source=None, **settings):
    write(data, {"exam.jsonl": jsonl(records), "corpus.jsonl": jsonl(documents)})
    exam = {"path": str(data / "exam.jsonl"), **(source or {})}
    return build(
        store, data / "corpus.jsonl", decontaminate={"sources": [exam], **settings}
    ).texts()


def words(seed, count):
    return " ".join(passage(seed, count))


@pytest.mark.parametrize(
    ("instruction", "count", "others"), [(16, 3, 0), (16, 60, 900), (90, 12, 3)]
)
def test_a_stock_instruction_gives_no_record_away(store, data, instruction, count, others):
    stock = words("i", instruction)
    questions = [words(n, (20, 8, 2)[n % 3]) for n in range(count)]
    records = [f"{stock} {question} Answer:" for question in questions]
    records += [words(f"o{n}", 14) for n in range(others)]
    clean = [stock, f"{stock} {words(0, 1)} and so on", f"{stock} {words('new', 20)}", questions[2]]
    leaks = [*records[:3], questions[0], f"{questions[1]} Answer"]
    assert kept_of(store, data, records, clean + leaks) == clean


@pytest.mark.parametrize(
    ("length", "questions", "others"), [(90, 5, 0), (20, 5, 40), (90, 60, 200)]
)
def test_a_passage_that_questions_share_is_looked_for(store, data, length, questions, others):
    records = [f"{words('p', length)} {words(n, 9)}" for n in range(questions)]
    records += [words(f"o{n}", 14) for n in range(others)]
    assert kept_of(store, data, records, ["clean", words("p", 13)]) == ["clean"]


def test_a_record_that_is_repeated_is_no_stock_instruction(store, data):
    assert kept_of(store, data, [words(0, 20)] * 60, ["clean", words(0, 13)]) == ["clean"]


@pytest.mark.parametrize(
    ("question", "clean"),
    [
        ("Who built the mill at Sowerby?", "Who built the mill at Leeds?"),
        ("How many sacks of flour does the mill fill daily?", "of flour does the mill fill daily"),
        ("磨坊每天能磨多少面粉？", "磨坊每天能磨多少玉米？"),
        ("โรงสีแห่งนี้ผลิตแป้งได้วันละกี่กระสอบ", "โรงสีแห่งนี้ผลิตแป้งได้ดี"),
    ],
)
def test_a_short_record_is_looked_for_whole(store, data, question, clean):
    assert kept_of(store, data, [question], [clean, f"1. {question.upper()} Ten."]) == [clean]


def test_a_run_in_thai_is_as_long_as_so_many_words(store, data):
    text = "".join(random.Random(0).choices("กขคงจฉชญดตถทนบปผพมยรลวสห", k=200))
    assert kept_of(store, data, [text], [text[50:101], text[50:102]]) == [text[50:101]]


@pytest.mark.parametrize("form", ["NFD", "full width"])
def test_the_form_of_a_letter_hides_no_overlap(store, data, form):
    question = "Où est le moulin numéro 12 du village ?"
    copy = (
        unicodedata.normalize("NFD", question) if form == "NFD" else question.replace("12", "１２")
    )
    assert kept_of(store, data, [question], ["clean", copy]) == ["clean"]


@pytest.mark.parametrize("records", [[words(0, 20), "Who built it?"], ["Yes", "No"], ["?"]])
def test_records_that_cannot_be_looked_for_stop_the_build(store, data, records):
    documents = ["Yes, and who built it?", "No"]
    with pytest.raises(InputError, match=r'"exam.jsonl" .* under 6 words.*decontaminate.min_words'):
        kept_of(store, data, records, documents)
    assert kept_of(store, data, records, documents, min_words=6) == documents


def test_min_words_lets_a_very_short_question_be_looked_for(store, data):
    documents = ["Yes", "So who built it?"]
    assert kept_of(store, data, ["Who built it?", "Yes"], documents, min_words=3) == ["Yes"]


def test_evaluation_chats_are_looked_for_without_their_headings(store, data):
    records = [{"prompt": "Who built the mill?", "completion": "The monks did."}]
    documents = ["clean", "Who built the mill? The monks did."]
    assert kept_of(store, data, records, documents, {"chat": True}) == ["clean"]
