"""Attributes come from fields and steps, go with the version, and can be tested by any step."""

import gzip
import json
import shutil
from datetime import datetime

import pytest

import tokenmill
from support.building import build, contents, flip, recipe_of
from support.cleaning import article
from support.corpora import jsonl, parquet, texts, write
from support.scoring import column, pages, query, scored, web
from tokenmill import InputError, UsageError
from tokenmill.recipe.files import load_recipe

GERMAN = "Der Garten liegt still hinter dem alten Haus, und niemand geht mehr hinein."
HIGH = [{"field": "score", "op": ">", "value": 0.5}]


@pytest.mark.parametrize("container", [jsonl, parquet])
def test_fields_are_published_in_the_order_of_the_documents(any_store, data, container):
    rows = pages()
    source = web(data) | {"path": f"{write(data, {'a.data': container(rows)})}/a.data"}
    built = build(any_store, source, holdout={"validation": 0.2}, shard_size="8kB")
    by_text = {row["text"]: row for row in rows}
    for name, split in built.open().items():
        own = [by_text[text] for text in built.texts(name)]
        assert split.attributes().to_pylist() == [
            {"id": row["name"], "domain": row["url"].split("/")[2][4:]}
            | {key: row[key] for key in ("url", "score", "topic")}
            for row in own
        ]


def test_a_split_without_attributes_has_a_row_for_each_document(shared):
    split = shared.open()["train"]
    assert split.attributes().shape == (split.document_count, 0)


def test_types_missing_values_and_other_names(store, data):
    rows = [
        {"text": "a", "n": 1, "m": {"tags": ["x"]}, "source": "s", "url": "HTTP://me:pw@A.test:80"},
        {"text": "b", "n": 2.5, "m": {"tags": None}, "url": "no address"},
        {"text": "c", "m": {"tags": 7}, "url": None},
    ]
    kept = ["n", "m.tags", {"field": "source", "as": "origin"}, "url"]
    built = build(store, {"path": str(write(data, {"a.jsonl": jsonl(rows)})), "attributes": kept})
    assert built.open()["train"].attributes().drop_columns("url").to_pydict() == {
        "domain": ["a.test", None, None],
        "m.tags": ['["x"]', None, "7"],
        "n": [1.0, 2.5, None],
        "origin": ["s", None, None],
    }


def test_times_and_cells_can_be_tested_and_ranked(store, data):
    rows = [{"text": t, "n": n, "at": datetime(2020 + n, 1, 1)} for n, t in enumerate("abcd")]
    lines = ["{text},{n},{at}\n".format(**row) for row in rows]
    write(data, {"a.parquet": parquet(rows), "a.csv": "text,n,at\n" + "".join(lines)})
    steps = [{"where": [{"field": "at", "op": ">", "value": "2020-06-01"}]}]
    for name in ("a.parquet", "a.csv"):
        source = {"path": f"{data}/{name}", "attributes": ["n", "at"], "steps": steps}
        built = build(store, source, steps=[{"top": {"by": "n", "share": 0.6}}], retrain=True)
        assert built.texts() == ["c", "d"]
    assert column(built.open()["train"], "n") == ["2", "3"]


def test_steps_give_theirs_and_the_dropped_stay_private(store, data):
    rows = [article(0), GERMAN, "This is a short one.", article(1)]
    rows = [{"text": text, "url": f"https://a.test/secret{n}"} for n, text in enumerate(rows)]
    steps = [{"language": {"keep": "en"}}, "gopher_quality"]
    source = {"path": str(write(data, {"a.jsonl": jsonl(rows)})), "attributes": ["url"]}
    built = build(store, source | {"steps": steps})
    assert query(built, 'SELECT dropped, language, "gopher_quality.words" FROM documents') == [
        (None, "en", 144),
        (None, "en", 144),
        ("language", "de", None),
        ("gopher_quality:too_few_words", "en", 5),
    ]
    assert min(column(built.open()["train"], "language_score")) > 0.65
    assert column(built.open()["train"], "url") == [rows[0]["url"], rows[3]["url"]]
    assert not any(b"secret1" in data for data in contents(built.folder).values())


