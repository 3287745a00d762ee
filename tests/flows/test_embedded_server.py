"""A Prefect database that is damaged or read-only gives one line with the remedy."""

import os
import subprocess
import sys

import pytest

from support.corpora import jsonl, texts, write
from support.processes import free_port


def run(tmp_path, *arguments):
    write(tmp_path, {"a.jsonl": jsonl(texts(20))})
    environment = os.environ | {"PREFECT_HOME": str(tmp_path / "home")}
    return subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("command", ["build", "serve"])
def test_a_damaged_database_ends_with_the_remedy(tmp_path, command):
    write(tmp_path / "home", {"prefect.db": "not a database" * 100})
    arguments = ["a.jsonl"] if command == "build" else ["--port", str(free_port())]
    done = run(tmp_path, "-m", "tokenmill", command, *arguments)
    *log, line = done.stderr.splitlines()
    assert (done.returncode, bool(log)) == (1, command == "serve")
    assert "file is not a database" in done.stderr
    assert line.startswith("Error: ") and f"{tmp_path}/home" in line and "set PREFECT_HOME" in line


DAMAGE_AFTER_START = """
import sqlite3
from tokenmill.cli import build, main
from tokenmill.deployments import embedded

build.configure_prefect(verbose=False)
with embedded.prefect_api():
    sqlite3.connect("home/prefect.db", isolation_level=None).execute("DROP TABLE flow_run_state")
main()
"""


def test_damage_after_the_start_gives_one_line(tmp_path):
    done = run(tmp_path, "-c", DAMAGE_AFTER_START, "build", "a.jsonl")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "no such table" in line and "set PREFECT_HOME" in line
