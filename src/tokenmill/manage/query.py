"""Runs SQL on the table `documents`. The database can open that table's files and nothing else."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import duckdb

from tokenmill import storage
from tokenmill.dataset.manifest import Manifest
from tokenmill.errors import UsageError
from tokenmill.manage.work_files import DocumentTable, StoredTables, stored_tables
from tokenmill.parallel import available_cores, prefetch_map
from tokenmill.storage import urls

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
}
_ROWS_AT_ONCE = 2048
_FIRST = "source, split, document, id, sha256, bytes, tokens, dropped"


class Version(NamedTuple):
    folder: str
    manifest: Manifest


class Database(NamedTuple):
    """Has a view for each version that it was opened with, and two with more columns.

    NAME_origins has those that start with `origin:`. NAME_rows has them as they are stored, with
    the number of each row's file and its place there.
    """

    connection: duckdb.DuckDBPyConnection
    lacks_dropped: list[str]  # These versions have only their published documents.
    paths: dict[str, list[str]]  # The files of each.

    def select(self, sql: str) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
        """Runs one query, and returns the names of its columns and its rows."""
        with _explaining():
            statements = self.connection.extract_statements(sql)
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise UsageError("Give one query that only reads, as in: SELECT * FROM documents")
            result = self.connection.execute(sql)

        def rows() -> Iterator[tuple[Any, ...]]:
            with _explaining():
                while some := result.fetchmany(_ROWS_AT_ONCE):
                    yield from some

        return [column[0] for column in result.description or ()], rows()


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except duckdb.PermissionException:
        raise UsageError("A query can read the table `documents`, and no file.") from None
    except (duckdb.Error, UnicodeError, TypeError) as error:
        cause = str(error).strip()
        raise UsageError(f"{cause}\n`DESCRIBE documents` lists the columns.") from None


@contextmanager
def open_database(
    versions: Mapping[str, Version], hashed: bool = True, memory_limit: str | None = None
) -> Iterator[Database]:
    """Without `hashed`, a version that has no stored table is not decoded for hashes and sizes."""
    with tempfile.TemporaryDirectory(prefix="tokenmill-query-") as scratch:
        settings: dict[str, Any] = {
            "threads": available_cores(),
            "temp_directory": f"{scratch}/spilled",
        } | ({"memory_limit": memory_limit} if memory_limit else {})
        with duckdb.connect(config=_SETTINGS | settings) as connection:
            database, allowed = Database(connection, [], {}), list[str]()
            for name, version in versions.items():
                os.mkdir(folder := f"{scratch}/{name}")
                if stored := stored_tables(*version):
                    firsts = _place_stored(stored, folder)
                else:
                    firsts = _place_worked_out(version, folder, hashed)
                    database.lacks_dropped.append(name)
                paths = [f"{folder}/{number}.parquet" for number in range(len(firsts))]
                database.paths[name] = paths
                with _explaining():
                    _create_views(connection, name, paths, firsts)
                allowed += [*paths, *map(os.path.realpath, paths)]
            connection.execute(f"SET allowed_paths = {_list(allowed)}")
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET enable_external_access = false; SET lock_configuration = true")
            yield database


def _place_stored(stored: StoredTables, folder: str) -> list[int]:
    """Gives the files names in which DuckDB finds no wildcard. Remote ones are downloaded."""
    store = stored.store

    def place(numbered: tuple[int, DocumentTable]) -> int:
        path, table = f"{folder}/{numbered[0]}.parquet", numbered[1]
        if urls.is_local(store.url):
            os.symlink(store.url_of(table.file.path), path)
        else:
            storage.write(path, store.get(table.file), durable=False)
        return table.first_document

    with stored.reading():
        return list(prefetch_map(place, enumerate(stored.tables), store.io_concurrency))


def _place_worked_out(version: Version, folder: str, hashed: bool) -> list[int]:
    import pyarrow.parquet as pq

    from tokenmill.manage.documents import GROUP_ROWS, VersionDocuments

    documents, firsts = VersionDocuments(*version), list[int]()
    for stream in documents.streams():
        for number, first in enumerate(stream.document_starts[:-1]):
            table = documents.worked_out(stream, number, hashed)
            pq.write_table(table, f"{folder}/{len(firsts)}.parquet", row_group_size=GROUP_ROWS)
            firsts.append(first)
    return firsts


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _list(texts: list[str]) -> str:
    return "[" + ", ".join("'" + text.replace("'", "''") + "'" for text in texts) + "]"


def _create_views(
    connection: duckdb.DuckDBPyConnection, name: str, paths: list[str], firsts: list[int]
) -> None:
    files = f"read_parquet({_list(paths)}, union_by_name = true, hive_partitioning = false)"
    connection.execute(
        f"""CREATE VIEW {name}_rows AS SELECT *, file_index AS "origin:table",
        file_row_number AS "origin:place" FROM {files};
        CREATE VIEW {name}_origins AS SELECT * REPLACE (lower(hex(sha256)) AS sha256),
        {firsts}["origin:table"::BIGINT + 1] + "origin:number" AS document FROM {name}_rows"""
    )
    names = [row[0] for row in connection.execute(f"DESCRIBE {name}_origins").fetchall()]
    own = (n for n in names if not n.startswith("origin:") and n not in _FIRST.split(", "))
    attributes = "".join(f", {identifier(column)}" for column in sorted(own))
    connection.execute(f"CREATE VIEW {name} AS SELECT {_FIRST}{attributes} FROM {name}_origins")
