"""A Prefect database that is damaged or read-only gives one line with the remedy."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from prefect import settings

from support.corpora import jsonl, texts, write
from support.processes import free_port
from tokenmill import StorageError


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "home" / "prefect.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("CREATE TABLE notes AS SELECT zeroblob(20000) AS note")
    url = {settings.PREFECT_API_DATABASE_CONNECTION_URL: f"sqlite+aiosqlite:///{path}"}
    with settings.temporary_settings(url):
        yield path


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def make_read_only(path):
    """Gives the file a newer write version, with which SQLite lets even root only read it."""
    overwrite(path, 18, b"\3")


def run(tmp_path, *arguments):
    write(tmp_path, {"a.jsonl": jsonl(texts(20))})
    environment = os.environ | {"PREFECT_HOME": str(tmp_path / "home")}
    return subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (lambda path: path.write_text("not a database" * 100), "is damaged"),
        (lambda path: os.truncate(path, 9000), "is damaged"),
        (lambda path: overwrite(path, 4096, b"\xff" * 4096), "is damaged"),
        (make_read_only, "cannot be written"),
        (lambda path: path.unlink() or path.mkdir(), "cannot be written"),
        (lambda path: path.unlink() or path.parent.rmdir() or path.parent.touch(), "cannot be"),
    ],
    ids=["text", "truncated", "one page", "read-only", "a folder", "home is a file"],
)
def test_an_unusable_database_is_refused(database, harm, problem):
    harm(database)
    with pytest.raises(StorageError, match=f"{database} {problem}.*PREFECT_HOME"):
        check_database()


def test_a_sound_database_passes_unchanged_even_while_another_server_writes(database):
    before = database.read_bytes()
    check_database(thorough=True)
    assert database.read_bytes() == before
    with closing(sqlite3.connect(database, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        check_database()


def test_a_running_server_is_not_stopped_for_a_fault_that_may_pass(database):
    check_server_log("sqlite3.OperationalError: database is locked")
    check_server_log(full := "sqlite3.OperationalError: database or disk is full", True)
    with pytest.raises(StorageError, match="cannot be written: database or disk is full"):
        check_server_log(full)


@pytest.mark.parametrize("command", ["build", "serve"])
@pytest.mark.parametrize("found_by", ["the check", "the server"])
def test_the_commands_give_one_line(database, tmp_path, command, found_by):
    if found_by == "the check":
        make_read_only(database)
    else:
        with closing(sqlite3.connect(database, isolation_level=None)) as connection:
            connection.execute("CREATE TABLE alembic_version AS SELECT 'ffff' AS version_num")
    arguments = ["a.jsonl"] if command == "build" else ["--port", str(free_port())]
    done = run(tmp_path, "-m", "tokenmill", command, *arguments)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"Error: Prefect's database {database} ")
    assert "PREFECT_HOME" in line


DAMAGE_AFTER_START = """
import sqlite3
from tokenmill.cli import build, main
from tokenmill.service import embedded

build.configure_prefect(verbose=False)
with embedded.prefect_api():
    sqlite3.connect("home/prefect.db", isolation_level=None).execute("DROP TABLE flow_run_state")
main()
"""


def test_damage_after_the_start_gives_one_line(tmp_path):
    done = run(tmp_path, "-c", DAMAGE_AFTER_START, "build", "a.jsonl")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "prefect.db is damaged: no such table" in line
