"""The user's own function as a step."""

import datetime
import json

import pytest

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, parquet, write
from tokenmill import InputError, UsageError

TIDY = """\
from dataclasses import dataclass

@dataclass
class Unused:
    name: "str"

def tidy(document, least):
    if len(document.text) < least:
        return False
    return f"{document.fields['url']} {document.text}" if "b" in document.text else True
"""
ROWS = [{"text": text, "url": f"u{n}"} for n, text in enumerate(["a", "aaa", "bbb"])]
STEP = {"call": "clean.py:tidy", "fields": ["url"], "args": {"least": 3}}


@pytest.fixture
def tidied(store, data, tmp_path, monkeypatch, small_tokenizer):
    monkeypatch.chdir(tmp_path)
    write(data, {"a.jsonl": jsonl(ROWS)})

    def run(code=TIDY, **changes):
        write(tmp_path, {"clean.py": code})
        source = {"path": str(data), "steps": [{"python": STEP | changes}]}
        return build(store, source, tokenizer=small_tokenizer, allow_shrink=True)

    return run


def test_it_keeps_drops_and_changes_and_an_edit_is_seen(tidied, tmp_path):
    first = tidied()
    assert (first.texts(), first.source["dropped"]) == (["aaa", "u2 bbb"], {"python:tidy": 1})
    assert str(tmp_path) not in json.dumps(first.manifest)
    assert tidied().ran == {}
    assert tidied(TIDY.replace("} {", "}: {")).texts() == ["aaa", "u2: bbb"]
    assert tidied(args={"least": 1}).texts() == ["a", "aaa", "u2 bbb"]
    assert tidied(version=2).ran["extract"] == 1


def test_it_may_be_in_an_installed_package(tidied, tmp_path, monkeypatch):
    code = "from . import LEAST\ndef tidy(document, least):\n    return len(document.text) > LEAST"
    write(tmp_path / "site", {"mine/__init__.py": "LEAST = 1", "mine/text.py": code})
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert tidied(call="mine.text:tidy").texts() == ["aaa", "bbb"]


def test_fields_are_plain_values_and_its_changes_to_them_do_not_last(tidied, data):
    row = {"text": "a", "url": datetime.datetime(2024, 1, 31), "tags": ["x"]}
    write(data, {"a.jsonl": parquet([row, row])})
    code = (
        "def tidy(document, least):\n    least.append(1)\n    return str([document.fields, least])"
    )
    wanted = "[{'url': '2024-01-31T00:00:00Z', 'tags': ['x']}, [1]]"
    assert tidied(code, fields=["url", "tags"], args={"least": []}).texts() == [wanted] * 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "return 1 / ('b' not in document.text) > 0",
            r"a.jsonl, record 3: step 1, python:tidy: it raised ZeroDivisionError at .*clean.py, "
            r'line 2, in "return 1 / ',
        ),
        ("pass", "record 1: step 1, python:tidy: it returned None. Return True, False or the new"),
        ("return 1", "it returned 1. Return True"),
        ("raise SystemExit(0)", "it raised SystemExit"),
        ("return '\\ud800'", "it leaves text that is not valid UTF-8"),
    ],
)
def test_a_failure_names_the_step_the_record_and_the_line(tidied, body, message):
    with pytest.raises(InputError, match=message):
        tidied(f"def tidy(document, least):\n    {body}\n")


@pytest.mark.parametrize(
    ("code", "changes", "message"),
    [
        ("def tidy(:", {}, r"loading it raised SyntaxError at .*clean.py, line 1"),
        ("\nimport nowhere", {}, r"ModuleNotFoundError at .*clean.py, line 2"),
        (TIDY, {"call": "clean.py:neat"}, 'has no function "neat"'),
        (TIDY, {"call": "other.py:tidy"}, "There is no Python file at"),
        (TIDY, {"call": "no.such:tidy"}, 'no module "no.such"'),
        (TIDY, {"args": {"least": 1, "most": 2}}, "unexpected keyword argument 'most'"),
    ],
)
def test_a_mistake_is_found_before_any_work(tidied, code, changes, message):
    with pytest.raises(UsageError, match=message):
        tidied(code, **changes)


def test_an_allow_list_is_checked_before_the_code_is_loaded(tidied, tmp_path, monkeypatch):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{TIDY}"
    monkeypatch.setenv("TOKENMILL_ALLOW_CODE", f"{tmp_path}/other, js, clean.py")
    for call in ("clean.py:tidy", "other/../clean.py:tidy", "json:dumps"):
        with pytest.raises(UsageError, match="may not run the code in"):
            tidied(code, call=call)
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("TOKENMILL_ALLOW_CODE", str(tmp_path))
    assert tidied(code).texts() == ["aaa", "u2 bbb"]


def test_it_runs_on_processes_from_a_file_beside_the_recipe(tidied, tmp_path, prefect_url, store):
    wanted = tidied().texts()
    recipe = recipe_of({"path": "../data", "steps": [{"python": STEP}]}, name="other")
    write(tmp_path / "recipes", {"r.json": json.dumps(recipe), "clean.py": TIDY})
    (tmp_path / "clean.py").unlink()
    options = {"store": f"{store}-2", "executor": "processes", "workers": 1}
    dataset = tokenmill.open_dataset(tokenmill.build("recipes/r.json", **options).manifest)
    assert dataset.manifest["sources"][0]["text_bytes_read"] == len("".join(wanted))
