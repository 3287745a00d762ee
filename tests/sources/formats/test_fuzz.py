"""The readers give valid documents or a clear error, whatever they are fed."""

import contextlib
import io

import pytest
from hypothesis import strategies as st

from support import corpora
from support.fuzzing import damaged
from tokenmill import InputError
from tokenmill.sources.formats.stream import ByteStream, split_at, without_crlf
from tokenmill.sources.reading import DocumentReader
from tokenmill.sources.records import DocumentSettings

ROWS = ["one", 'two, "é"\n', "three"]
FILES = {
    "a.json": corpora.json_array(ROWS, 1),
    "a.jsonl": corpora.jsonl(ROWS),
    "a.csv": corpora.delimited(ROWS),
    "a.txt": "".join(ROWS).encode("utf-16"),
    "a.parquet": corpora.parquet(ROWS),
    "a.arrow": corpora.arrow(ROWS),
    "a.tar": corpora.tar({"a.jsonl": corpora.jsonl(ROWS)})[:2048],
    "a.zip": corpora.zipped({"a.jsonl": corpora.jsonl(ROWS)}),
} | {
    f"a.jsonl{suffix}": compress(corpora.jsonl(ROWS))
    for suffix, compress in corpora.COMPRESSIONS.items()
}


WITH_CHECKSUMS = ["a.zip", "a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz"]


def records(name, content):
    """The text of each record, or None where it is accounted for as dropped."""
    stream, reader = (
        ByteStream.from_file(io.BytesIO(content)),
        DocumentReader(DocumentSettings(), True),
    )
    for batch in reader.batches(reader.read(stream, name, name, len(content), 0)):
        for row in batch.to_pylist():
            assert row["record"] >= 1
            yield None if row["dropped"] else row["text"].decode()


def test_text_is_split_alike_wherever_its_chunks_end(fuzz):
    @fuzz
    def _(data):
        texts = data.draw(st.lists(st.text("ab\r\n", min_size=1, max_size=6)))
        separator = data.draw(st.text("ab\n", min_size=1, max_size=4)).encode()
        wanted = "".join(texts).replace("\r\n", "\n").encode().split(separator)
        assert list(split_at(without_crlf(map(str.encode, texts)), separator)) == wanted


def test_a_damaged_file_loses_no_document_unnoticed(fuzz):
    for name, content in FILES.items():
        assert "".join(records(name, content)) == "".join(ROWS)

    @fuzz
    def _(data):
        name = data.draw(st.sampled_from(list(FILES)))
        content = damaged(data, FILES[name])
        try:
            found = list(records(name, content))
        except InputError:
            return
        assert all(text is None or text.strip() for text in found)
        if name == "a.jsonl":
            lines = zip(ROWS, FILES[name].splitlines(), strict=True)
            assert {row for row, line in lines if line in content.split(b"\n")} <= set(found)
        elif name in WITH_CHECKSUMS and None not in found:
            assert found == ROWS
        elif name in ("a.parquet", "a.arrow"):
            assert len(found) == len(ROWS)


@pytest.mark.parametrize("name", [*WITH_CHECKSUMS, "a.parquet", "a.arrow", "a.json", "a.tar"])
def test_a_file_that_is_cut_off_anywhere_is_refused_or_whole(name):
    for size in range(1, len(FILES[name]), 1 + len(FILES[name]) // 300):
        with contextlib.suppress(InputError):
            found = list(records(name, FILES[name][:size]))
            assert None in found or found == ROWS, size