@pytest.mark.parametrize("is_the_recipes", [False, True])
def test_redact_covers_attributes_ids_buckets_and_examples(store, data, is_the_recipes):
    rows = [
        {"text": f"{text} Ask ann@mill.test now.", "by": "ann@mill.test", "url": "http://8.8.4.4/"}
        for text in [*texts(3), *texts(1)]
    ]
    source = {"id_field": "by", "attributes": ["by", "url"], "buckets": {"by": "values"}}
    steps = {"steps": [{"redact": {"email": "E", "ip": "I"}}]}
    settings = {"dedup": True} | (steps if is_the_recipes else {})
    built = scored(store, data, rows, source | ({} if is_the_recipes else steps), **settings)
    assert query(built, 'SELECT DISTINCT id, "by", url, domain FROM documents') == [
        ("E", "E", "http://I/", "I")
    ]
    assert built.open()["train"].attributes().to_pylist()[0]["url"] == "http://I/"
    shown = contents(built.folder) | contents(store, "/work/reports")
    assert [name for name, content in shown.items() if b"ann@" in content] == []


def test_they_are_verified_copied_repaired_and_collected(store, data, cli, tmp_path):
    old = scored(store, data)
    built = scored(store, data, source={"attributes": ["score"]})
    path, old_path = (own.shards()[0]["attributes_path"] for own in (built, old))
    cli("copy", built.folder, tmp_path / "copy")
    copied = tokenmill.open_dataset(tmp_path / "copy")["train"]
    assert column(copied, "score") == [row["score"] for row in pages()]
    flip(f"{built.folder}/{path}")
    assert path in cli("verify", built.folder, code=1).out
    with pytest.raises(tokenmill.DatasetError, match="SHA-256"):
        built.open()["train"].attributes()
    scored(store, data, source={"attributes": ["score"]}, repair=True)
    cli("gc", store, "--keep", 1, "--grace-days", 0, "--delete")
    cli("verify", built.folder)
    assert old_path not in contents(built.folder)
    assert query(built, "SELECT count(score) FROM documents") == [(200,)]
    assert scored(store, data, source={"attributes": ["score"]}).ran == {"fetch": 1}


def test_when_and_unless_choose_the_documents_of_a_step(store, data):
    rows = pages()
    edit = {"pattern": "^", "with": "X"}
    scored(store, data, source={"steps": [{"replace": edit}]})  # Its edits are now in the cache.
    is_law = {"field": "topic", "value": "law"}
    steps = [{"replace": edit | {"when": HIGH, "unless": is_law}}]
    assert scored(store, data, source={"steps": steps}).texts() == [
        "X" * (row["score"] > 0.5 and row["topic"] != "law") + row["text"] for row in rows
    ]
    steps = [{"where": {"tests": HIGH, "unless": [is_law]}}]
    built = scored(store, data, source={"steps": steps})
    kept = [row["text"] for row in rows if row["score"] > 0.5 or row["topic"] == "law"]
    assert (built.texts(), built.source["dropped"]) == (kept, {"where": 200 - len(kept)})
    assert "law" not in json.dumps(built.manifest)


def test_the_recipes_steps_see_what_dedup_left_of_each_source(store, data, tmp_path):
    seen = tmp_path / "seen"
    code = f"def f(d):\n    open({str(seen)!r}, 'a').write('x')\n    return d.text.upper()"
    write(tmp_path, {"f.py": code, "books.jsonl": jsonl(texts(5, 1))})
    sources = [web(data, pages(20) * 2), {"name": "books", "path": f"{tmp_path}/books.jsonl"}]
    only_web = [{"field": "source", "value": "web"}]
    steps = [
        {"python": {"call": f"{tmp_path}/f.py:f"}},
        {"where": {"tests": HIGH, "when": only_web}},
    ]
    built = build(store, sources, dedup=True, steps=steps)
    kept = [row["text"] for row in pages(20) if row["score"] > 0.5]
    assert built.texts() == [text.upper() for text in (*kept, *texts(5, 1))]
    assert built.source["dropped"] == {"duplicate": 20, "where": 20 - len(kept)}
    funnel = [(s["name"], s["documents_before"], s["after_dedup"]) for s in built.source["steps"]]
    assert funnel == [("python:f", 20, True), ("where", 20, True)]
    steps[1]["where"]["tests"] = [{"field": "score", "op": ">", "value": 0.1}]
    again = build(store, sources, dedup=True, steps=steps)
    assert len(seen.read_text()) == 25
    assert again.source["documents_published"] == sum(row["score"] > 0.1 for row in pages(20))


