"""Binary data and unknown compression are named, and never decoded as text."""

import lzma
import random
import zlib

import numpy as np
import pyarrow as pa
import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import InputError

LINES = jsonl(texts(20))
PNG = b"\x89PNG\r\n\x1a\n\0\0"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.lz4", pa.compress(LINES, "lz4", asbytes=True), "compressed with LZ4"),
        ("a.jsonl.br", pa.compress(LINES, "brotli", asbytes=True), "compressed with Brotli"),
        ("a", lzma.compress(LINES, lzma.FORMAT_ALONE), "compressed with LZMA"),
        ("a", zlib.compress(LINES, 9), "compressed with zlib"),
        ("a.txt", PNG, "an image"),
        ("a.pdf", b"%PDF-1.4\n1 0 obj", "(a|the) PDF file"),
        ("a.bin", random.Random(0).randbytes(2000), "binary data"),
        ("a.bin", np.arange(100, dtype="<u4").tobytes(), "binary data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("source", [{}, {"encoding": "latin-1"}, {"documents": "line"}], ids=str)
def test_it_is_named_whatever_the_settings(read, name, content, message, source):
    with pytest.raises(InputError, match=message):
        read(name, content, **source)


def test_an_image_among_text_files_can_be_skipped_as_a_bad_record(store, data):
    built = build(store, write(data, {"a.txt": "a", "b.png": PNG}), max_bad_records=1)
    assert (built.texts(), built.source["dropped"]) == (["a"], {"bad": 1})


@pytest.mark.parametrize(
    "text", ["\x1b[1mbold\x1b[0m\n" * 50, "a\0b " + "word " * 9, "xڀ", "b\bb" * 99]
)
def test_text_with_some_control_characters_is_text(read, text):
    assert read("a.txt", text) == [text]
