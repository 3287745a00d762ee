"""The user's own function as a step."""

import datetime
import importlib.metadata
import json
import sys
from pathlib import Path

import pytest

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, parquet, write
from tokenmill import InputError, UsageError
from tokenmill.steps.python.dependencies import imports_of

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
            r"a.jsonl, line 3: step 1, python:tidy: it raised ZeroDivisionError at .*clean.py, "
            r'line 2, in "return 1 / ',
        ),
        ("pass", "line 1: step 1, python:tidy: it returned None. Return True, False or the new"),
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


def test_the_order_of_args_is_seen_and_only_their_hash_is_published(tidied, store):
    code = "def tidy(document, **args):\n    return document.text + ''.join(args)"
    assert tidied(code, args={"x": "sk-secret", "y": 1}).texts()[0] == "axy"
    built = tidied(code, args={"y": 1, "x": "sk-secret"})
    assert built.texts()[0] == "ayx"
    published = [file for file in Path(store, "datasets").rglob("*") if file.is_file()]
    assert not any(b"sk-secret" in file.read_bytes() for file in published)


@pytest.mark.parametrize(
    "code",
    [
        "WORD = open('word.txt').read()\ndef tidy(document, least):\n    return WORD",
        "import functools, pathlib\n"
        "read = functools.cache(lambda: pathlib.Path(__file__).with_name('word.txt').read_text())\n"
        "def tidy(document, least):\n    return read()",
    ],
)
def test_a_file_that_it_reads_must_be_listed_and_is_then_seen(tidied, tmp_path, code):
    write(tmp_path, {"word.txt": "one"})
    for _ in range(2):
        with pytest.raises(UsageError, match=r"it reads \S*word.txt.*`files: "):
            tidied(code)
    assert tidied(code, files={"word": "word.txt"}).texts()[0] == "one"
    write(tmp_path, {"word.txt": "two"})
    assert tidied(code, files={"word": "word.txt"}).texts()[0] == "two"


def test_a_listed_file_or_folder_reaches_the_function_as_a_copy(tidied, tmp_path):
    write(tmp_path, {"word.txt": "one", "more/deep/word.txt": "two", "more/empty": ""})
    code = (
        "def tidy(document, least, word, more):\n"
        "    return open(word).read() + open(more + '/deep/word.txt').read() + word[-4:]"
    )
    files = {"word": "word.txt", "more": "more"}
    built = tidied(code, files=files)
    assert built.texts()[0] == "onetwo.txt"
    assert str(tmp_path) not in json.dumps(built.manifest)
    assert "extract" not in tidied(code, files=files).ran
    write(tmp_path, {"more/deep/word.txt": "six"})
    assert tidied(code, files=files).texts()[0] == "onesix.txt"
    with pytest.raises(UsageError, match=r"there is no file at \S*gone"):
        tidied(code, files=files | {"more": "gone"})


def test_a_file_that_a_compiled_library_reads_must_be_listed(tidied, tmp_path):
    write(tmp_path, {"ranks.parquet": parquet([{"rank": 1}])})
    code = "import pyarrow.parquet as pq\nRANKS = pq.read_table('ranks.parquet')\n" + TIDY
    with pytest.raises(UsageError, match=r"it reads \S*ranks.parquet"):
        tidied(code)


def test_what_it_writes_and_what_libraries_read_need_no_listing(tidied):
    code = (
        "def tidy(document, least):\n    import mimetypes, yaml, zoneinfo\n"
        "    mimetypes.init()\n    print(1, file=open('log.txt', 'a'))\n"
        "    open('log.txt').read()\n    return True"
    )
    assert tidied(code).texts() == ["a", "aaa", "bbb"]


@pytest.mark.parametrize(
    "code",
    [
        "import outer_module\ndef tidy(document, least):\n    return outer_module.WORD",
        "def tidy(document, least):\n    from outer_module import WORD\n    return WORD",
    ],
)
def test_a_change_to_a_module_that_it_imports_is_seen(tidied, tmp_path, monkeypatch, code):
    site = tmp_path / "site"
    write(site, {"outer_module.py": "from inner_package.words import WORD"})
    write(site, {"inner_package/__init__.py": ""})
    monkeypatch.syspath_prepend(site)
    for name in ("outer_module", "inner_package", "inner_package.words"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    for word in ("one", "two"):
        write(site, {"inner_package/words.py": f"WORD = {word!r}"})
        assert tidied(code).texts()[0] == word


def test_an_installed_package_counts_by_its_version():
    states = imports_of(b"import json, yaml.loader, tokenmill", None, "").states
    assert states == {"yaml": f"PyYAML {importlib.metadata.version('pyyaml')}"}
