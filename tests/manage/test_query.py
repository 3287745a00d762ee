"""The table `documents`, and the commands that read it: query, find, diff and the text export."""

import hashlib
import json
import shutil

import pyarrow.parquet as pq
import pytest

from support.building import build
from support.chats import chats
from support.corpora import jsonl, texts, write
from support.scoring import pages, query, scored, size, web

HIGH = {"where": [{"field": "score", "op": ">", "value": 0.5}]}
UPPER = {"replace": {"pattern": "a", "with": "A"}}


def digest(row):
    return hashlib.sha256(row["text"].encode()).hexdigest()


def test_every_record_has_a_row(any_store, data, cli):
    rows = [*pages(), pages()[0] | {"name": "again"}, {"name": "bad", "text": 7}]
    settings = {"holdout": {"validation": 0.2}, "shard_size": "5kB", "max_bad_records": 1}
    built = scored(any_store, data, rows, {"steps": [HIGH]}, dedup=True, steps=[UPPER], **settings)
    found = cli("query", built.folder, "SELECT * FROM documents", "--json").json["rows"]
    own = ["source", "split", "document", "id", "sha256", "bytes", "tokens", "dropped"]
    assert list(found[0]) == [*own, "copies", "domain", "score", "topic", "url"]
    by_id, dataset = {row["id"]: row for row in found}, built.open()
    assert (len(found), by_id["again"]["dropped"], by_id[None]["dropped"]) == (
        202,
        "duplicate",
        "bad",
    )
    for row in pages():
        got = by_id[row["name"]]
        assert (got["sha256"], got["bytes"], got["score"]) == (digest(row), size(row), row["score"])
        if row["score"] > 0.5:
            split = dataset[got["split"]]
            assert split.text(got["document"]) == row["text"].replace("a", "A")
            assert (got["tokens"], got["dropped"]) == (len(split.document(got["document"])), None)
        else:
            assert [got[name] for name in ("split", "document", "tokens", "dropped")] == [
                None
            ] * 3 + ["where"]


def test_what_encoding_drops_and_what_max_bytes_leaves_unread(store, data):
    records = [*chats(3), {"messages": [{"role": "user", "content": "Hi"}]}, *chats(2, 1)]
    write(data, {"chats.jsonl": jsonl(records), "a.jsonl": jsonl(texts(100))})
    sources = [
        {"name": "chats", "path": f"{data}/chats.jsonl", "chat": True},
        {"name": "some", "path": f"{data}/a.jsonl", "max_bytes": 3000},
    ]
    built = build(store, sources)
    counts = query(built, "SELECT source, count(*), count(tokens) FROM documents GROUP BY 1")
    assert sorted(counts) == [
        (own["name"], own["records_read"], own["documents_published"])
        for own in built.manifest["sources"]
    ]
    tokens = query(built, "SELECT tokens FROM documents WHERE dropped IS NULL ORDER BY document")
    assert [count for (count,) in tokens] == list(map(len, built.documents()))


def test_a_copy_has_the_published_rows_and_says_what_it_lacks(store, data, cli, tmp_path):
    built = scored(store, data, source={"steps": [HIGH]}, shard_size="5kB", framing="bos+eos")
    cli("copy", built.folder, copy := tmp_path / "it's a [copy]*")
    sql = "SELECT * FROM documents WHERE dropped IS NULL ORDER BY document"
    ran = cli("query", copy, sql, "--json")
    assert ran.json == cli("query", built.folder, sql, "--json").json
    assert "no dropped document is in the table" in ran.err


def test_a_store_with_an_odd_name_and_types_that_differ_between_sources(tmp_path, data):
    write(
        data,
        {
            "a.jsonl": jsonl([{"text": "a", 'x"y': 1}]),
            "b.jsonl": jsonl([{"text": "b", 'x"y': 0.5}]),
        },
    )
    sources = [{"path": f"{data}/{name}.jsonl", "attributes": ['x"y']} for name in "ab"]
    built = build(tmp_path / "k=v [it's]*", sources)
    assert query(built, 'SELECT "x""y" FROM documents ORDER BY document') == [(1.0,), (0.5,)]
    assert built.open()["train"].attributes().to_pydict() == {'x"y': [1.0, 0.5]}


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM read_text('{secret}')",
        "SELECT * FROM '{secret}'",
        "SELECT * FROM glob('{folder}/*')",
        "SELECT * FROM read_blob('{store}/work/blobs/*')",
        "COPY documents TO '{folder}/out.csv'",
        "ATTACH '{folder}/out.db'",
        "SET enable_external_access = true",
        "SELECT 1; SELECT 2",
        "INSTALL httpfs",
        "SELECT nothing FROM documents",
        "",
    ],
)
def test_a_query_reaches_no_file(shared, cli, tmp_path, sql):
    write(tmp_path, {"secret.csv": "word\nhidden\n"})
    store = shared.folder.rpartition("/datasets")[0]
    sql = sql.format(secret=tmp_path / "secret.csv", folder=tmp_path, store=store)
    ran = cli("query", shared.folder, sql, code=2)
    assert "hidden" not in ran.out + ran.err
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_values_are_printed_as_text_and_as_json(shared, cli):
    sql = (
        r"SELECT e'a\n' || chr(27) AS t, 'nan'::DOUBLE AS n, 1.5 AS d, DATE '2024-01-31' AS d, [1]"
    )
    (row,) = cli("query", shared.folder, f"{sql} AS l", "--json").json["rows"]
    assert row == {"t": "a\n\x1b", "n": None, "d": 1.5, "d_4": "2024-01-31", "l": [1]}
    assert cli("query", shared.folder, sql).out.splitlines()[1].split()[:2] == [r"a\n\x1b", "-"]
    assert cli("query", shared.folder, "FROM documents LIMIT 0", "--json").json == {"rows": []}
    assert "sha256" in cli("query", shared.folder, "DESCRIBE documents").out


