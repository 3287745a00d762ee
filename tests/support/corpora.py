"""Made-up text, and the containers that corpora come in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill import storage
from tokenmill.sources.formats.archives import zstd

_SYLLABLES = [
    first + second for first in "bdfgklmnprstvz" for second in ("a", "e", "i", "o", "u", "ü", "an")
]
_ODD_WORDS = [
    "it's",
    "42",
    "1999",
    "東京",
    "🙂",
    "\n",
    "\n\n  ",
    "x_y",
    "<eos>",
    "<|endoftext|>",
    "—",
]
WORDS = [
    "".join(random.Random(n).choices(_SYLLABLES, k=1 + n % 3)) for n in range(1500)
] + _ODD_WORDS

COMPRESSIONS = {
    "": lambda data: data,
    ".gz": lambda data: gzip.compress(data, mtime=0),
    ".zst": zstd.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


def texts(count, seed=0, words=60):
    """Distinct documents of about this many words."""
    rng = random.Random(seed)
    return [
        f"Text {seed}-{number}: " + " ".join(rng.choices(WORDS, k=rng.randint(1, 2 * words))) + "."
        for number in range(count)
    ]


def _records(rows):
    return [row if isinstance(row, dict) else {"text": row} for row in rows]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in _records(rows)).encode()


def json_array(rows, indent=None):
    return json.dumps(_records(rows), indent=indent).encode()


def _table(rows):
    return rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(_records(rows))


def parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(_table(rows), sink, **options)
    return sink.getvalue()


def arrow(rows, new=pa.ipc.new_stream):
    sink, table = io.BytesIO(), _table(rows)
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


def delimited(rows, delimiter=","):
    sink = io.StringIO()
    csv.writer(sink, delimiter=delimiter).writerows([("id", "text"), *enumerate(rows)])
    return sink.getvalue().encode()


def tar(members):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return sink.getvalue()


def zipped(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return sink.getvalue()


TWO = ['Grüße, "friend"', "second; 東京\nline"]
CONTAINERS = {
    "a.jsonl": jsonl,
    "a.json": json_array,
    "pretty.json": lambda rows: json_array(rows, 2),
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": lambda rows: arrow(rows, pa.ipc.new_file),
    "a.csv": delimited,
    "a.tsv": lambda rows: delimited(rows, "\t"),
    "a.tar": lambda rows: tar(
        {"x/1.parquet": parquet(rows[:1]), "x/2.jsonl.gz": gzip.compress(jsonl(rows[1:]))}
    ),
    "a.zip": lambda rows: zipped({"2.jsonl": jsonl(rows[1:]), "1.parquet": parquet(rows[:1])}),
}


def write(folder, files):
    """To a folder or to S3. Returns the folder."""
    for name, data in files.items():
        storage.write(
            f"{folder}/{name}", data.encode() if isinstance(data, str) else data, durable=False
        )
    return str(folder)
