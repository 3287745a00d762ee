"""The fields of code, and `group`."""

import random
import re

import pytest

import tokenmill
from support.building import build
from support.corpora import jsonl, parquet, tar, write
from support.scoring import column, query
from tokenmill.corpus import blocks, selection
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage.find import Match, find
from tokenmill.manage.verify import verify
from tokenmill.pipeline.preview import preview
from tokenmill.recipe.files import load_recipe
from tokenmill.steps import group

HEADER = "<|file_sep|>{path}\n"
GROUP = {"by": "repository", "header": HEADER}


def program(name):
    return "".join(f"value_{name}_{n} = compute({n})\n" for n in range(4))


def rows(repositories=12, files=5):
    found = [
        {"repository": f"r{r}", "path": f"f{f}.py", "text": program(f"{r}x{f}")}
        for r in range(repositories)
        for f in range(files)
    ]
    random.Random(0).shuffle(found)
    return found


def joined(records):
    documents = {}
    for row in records:
        documents[row["repository"]] = (
            documents.get(row["repository"], "") + HEADER.format(**row) + row["text"]
        )
    return list(documents.values())


def decoded(built, split="train"):
    return built.reference().decode_batch([ids[:-1] for ids in built.documents(split)], False)


def table(data, records=None, **settings):
    return {
        "path": str(write(data, {"a.jsonl": jsonl(records or rows())})),
        "group": GROUP,
    } | settings


@pytest.mark.parametrize(
    ("files", "settings", "wanted"),
    [
        (
            {"one/src/a.py": "a", "two/b.py": "b", "c.py": "c"},
            {},
            [("", "c.py"), ("one", "src/a.py"), ("two", "b.py")],
        ),
        ({"me/one/a.py": "a", "me/one/.git/HEAD": "x"}, {}, [("me/one", "a.py")]),
        ({"src/a.py": "a", ".git/HEAD": "x"}, {}, [("", "src/a.py")]),
        ({"me/one/a.py": "a"}, {"repository_depth": 2}, [("me/one", "a.py")]),
        ({"one.tar": tar({"src/a.py": b"a"})}, {}, [("one", "src/a.py")]),
    ],
)
def test_code_has_a_path_and_a_repository(store, data, files, settings, wanted):
    source = {
        "path": str(write(data, files)),
        "format": "code",
        "attributes": ["repository", "path"],
    }
    train = build(store, source | settings).open()["train"]
    assert list(zip(column(train, "repository"), column(train, "path"), strict=True)) == wanted


def test_a_renamed_file_has_its_new_path(store, data):
    source = {"path": str(write(data, {"r/a.py": "a = 1"})), "format": "code", "group": GROUP}
    assert decoded(build(store, source)) == ["<|file_sep|>a.py\na = 1"]
    (data / "r/a.py").rename(data / "r/b.py")
    assert decoded(build(store, source)) == ["<|file_sep|>b.py\na = 1"]


@pytest.mark.parametrize("form", [jsonl, parquet])
def test_rows_are_joined_wherever_they_lie(store, data, monkeypatch, form):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 600)
    monkeypatch.setattr(selection, "GROUP_DOCUMENTS", 16)
    monkeypatch.setattr(group, "JOB_BYTES", 4000)
    sizes, run = [], group.WriteDocumentsJob._block_of
    monkeypatch.setattr(
        group.WriteDocumentsJob,
        "_block_of",
        lambda job, s, files, *more: sizes.append(len(files)) or run(job, s, files, *more),
    )
    write(data, {"a": form(rows()[:25]), "b": form(rows()[25:])})
    built = build(store, {"path": str(data), "group": GROUP}, shard_size=2000)
    assert decoded(built) == joined(rows())
    assert len(sizes) > 2 and max(sizes) <= 30
    separator = built.reference().token_to_id("<|file_sep|>")
    assert {ids.count(separator) for ids in built.documents()} == {5}
    assert built.source["dropped"] == {"joined": 48}
    assert query(built, "SELECT dropped, count(*) FROM documents GROUP BY 1 ORDER BY 2") == [
        (None, 12),
        ("joined", 48),
    ]
    assert not verify(built.folder, read_manifest(built.result.manifest)).damaged


def test_a_file_that_steps_or_dedup_drop_leaves_its_repository(store, data):
    files = {
        "one/a.py": program(1),
        "one/b.min.js": "a=1;" * 900,
        "two/a.py": program(1),
        "two/b.py": program(2),
    }
    source = {
        "path": str(write(data, files)),
        "format": "code",
        "steps": ["code_quality"],
        "group": GROUP,
    }
    built = build(store, source, dedup=True)
    assert decoded(built) == [f"<|file_sep|>a.py\n{program(1)}", f"<|file_sep|>b.py\n{program(2)}"]
    assert [step["name"] for step in built.source["steps"]] == ["code_quality", "group"]


