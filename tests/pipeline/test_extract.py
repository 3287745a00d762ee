"""A file is read once, and a document is measured once."""

import json
from pathlib import Path

import pytest

from support.building import build, flip, recipe_of
from support.cleaning import article, page, response
from support.corpora import jsonl, parquet, texts, write
from tokenmill import InputError
from tokenmill.display import byte_size
from tokenmill.sources.formats import warc
from tokenmill.steps.models.language import Language
from tokenmill.steps.quality import C4, GopherQuality, GopherRepetition

# Page n has n + 1 sentences of 12 words.
PAGES = [article(number, number + 1) for number in range(12)]


def words(least):
    return {"gopher_quality": {"min_words": least}}


@pytest.fixture
def extracted_pages(monkeypatch):
    """The URL of each page that has been made into text."""
    urls, extract = [], warc.page_record

    def counting(number, found, spec):
        urls.append(found.url)
        return extract(number, found, spec)

    monkeypatch.setattr(warc, "page_record", counting)
    return urls


@pytest.fixture
def measured(monkeypatch):
    """How many documents each step has measured."""
    counts = {}

    def spy_on(step):
        def counting(self, batch, file, measure=step.measure):
            counts[step.name] = counts.get(step.name, 0) + len(batch)
            return measure(self, batch, file)

        monkeypatch.setattr(step, "measure", counting)

    for step in (Language, GopherRepetition, GopherQuality, C4):
        spy_on(step)
    return counts


@pytest.fixture
def crawl(store, data, small_tokenizer):
    records = [response(page(t).encode(), f"https://a.test/{n}") for n, t in enumerate(PAGES)]
    write(data, {f"{n}.warc": b"".join(records[4 * n : 4 * n + 4]) for n in range(3)})

    def run(place=store, **source):
        source = {"name": "web", "path": str(data), **source}
        return build(place, source, tokenizer=small_tokenizer, allow_shrink=True)

    return run


def numbers(built):
    train = built.open()["train"]
    return [int(train.origin(n).member.rpartition("/")[2]) for n in range(train.document_count)]


@pytest.mark.parametrize(
    "change",
    [
        {"name": "renamed"},
        {"where": [{"field": "url", "op": "!=", "value": "https://a.test/3"}]},
        {"id_field": "url"},
        {"steps": [words(60)]},
        {"max_bytes": 2000},
        {"max_bytes": 2000, "steps": [words(60)]},
        {"min_length": 500},
    ],
    ids=str,
)
def test_no_page_is_extracted_again(crawl, extracted_pages, tmp_path, change):
    crawl()
    assert len(extracted_pages) == 12
    changed = crawl(**change)
    assert len(extracted_pages) == 12
    assert changed.version == crawl(tmp_path / "fresh", **change).version


def test_a_step_gets_a_field_that_was_not_read_at_first(crawl, extracted_pages, data):
    code = data.parent / "odd.py"
    code.write_text("def odd(document): return int(document.fields['url'][-1]) % 2 == 1")
    crawl()
    built = crawl(steps=[{"python": {"call": f"{code}:odd", "fields": ["url"]}}])
    assert (numbers(built), len(extracted_pages)) == ([1, 3, 5, 7, 9, 11], 12)


def test_with_max_bytes_reading_goes_on_where_it_stopped(
    crawl, extracted_pages, tmp_path, monkeypatch
):
    monkeypatch.setattr("tokenmill.sources.reading.BATCH_BYTES", 1)
    assert numbers(crawl(max_bytes=300)) == [0, 1]
    assert len(extracted_pages) == 3
    stricter = {"max_bytes": 1100, "steps": [words(50)]}
    assert numbers(built := crawl(**stricter)) == [4, 5]
    assert len(extracted_pages) == len(set(extracted_pages)) < 12
    assert numbers(whole := crawl()) == list(range(12))
    assert len(extracted_pages) == 12
    assert built.version == crawl(tmp_path / "a", **stricter).version
    assert whole.version == crawl(tmp_path / "b").version


def test_with_max_bytes_many_small_files_are_read_once(store, data, small_tokenizer, monkeypatch):
    write(data, {f"{n:03}.txt": article(n, 1 + n % 9) for n in range(150)})
    names = []
    monkeypatch.setattr(
        "tokenmill.sources.formats.text._require_one_document", lambda _, text: names.append(text)
    )
    for least, size in ((12, 9000), (60, 9000), (90, 20_000), (12, 30_000)):
        source = {"path": str(data), "max_bytes": size, "steps": [words(least)]}
        build(store, source, tokenizer=small_tokenizer, allow_shrink=True)
    assert 50 < len(names) == len(set(names)) < 150


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_later_field_lines_up_with_the_rows_of_every_block(
    store, data, tmp_path, small_tokenizer, monkeypatch, name
):
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_ROWS", 7)
    rows = [{"text": f"text {n}" if n % 5 else "", "n": n} for n in range(40)]
    write(data, {name: (jsonl if name == "a.jsonl" else parquet)(rows)})
    build(store, data, tokenizer=small_tokenizer)
    source = {"path": str(data), "where": [{"field": "n", "op": ">", "value": 11}], "id_field": "n"}
    built = build(store, source, tokenizer=small_tokenizer)
    assert built.texts() == [f"text {n}" for n in range(12, 40) if n % 5]
    assert built.open()["train"].origin(3).id == "16"
    assert built.source["dropped"] == {"empty": 5, "filtered": 12}
    assert built.version == build(tmp_path / "fresh", source, tokenizer=small_tokenizer).version


