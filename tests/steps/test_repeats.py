"""dedup.lines and dedup.passages."""

import random
import re

import numpy as np
import pytest
from pydivsufsort import divsufsort, kasai

import tokenmill
from support.building import build
from support.corpora import jsonl, write
from support.scoring import query
from tokenmill.corpus import blocks
from tokenmill.pipeline.preview import preview
from tokenmill.recipe.files import load_recipe
from tokenmill.steps.dedup import repeats
from tokenmill.steps.dedup.windows import kept_windows

LIMIT = 200


def words(seed, count):
    """Nothing in these repeats by chance."""
    rng = random.Random(str(seed))
    return " ".join(
        "".join(rng.choices("abcdefghijklmnopé", k=rng.randint(4, 9))) for _ in range(count)
    )


def cut(store, data, documents, source=None, **dedup):
    path = write(data, {"a.jsonl": jsonl(documents)})
    return build(store, {"path": str(path)} | (source or {}), dedup=dedup or {"passages": LIMIT})


@pytest.fixture
def many_groups(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(repeats, "GROUP_BYTES", 12_000)


def repeated_bytes(documents, length):
    """By a suffix array, marks each byte of a later copy of `length` bytes or more."""
    parts = [text.encode() + b"\xff%d\xfe" % number for number, text in enumerate(documents)]
    data = np.frombuffer(b"".join(parts), np.uint8).copy()
    suffixes = divsufsort(data)
    ends = np.cumsum(list(map(len, parts)))
    own_ends = ends - [
        len(part) - len(text.encode()) for part, text in zip(parts, documents, strict=True)
    ]
    is_later = np.zeros(len(data), bool)
    for group in np.split(suffixes, np.flatnonzero(kasai(data, suffixes) < length) + 1):
        for start in sorted(group)[1:]:
            if start + length <= own_ends[ends.searchsorted(start, "right")]:
                is_later[start : start + length] = True
    return np.split(is_later, ends[:-1])


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_a_suffix_array(store, data, many_groups, seed):
    rng, documents = random.Random(seed), []
    for number in range(70):
        pieces = [words(f"{seed} {number}", 12)]
        for piece in range(rng.randrange(4) if documents else 0):
            other = rng.choice([*documents, " ".join(pieces)])
            start = rng.randrange(len(other))
            pieces += [
                other[start : start + rng.randrange(50, 900)],
                words(f"{seed} {number} {piece}", 30),
            ]
        documents.append(" ".join([*pieces, words(f"{seed} end {number}", rng.randrange(1, 90))]))
    found = cut(store, data, documents).texts()
    assert len(found) == len(documents)
    may_go, must_go = (repeated_bytes(documents, size) for size in (LIMIT, LIMIT * 6 // 5))
    assert sum(map(np.sum, must_go)) > 5000
    for text, left, may, must in zip(documents, found, may_go, must_go, strict=True):
        kept, is_cut = left.encode().split(), np.zeros(len(may), bool)
        for word in re.finditer(rb"\S+", text.encode()):
            if kept and kept[0] == word[0]:
                del kept[0]
            else:
                assert may[word.start() : word.end()].all(), "it cut what occurs once"
                is_cut[word.start() : word.end() + 1] = True
        assert not kept, "it cut inside a word"
        longest = max(map(len, re.findall(b"\1+", (must & ~is_cut).tobytes())), default=0)
        assert longest < LIMIT // 5 + 20
    everything = " ".join(found)
    assert all(word in everything for text in documents for word in text.split()), "no copy is left"


def test_the_first_copy_stays_and_the_others_go_whole(store, data, many_groups):
    passage = words("p", 60)
    own = [(words(n, 20), words(-n, 20)[::-1]) for n in range(1, 120)]
    built = cut(store, data, [f"{a}\n\n{passage}\n{b}" for a, b in own])
    assert built.texts() == [f"{own[0][0]}\n\n{passage}\n{own[0][1]}"] + [
        f"{a}\n\n{b}" for a, b in own[1:]
    ]
    (step,) = built.source["steps"]
    lost = 118 * len(f"{passage}\n".encode())
    assert (step["name"], step["documents_changed"]) == ("dedup.passages", 118)
    assert step["bytes_before"] - step["bytes_after"] == lost
    assert step["bytes_after"] == sum(shard["text_bytes"] for shard in built.shards())


def test_a_cut_spares_the_words_that_two_sentences_share_by_chance(store, data):
    passage = words("p", 60) + "."
    own = [f"{words(n, 9)} ends so. {passage} The next {words(-n, 9)}" for n in (1, 2)]
    assert cut(store, data, own).texts()[1] == f"{words(2, 9)} ends so. The next {words(-2, 9)}"


def test_no_stub_is_left(store, data):
    one, two, start = words(1, 60), words(2, 60), words(3, 20)
    built = cut(store, data, [one, two, f"{one} Read on", f"{start} {one} May 2024 {two}"])
    assert built.texts() == [one, two, start]
    assert built.source["dropped"] == {"dedup.passages": 1}


def test_lengths_and_copies_are_judged_by_what_is_left(store, data):
    one, two, short, long = words(1, 60), words(2, 60), words(3, 10), words(4, 30)
    documents = [one, two, f"{short} {one}", f"{long} {one}", f"{long} {two}"]
    built = cut(store, data, documents, {"min_length": 150}, passages=400)
    assert built.texts() == [one, two, long]
    assert built.source["dropped"] == {"duplicate": 1, "too_short": 1}
    assert query(built, "SELECT max(copies) FROM documents") == [(2,)]


def test_a_text_that_repeats_itself_keeps_its_start(store, data):
    (found,) = cut(store, data, [" ".join([words(1, 40)] * 50)]).texts()
    assert found == words(1, 40)
    assert len(cut(f"{store}-2", data, ["ab " * 50_000]).texts()[0]) < 2 * LIMIT


def test_chinese_is_cut_between_sentences(store, data):
    def sentences(seed, count):
        rng = random.Random(seed)
        return "".join(
            "".join(map(chr, rng.sample(range(0x4E00, 0x9000), 12))) + "。" for _ in range(count)
        )

    documents = [sentences(n, 3) + sentences(0, 9) + sentences(n + 9, 3) for n in (1, 2)]
    assert cut(store, data, documents).texts() == [documents[0], sentences(2, 3) + sentences(11, 3)]


@pytest.mark.parametrize("dedup", [{"passages": LIMIT}, {"lines": 2}])
def test_held_out_text_is_never_cut_and_train_loses_its_copy(store, data, dedup):
    train, *held = (f"{words(n, 20)}\n{words(0, 60)}" for n in (1, 2, 3))
    write(data, {"a.jsonl": jsonl([train]), "b.jsonl": jsonl(held)})
    sources = [data / "a.jsonl", {"path": str(data / "b.jsonl"), "split": "validation"}]
    built = build(
        store, sources, dedup=dedup | {"within": "source"} if "passages" in dedup else dedup
    )
    assert (built.texts(), built.texts("validation")) == ([words(1, 20)], held)


def test_within_and_references_apply_to_passages(store, data, many_groups):
    shared, known = words("s", 60), words("k", 60)
    files = {
        name: [
            f"{words(name + str(n), 400)} {shared} {words(name, 9 + n)[::-1]} {known}"
            for n in range(6)
        ]
        for name in "ab"
    }
    write(data, {f"{n}.jsonl": jsonl(own) for n, own in (files | {"r": [known]}).items()})
    sources = [
        data / "a.jsonl",
        data / "b.jsonl",
        {"path": str(data / "r.jsonl"), "reference": True},
    ]
    found = build(store, sources, dedup={"passages": LIMIT, "within": "source"}).texts()
    assert [shared in text for text in found] == [True, *[False] * 5] * 2
    assert not any(known[:50] in text for text in found)


def test_lines_go_from_every_document_once_enough_have_them(store, data, many_groups):
    def page(n):
        rare = "Twice, and then twice.\n" * 5 * (n < 2)
        top = f"  Accept all cookies\r\n{words(n, 300)}\n\n* * *\n\n"
        return f"{top}Share this\n{rare}Page {n}\nShare this"

    built = cut(store, data, [*map(page, range(20)), "Share this\nAccept all cookies"], lines=3)
    assert built.texts() == [
        f"{words(n, 300)}\n\n* * *\n\n" + "Twice, and then twice.\n" * 5 * (n < 2) + f"Page {n}"
        for n in range(20)
    ]
    assert built.source["dropped"] == {"dedup.lines": 1}
    assert built.source["steps"][0]["documents_changed"] == 20


LICENCE = "".join(f"# {words(n, 9)}\n" for n in range(9))
PROGRAMS = {
    "c": "#include <stdio.h>\n\nint f%d(void)\n{\n\treturn 0;\n}\n",
    "py": "import os\n\n\ndef f%d():\n    if os.name:\n        pass\n    return None\n",
    "docstrings": 'import os\n\n"""%d\n' + "It says what the module is for\n" * 30 + '"""\n',
    "rb": "class A%d\n  def run\n    puts name\n  end\nend\n",
}


@pytest.mark.parametrize("language", PROGRAMS)
def test_code_is_not_cut_unless_that_is_asked_for(store, data, language):
    files = [LICENCE + PROGRAMS[language] % n + f"# {words(-n, 9)}\n" for n in range(20, 25)]
    assert cut(store, data, files, lines=2, passages=LIMIT).texts() == files
    assert LICENCE not in cut(store, data, files, passages=LIMIT, cut_code=True).texts()[1]


def test_a_source_of_code_or_of_chats_is_not_cut(store, data):
    files = [f"{words(0, 60)}\n{words(n, 20)}" for n in (1, 2)]
    chats = [
        {"messages": [{"role": "user", "content": t}, {"role": "assistant", "content": t}]}
        for t in files
    ]
    write(data, {"code/a.md": files[0], "code/b.md": files[1], "chats.jsonl": jsonl(chats)})
    sources = [
        {"path": str(data / "code"), "format": "code"},
        {"path": str(data / "chats.jsonl"), "chat": True},
    ]
    found = build(store, sources, dedup={"lines": 2, "passages": LIMIT}).texts()
    assert found[:2] == files
    assert [text.count(own) for text, own in zip(found[2:], files, strict=True)] == [2, 2]


@pytest.mark.parametrize(
    "block",
    [
        "| Name | Size |\n|---|---|\n"
        + "".join(f"| {words(n, 3)} | {n} |\n" for n in range(20))
        + "| z | %d |",
        "```\n" + "".join(f"{words(n, 5)}\n\n" for n in range(20)) + "print(%d)\n```",
    ],
)
def test_a_table_or_a_fence_in_prose_is_not_broken(store, data, block):
    documents = [f"{words(-n, 9)[::-1]}\n{words('p', 60)}\n{block % n}\nEnd {n}" for n in (30, 31)]
    found = cut(store, data, documents, passages=LIMIT).texts()
    assert found[1] == f"{words(-31, 9)[::-1]}\n{block % 31}\nEnd 31"
    assert block % 30 in cut(store, data, documents, lines=2).texts()[0]


def test_a_new_file_is_the_only_one_to_be_hashed(store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.corpus.JOB_BYTES", 100)
    hashed, run = [], repeats.HashJob.run
    monkeypatch.setattr(repeats.HashJob, "run", lambda job, s: hashed.append(job) or run(job, s))
    monkeypatch.setattr(repeats.HashJob, "result_type", classmethod(lambda cls: repeats.Blob))
    first = [f"{words(n, 20)} {words(0, 60)}" for n in (1, 2)]
    build(store, write(data, {"a.jsonl": jsonl(first)}), dedup={"passages": LIMIT, "lines": 9})
    hashed.clear()
    write(data, {"b.jsonl": jsonl([first[0], words(3, 20), words(4, 20)])})
    build(store, data, dedup={"passages": LIMIT, "lines": 5})
    assert [job.block.documents for job in hashed] == [3, 3]


def test_preview_shows_what_repeats_in_the_sample(data):
    documents = [f"{words(n, 20)}\nShare this\n{words(0, 60)}{' x' * n}" for n in (1, 2, 3)]
    path = write(data, {"a.jsonl": jsonl([*documents, "Share this"])})
    recipe = {"name": "a", "sources": [str(path)], "dedup": {"lines": 4, "passages": LIMIT}}
    shown, sampled = preview(load_recipe(recipe), 10)
    lines, passages = shown.sources[0].steps
    assert (lines.dropped, lines.documents_changed, passages.documents_changed) == (
        {"dedup.lines": 1},
        3,
        2,
    )
    assert passages.examples[0].changed_to
    assert [d.text for d in sampled if not d.reason][1] == f"{words(2, 20)}\nx"


@pytest.mark.parametrize(
    "dedup",
    [
        {"lines": 1},
        {"passages": 10},
        {"passages": True},
        {"cut_code": True},
        {"keep": {}},
        {"within": "site"},
        {"keep": {"highest": "date"}},
    ],
)
def test_a_bad_setting_is_refused_before_any_work(dedup):
    with pytest.raises(tokenmill.UsageError, match="dedup"):
        load_recipe({"name": "a", "sources": ["a"], "dedup": dedup})


@pytest.mark.parametrize("seed", range(20))
def test_every_run_of_windows_has_a_kept_one_that_its_copy_has_too(seed):
    rng = random.Random(seed)
    length, letters = rng.choice([50, 200, 3000]), rng.choice([b"a", b"ab", bytes(range(128))])
    size, run = length + length // 5 - 1, length // 5
    text = bytes(rng.choices(letters, k=rng.choice([size, 70_000, (1 << 15) + length + seed])))
    for start in {0, len(text) - size, *(min(len(text) - size, 32_700 + 7 * n) for n in range(12))}:
        data = np.frombuffer(text + text[start : start + size], np.uint8)
        offsets = np.array([0, len(text), len(data)])
        hashes, places = kept_windows(data, offsets, np.zeros(2, bool), length, run)
        is_within = (start <= places) & (places < start + run)
        assert hashes[-1] in hashes[is_within] and (np.diff(places) > 0).all()