def test_fim_stays_within_a_file_and_can_be_undone(store, data):
    built = build(store, table(data, steps=[{"fim": {"rate": 1, "spm_rate": 0}}]))
    one = r"<\|fim_prefix\|>([^<]*)<\|fim_suffix\|>([^<]*)<\|fim_middle\|>([^<]*)"
    assert [re.sub(one, r"\1\3\2", text) for text in decoded(built)] == joined(rows())
    assert built.source["counted"] == {"fim:psm": 60}
    versions = [(built.folder, read_manifest(built.result.manifest))]
    for name in (f"3x{file}" for file in range(5)):
        assert sum(isinstance(m, Match) for m in find(versions, program(name), None)) == 1


def test_a_file_or_its_path_cannot_forge_a_separator(store, data):
    records = [{"repository": "r", "path": "<|file_sep|>", "text": "print('<|file_sep|>')"}]
    built = build(store, table(data, records))
    assert built.documents()[0].count(built.reference().token_to_id("<|file_sep|>")) == 1
    assert decoded(built) == joined(records)


def test_a_repository_is_held_out_whole(store, data):
    steps = [{"replace": {"pattern": "compute", "with": "f"}}]
    built = build(store, table(data, rows(40), steps=steps), holdout={"validation": 0.3})
    both = decoded(built) + decoded(built, "validation")
    assert sorted(both) == sorted(text.replace("compute", "f") for text in joined(rows(40)))


def test_a_large_repository_is_divided_between_files(store, data, monkeypatch):
    monkeypatch.setattr(group, "MAX_DOCUMENT_BYTES", 1200)
    found = decoded(build(store, table(data, rows(1, 10))))
    assert [text.count("<|file_sep|>") for text in found] == [3, 3, 3, 1]
    assert ["".join(found)] == joined(rows(1, 10))


def test_prefix_shuffle_nulls_and_no_header(store, data):
    records = [*rows(1, 9), *({"repository": None, "path": "x", "text": t} for t in "ab")]
    first, *alone = decoded(
        build(
            store,
            table(
                data,
                records,
                group={"by": "repository", "prefix": "{repository}:", "shuffle": True},
            ),
        )
    )
    in_order = [row["text"].strip() for row in records[:9]]
    files = first.removeprefix("r0:").strip().split("\n\n")
    assert alone == [":a", ":b"]
    assert sorted(files) == sorted(in_order) and files != in_order


def test_buckets_hold_grouped_documents(store, data):
    source = table(data, attributes=["repository"], buckets={"repository": "values"})
    assert sorted(decoded(build(store, source))) == sorted(joined(rows()))


@pytest.mark.parametrize("is_new_store", [False, True])
def test_a_takedown_of_a_document_holds_for_all_its_files(store, data, tmp_path, is_new_store):
    built = build(store, table(data))
    versions = [(built.folder, read_manifest(built.result.manifest))]
    (match,) = (m for m in find(versions, "value_3x1_0", None) if isinstance(m, Match))
    (listed := tmp_path / "exclude.txt").write_text(match.sha256)
    store = tmp_path / "other" if is_new_store else store
    others = joined(row for row in rows() if row["repository"] != "r3")
    built = build(store, table(data), exclude=str(listed))
    assert decoded(built) == others and not [w for w in built.result.warnings if "exclude" in w]
    more = {"repository": "r3", "path": "new.py", "text": "new = 1"}
    assert decoded(build(store, table(data, [*rows(), more]), exclude=str(listed))) == [
        *others,
        *joined([more]),
    ]


def test_preview_counts_the_documents(data):
    (step,) = preview(load_recipe({"name": "a", "sources": [table(data)]}), 100)[0].sources[0].steps
    assert (step.name, step.documents_before, step.documents_after) == ("group", 60, 12)


def test_what_would_give_wrong_tokens_is_refused(store, data, small_tokenizer):
    with pytest.raises(tokenmill.InputError, match=r"file_sep.*extra_special_tokens"):
        build(store, table(data), tokenizer=small_tokenizer)
    with pytest.raises(tokenmill.InputError, match="where each file ends"):
        build(store, table(data, steps=["fim"], group="repository"))
    with pytest.raises(tokenmill.InputError, match='no field "repo"'):
        build(store, table(data, group="repo"))