def test_a_record_that_where_rules_out_is_no_bad_record(store, data, small_tokenizer):
    good = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    rows = [
        good | {"ok": True},
        {"messages": 7, "ok": False},
        good | {"backstory": "a b", "ok": False},
    ]
    source = {"path": str(write(data, {"a.jsonl": jsonl(rows)})), "chat": True}
    built = build(store, source | {"where": [{"field": "ok", "value": True}]})
    assert (built.source["documents_published"], built.source["dropped"]) == (1, {"filtered": 2})
    with pytest.raises(InputError, match=r"a.jsonl, line 2: "):
        build(store, source)


def test_a_fault_past_the_end_of_max_bytes_matters_only_once_it_is_reached(store, data):
    lines = jsonl(texts(30))
    source = {"path": str(write(data, {"a.json": b"[" + b",".join(lines.splitlines()) + b", {"}))}
    assert build(store, source | {"max_bytes": 3000}).source["text_bytes_read"] <= 3000
    with pytest.raises(InputError, match="not valid JSON"):
        build(store, source | {"max_bytes": "1MB"})


STEPS = [{"language": {"keep": "en"}}, words(40), "gopher_repetition", {"c4": {"min_sentences": 1}}]


@pytest.mark.parametrize(
    ("number", "step"),
    [
        (0, {"language": {"keep": ["en"], "min_score": 0.3}}),
        (1, words(100)),
        (2, {"gopher_repetition": {"max_top_2_gram": 0.08}}),
        (3, {"c4": {"min_sentences": 8}}),
    ],
)
@pytest.mark.parametrize("limit", [{}, {"max_bytes": "1MB"}])
def test_a_new_limit_measures_nothing_again(crawl, measured, tmp_path, number, step, limit):
    before = crawl(steps=STEPS, **limit)
    measured.clear()
    changed = {"steps": [*STEPS[:number], step, *STEPS[number + 1 :]], **limit}
    built = crawl(**changed)
    assert measured == {}
    assert (numbers(built) != numbers(before)) == (number > 0)
    assert built.version == crawl(tmp_path / "fresh", **changed).version


def test_a_looser_limit_has_later_steps_measure_only_what_it_lets_through(
    crawl, measured, tmp_path
):
    edit = {"replace": {"pattern": "The", "with": "A"}}
    crawl(steps=[words(100), edit, "c4"])
    assert measured == {"gopher_quality": 12, "c4": 4}
    built = crawl(steps=[words(60), edit, "c4"])
    assert measured == {"gopher_quality": 12, "c4": 8}
    assert not any("The" in text for text in built.texts())
    assert built.version == crawl(tmp_path / "fresh", steps=[words(60), edit, "c4"]).version


def test_a_changed_edit_has_later_steps_measure_only_the_texts_that_differ(crawl, measured):
    def erasing(pattern):
        return [{"replace": {"pattern": pattern, "with": "."}}, words(40)]

    assert numbers(crawl(steps=erasing("no such words"))) == list(range(3, 12))
    measured.clear()
    assert numbers(crawl(steps=erasing(r"(?s)\A(?:[^.]*\.){11}.+"))) == list(range(3, 11))
    assert measured == {"gopher_quality": 1}


def test_gc_keeps_the_measures_of_a_version(cli, crawl, measured, store):
    crawl(steps=STEPS)
    cli("gc", store, "--keep", 1, "--grace-days", 0, "--delete")
    measured.clear()
    crawl(steps=[STEPS[0], words(100), *STEPS[2:]])
    assert measured == {}


def test_damaged_edits_are_made_again(crawl, store, tmp_path):
    steps = [{"replace": {"pattern": "The", "with": "A"}}]
    crawl(steps=steps)
    for entry in Path(store).glob("work/extract/*.json"):
        if edits := json.loads(entry.read_bytes())["result"].get("edits"):
            flip(f"{store}/{edits['blob']['path']}", -20)
    built = crawl(steps=[*steps, words(30)])
    assert "started over" in " ".join(built.result.warnings)
    assert built.version == crawl(tmp_path / "fresh", steps=[*steps, words(30)]).version


def test_plan_says_what_is_read_and_what_is_measured(cli, crawl, store, data, small_tokenizer):
    def planned(**source):
        recipe = recipe_of({"name": "web", "path": str(data), **source}, tokenizer=small_tokenizer)
        (data.parent / "r.json").write_text(json.dumps(recipe))
        lines = cli("plan", data.parent / "r.json", "--store", store).out.splitlines()
        return [" ".join(line.split()) for line in lines if line.startswith(("extract", "steps"))]

    size = byte_size(sum(file.stat().st_size for file in data.iterdir()))
    assert planned(steps=["c4"]) == [f"extract 3 files, {size} of web", "steps web: run c4"]
    crawl(steps=["c4"])
    assert planned(steps=["c4"]) == ["extract nothing", "steps web: reuse c4"]
    assert planned(steps=[{"c4": {"min_sentences": 9}}, words(9)]) == [
        "extract nothing",
        "steps web: apply the limits of c4 to stored measures",
        "steps web: run gopher_quality",
    ]
    assert planned(id_field="url")[0] == f'extract only "url" of 3 files, {size} of web'