def test_find_says_why_a_page_was_dropped_and_takes_a_store(any_store, data, cli):
    rows = pages(30)
    low = next(row for row in rows if row["score"] < 0.5)
    scored(any_store, data, rows, {"id_field": "url"}, name="all")
    cut = scored(any_store, data, rows, {"id_field": "url", "steps": [HIGH]}, name="cut")
    ran = cli("find", cut.folder, "--id", low["url"].replace("https://www.", "http://"))
    assert ran.out == ""
    assert "Dropped as where in version" in ran.err and f"score {low['score']:.4g}" in ran.err
    for wanted in (("--id", low["url"]), ("--text", low["text"][10:60])):
        found = cli("find", any_store, *wanted, "--json").json
        assert [(own["dataset"], own["sha256"]) for own in found["matches"]] == [
            ("all", digest(low))
        ]
        (gone,) = found["dropped"]
        assert (gone["dataset"], gone["dropped"], gone["sha256"]) == ("cut", "where", digest(low))
        assert (gone["record"], gone["attributes"]["score"]) == (rows.index(low) + 1, low["score"])


def test_find_reads_a_shards_table_once_however_many_match(store, data, cli, monkeypatch):
    from tokenmill.corpus.store import Store

    built, reads = scored(store, data, source={"steps": [UPPER]}), []
    monkeypatch.setattr(Store, "get", lambda *given, get=Store.get: reads.append(1) or get(*given))
    matches = cli("find", built.folder, "--text", " ", "--json").json["matches"]
    assert ([own["sha256"] for own in matches], len(reads)) == (list(map(digest, pages())), 1)


def test_diff_says_which_documents_two_datasets_do_not_share(store, data, cli):
    rows = pages(60)
    old = scored(store, data, rows[:50], {"steps": [HIGH]}, name="old")
    steps = [{"where": [{"field": "topic", "op": "!=", "value": "law"}]}, UPPER]
    new = scored(store, data, rows[5:], {"steps": steps}, name="new")
    wanted = {}
    for number, row in enumerate(rows):
        before = "not_read" if number >= 50 else "where" * (row["score"] <= 0.5)
        after = "not_read" if number < 5 else "where" * (row["topic"] == "law")
        if not (before and after) and (before or after or "a" in row["text"]):
            change = (
                ("added", before)
                if before
                else ("removed", after)
                if after
                else ("edited", "steps")
            )
            wanted.setdefault(change, []).append(row["name"])
    found = cli("diff", old.folder, new.folder, "--json").json
    changes = {
        (c["change"], c["reason"]): [d["id"] for d in c["documents"]] for c in found["documents"]
    }
    assert (changes, len(wanted)) == (wanted, 5)
    assert "sources.web.steps" in found["settings"]
    shown = cli("diff", old.folder, new.folder).out
    assert f"removed    {len(wanted['removed', 'where'])} documents, now dropped as where" in shown
    assert "documents  the same" in cli("diff", old.folder, old.folder).out


def exported(folder, split="train"):
    return pq.read_table(sorted(folder.glob(f"data/{split}-*.parquet"))).to_pylist()


def test_the_text_export_has_each_document_once(store, data, cli, tmp_path):
    write(tmp_path, {"b.jsonl": jsonl(texts(20, 3))})
    books = {"name": "books", "path": f"{tmp_path}/b.jsonl", "steps": [{"fim": {"rate": 1}}]}
    sources = [web(data, steps=[HIGH, UPPER], buckets={"score": 2}), books]
    mixture = {"tokens": 1000, "weights": {"web": 1}, "repeat": {"web": {"score": [0, 1]}}}
    built = build(store, sources, mixture=mixture, holdout={"validation": 0.2}, shard_size="5kB")
    cli("export", built.folder, "--format", "text", "--output", tmp_path / "out")
    rows = exported(tmp_path / "out") + exported(tmp_path / "out", "validation")
    kept = [row for row in pages() if row["score"] > 0.5]
    assert {row["text"]: (row["id"], row["source"], row["score"]) for row in rows} == {
        row["text"].replace("a", "A"): (row["name"], "web", row["score"]) for row in kept
    } | dict.fromkeys(texts(20, 3), (None, "books", None))
    assert len(rows) == len(kept) + 20


def test_the_text_is_exact_though_the_tokenizer_loses_some(store, data, cli, tmp_path):
    documents = ["A ﬁne page.", "Another ﬁne page."]
    tokenizer = {"train": {"vocab_size": 300, "normalizer": "nfkc"}}
    built = build(store, write(data, {"a.jsonl": jsonl(documents)}), tokenizer=tokenizer)
    cli("export", built.folder, "--format", "text", "--output", tmp_path / "out")
    assert [row["text"] for row in exported(tmp_path / "out")] == documents
    shutil.rmtree(f"{store}/work")
    ran = cli("export", built.folder, "--format", "text", "--output", tmp_path / "b", code=1)
    assert "do not give back its exact text" in ran.err
    found = cli("query", built.folder, "SELECT sha256, tokens > 0 AS t FROM documents", "--json")
    assert json.loads(found.out)["rows"] == [{"sha256": None, "t": True}] * 2
