"""Finds out whether Prefect's SQLite database is damaged or cannot be written, and says so."""

import os
import re
import sqlite3
import tempfile
from contextlib import closing

from tokenmill.errors import StorageError

# A start reads all of a database up to this size. A larger one is read only after a failure.
_MOST_BYTES_CHECKED_AT_START = 100 * 10**6
_DAMAGED = (
    "database disk image is malformed|file is not a database|malformed database schema"
    "|unsupported file format|no such table|no such column|table \\w+ has no column"
    "|table \\w+ already exists"
)
_READ_ONLY = "attempt to write a readonly database"
_MAY_PASS = "unable to open database file|disk I/O error|database or disk is full"
_UNKNOWN_REVISION = "Can't locate revision"


class PrefectDatabaseError(StorageError):
    """Prefect's database is damaged or cannot be written."""


def check_database(thorough: bool = False) -> None:
    """Raises StorageError if a server could not use the database. It changes nothing in it."""
    if (path := _database_path()) is None:
        return
    try:
        if os.path.exists(path):
            _check_file(path, thorough)
        else:
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=os.path.dirname(path)).close()
    except OSError as error:
        raise _unwritable_error(path, error.strerror or str(error)) from None
    except sqlite3.Error as error:
        # Any other error, such as a lock that another server holds, says nothing against the file.
        if re.match(f"{_DAMAGED}|{_READ_ONLY}|{_MAY_PASS}", str(error)):
            raise _database_error(path, str(error)) from None


def _check_file(path: str, thorough: bool) -> None:
    with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as connection:
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
        if thorough or os.path.getsize(path) <= _MOST_BYTES_CHECKED_AT_START:
            check = "integrity_check" if thorough else "quick_check"
            if connection.execute(f"PRAGMA {check}(1)").fetchall() != [("ok",)]:
                raise _database_error(path, "database disk image is malformed")
        connection.execute("BEGIN IMMEDIATE")
        connection.execute("PRAGMA user_version = 0")
        connection.execute("ROLLBACK")


def check_server_log(log: str, only_lasting: bool = False) -> None:
    """Raises StorageError if a server's log shows a fault of the database.

    With `only_lasting`, it ignores faults that may pass by themselves, such as a full disk.
    """
    causes = f"{_DAMAGED}|{_READ_ONLY}" if only_lasting else f"{_DAMAGED}|{_READ_ONLY}|{_MAY_PASS}"
    found = re.search(
        rf"^[ |]*(?:sqlite3|sqlalchemy|alembic)[\w.]+: (?:\(sqlite3\.\w+\) )?"
        rf"((?:{causes}|{_UNKNOWN_REVISION}).*)",
        log,
        re.MULTILINE,
    )
    if found and (path := _database_path()):
        raise _database_error(path, found[1].strip()) from None


def _database_path() -> str | None:
    """Returns the database's file, or None if Prefect is set to use something else."""
    from prefect.settings import get_current_settings

    url = get_current_settings().server.database.connection_url
    found = re.fullmatch(r"sqlite[+\w]*:///([^?]+)", url.get_secret_value() if url else "")
    return os.path.abspath(found[1]) if found and ":memory:" not in found[1] else None


def _database_error(path: str, cause: str) -> StorageError:
    if re.match(f"{_READ_ONLY}|{_MAY_PASS}", cause):
        return _unwritable_error(path, cause)
    problem = "is from another version of Prefect" if _UNKNOWN_REVISION in cause else "is damaged"
    return PrefectDatabaseError(
        f"Prefect's database {path} {problem}: {cause}. Move it and its -wal and -shm files away, "
        "or set PREFECT_HOME to another folder. It holds runs and schedules, and no datasets."
    )


def _unwritable_error(path: str, cause: str) -> StorageError:
    return PrefectDatabaseError(
        f"Prefect's database {path} cannot be written: {cause}. Make it and its folder writable, "
        "with room on the disk, or set PREFECT_HOME to another folder."
    )