def where(field, value=1):
    return {"where": [{"field": field, "op": ">", "value": value}]}


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({"steps": [where("scor")]}, {}, 'needs the attribute "scor".*Did you mean "score"'),
        ({"steps": [where("language_score"), {"language": {"keep": "en"}}]}, {}, "no earlier step"),
        ({}, {"steps": [{"top": {"by": "edu", "share": 0.5}}]}, 'source "web", top needs.*"edu"'),
        ({"steps": [{"c4": {"unless": [{"field": "q", "value": 1}]}}]}, {}, 'attribute "q"'),
        ({"steps": ["c4", where("c4.sentences", "3")]}, {}, "which is a number, with '3'"),
        ({"steps": [where("domain")]}, {}, "which is text, with 1"),
        ({"buckets": {"domain": 5}}, {}, 'needs numbers, and "domain" is text'),
        ({"buckets": {"edu": 5}}, {}, 'buckets needs the attribute "edu"'),
        ({"buckets": {"score": [0.9, 0.2]}}, {}, "must rise"),
        ({"buckets": {"score": 5000}}, {}, "at most 4,096"),
        ({"attributes": ["tokens"]}, {}, "cannot name an attribute.*as: its_tokens"),
        ({"attributes": ["url", "URL"]}, {}, 'two attributes are named "url"'),
        ({"steps": [{"fim": {"when": HIGH}}]}, {}, "takes no `when`"),
        ({}, {"steps": ["fim"]}, "List it in that source"),
        ({}, {"steps": [{"c4": {"when": {"field": "source", "value": "w"}}}]}, "the source 'w'"),
        ({"steps": [{"top": {"by": "score", "share": 0}}]}, {}, "top.share"),
    ],
)
def test_what_can_be_known_is_refused_before_any_work(data, source, settings, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(recipe_of(web(data, **source), **settings))


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ({"attributes": ["scor"]}, {}, 'No record of source "web" has a value for "scor"'),
        ({"steps": [where("topic")]}, {}, r'web.jsonl, line 1: step 1, where: "topic" is'),
        ({}, {"steps": [where("topic")]}, "line 1: the recipe's step 1, where"),
        ({}, {"steps": [{"top": {"by": "topic", "share": 0.5}}]}, '"topic" holds text'),
        ({"steps": ["python", where("rnak")]}, {}, 'Did you mean "rank"'),
        ({}, {"steps": ["python", where("rnak")]}, 'Did you mean "rank"'),
        ({"steps": ["python"], "buckets": {"rnak": "values"}}, {}, 'Did you mean "rank"'),
    ],
)
def test_the_rest_is_refused_once_the_data_shows_it(store, data, source, settings, message):
    write(data.parent, {"f.py": "def f(d):\n    d.attributes['rank'] = 2"})
    python = {"python": {"call": f"{data.parent}/f.py:f"}}
    source, settings = (
        own | {"steps": [python if step == "python" else step for step in own.get("steps", [])]}
        for own in (source, settings)
    )
    with pytest.raises(InputError, match=message):
        scored(store, data, None, source, **settings)


BATCHES = """
import numpy as np

def f(documents):
    for document in documents:
        document.attributes["double"] = np.float64(2 * document.attributes["score"])
        document.attributes["batch"] = len(documents)
    return np.array([document.attributes["topic"] != "law" for document in documents])
"""


def test_python_reads_and_writes_attributes_in_batches(store, data):
    write(data.parent, {"f.py": BATCHES, "g.py": "def g(documents):\n    return [True]"})
    steps = [{"python": {"call": f"{data.parent}/f.py:f", "batch_size": 50}}]
    for rows in (pages(), [row | {"score": 1 - row["score"]} for row in pages()]):
        split = scored(store, data, rows, {"steps": steps}).open()["train"]
        assert column(split, "double") == [2 * r["score"] for r in rows if r["topic"] != "law"]
    assert set(column(split, "batch")) == {50}
    steps = [{"python": {"call": f"{data.parent}/g.py:g", "batch_size": 50}}]
    with pytest.raises(InputError, match="returned 1 result for a batch of 50"):
        scored(store, data, None, {"steps": steps})


def test_python_runs_again_when_an_earlier_step_gives_other_attributes(store, data):
    code = "def f(d, n):\n    d.attributes['a'] = n\n"
    code += "def g(d):\n    d.attributes['b'] = -d.attributes['a']"
    call = f"{write(data.parent, {'f.py': code})}/f.py"
    for number in (1, 2):
        steps = [
            {"python": {"call": f"{call}:f", "args": {"n": number}}},
            {"python": {"call": f"{call}:g"}},
        ]
        built = scored(store, data, pages(5), {"steps": steps})
        assert column(built.open()["train"], "b") == [-number] * 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("d.attributes['a'] = [1]", 'attribute "a" to a list'),
        ("d.attributes['split'] = 1", "cannot name"),
    ],
)
def test_python_cannot_write_what_is_no_attribute(store, data, line, message):
    call = f"{write(data.parent, {'f.py': f'def f(d): {line}'})}/f.py:f"
    with pytest.raises(InputError, match=f"line 1: step 1, python:f: .*{message}"):
        scored(store, data, pages(5), {"steps": [{"python": {"call": call}}]})


def dolma(folder, scores):
    documents = [{"id": n, "text": text} for n, text in enumerate(texts(len(scores)))]
    tagged = [{"id": n, "attributes": {"q__ft__hq": spans}} for n, spans in enumerate(scores)]
    files = {}
    for name, part in (("a", slice(2)), ("b/c", slice(2, None))):
        files[f"documents/{name}.jsonl.gz"] = gzip.compress(jsonl(documents[part]), mtime=0)
        files[f"attributes/tags/{name}.json.gz"] = gzip.compress(jsonl(tagged[part]), mtime=0)
    return {"path": str(write(folder, files)), "attributes": [{"field": "q__ft__hq", "as": "hq"}]}


def test_dolmas_attributes_are_read_beside_its_documents(store, data, cli):
    scores = [[[0, 9, 0.25]], [[0, 10, 1.0], [10, 40, 0.0]], [], [[0, 5, 0.9]]]
    built = build(store, source := dolma(data, scores))
    assert column(built.open()["train"], "hq") == [0.25, 0.25, None, 0.9]
    assert built.result.warnings == []
    assert build(store, source).ran == {}
    source = dolma(data, [[[0, 1, 0.7]], *scores[1:]]) | {"steps": [where("hq", 0.5)]}
    assert build(store, source).texts() == [texts(4)[0], texts(4)[3]]
    write(data.parent, {"r.json": json.dumps(recipe_of(source))})
    assert cli("preview", data.parent / "r.json", "--json").json["sources"][0]["kept"] == 2


def test_dolmas_attributes_must_fit_the_documents(store, data):
    source = dolma(data, [[[0, 1, 0.5]]] * 4)
    lines = [{"id": n, "attributes": {}} for n in (3, 2)]
    write(data, {"attributes/tags/b/c.json.gz": gzip.compress(jsonl(lines))})
    with pytest.raises(InputError, match=r'b/c.jsonl.gz, line 1: it has the id "3", where .* "2"'):
        build(store, source)
    shutil.rmtree(data / "attributes/tags/b")
    with pytest.raises(InputError, match=r"attributes/tags has no file for documents/b/c"):
        build(store, source)


def test_blank_lines_do_not_part_dolmas_attributes_from_their_documents(store, data):
    documents = jsonl([{"id": n, "text": text} for n, text in enumerate("abc")])
    tagged = jsonl([{"id": n, "attributes": {"q__n": [[0, 1, n]]}} for n in range(3)])
    for blanks in ((1, 0), (0, 1)):
        pairs = zip((documents, tagged), blanks, strict=True)
        contents = [content.replace(b"\n", b"\n\n", count) for content, count in pairs]
        write(data, dict(zip(("documents/a.jsonl", "attributes/q/a.jsonl"), contents, strict=True)))
        built = build(store, {"path": f"{data}/documents", "attributes": ["q__n"]})
        assert column(built.open()["train"], "q__n") == [0, 1, 2]


def test_one_odd_value_is_named_and_can_be_spared(store, data):
    rows = [*pages(9), pages(10)[9] | {"score": "n/a", "topic": "odd"}]
    with pytest.raises(InputError, match='line 10: step 1, where: "score" is "n/a"'):
        scored(store, data, rows, {"steps": [{"where": HIGH}]})
    steps = [{"where": [{"field": "topic", "op": "!=", "value": "odd"}]}]
    built = scored(store, data, rows, {"steps": steps, "buckets": {"score": 2}})
    assert sorted(column(built.open()["train"], "score")) == sorted(
        row["score"] for row in rows[:9]
    )
