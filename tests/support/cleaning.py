"""Runs one cleaning step on strings, and makes up text and web archives for the steps."""

import gzip
import random
import re
import tempfile

import numpy as np
import pyarrow as pa

from tokenmill.corpus.batch import ORIGIN, batch_of
from tokenmill.corpus.blocks import put_block
from tokenmill.corpus.store import Store
from tokenmill.corpus.texts import texts_of
from tokenmill.sources.settings import Source
from tokenmill.steps.running import StepRun

_NOUNS = "river garden letter engine market winter teacher harbour window mountain kitchen island"
_VERBS = "follows crosses changes reaches covers surprises protects resembles outlasts borders"
_ADJECTIVES = "quiet narrow golden distant careful ancient modern heavy bright curious patient"


def sentence(rng):
    noun, verb, adjective = (words.split() for words in (_NOUNS, _VERBS, _ADJECTIVES))
    parts = [
        "The",
        adjective,
        noun,
        "of",
        adjective,
        noun,
        verb,
        "the",
        noun,
        "and",
        adjective,
        noun,
    ]
    return " ".join(p if isinstance(p, str) else rng.choice(p) for p in parts) + "."


def article(seed, sentences=12):
    """English that passes every rule on quality."""
    rng = random.Random(seed)
    return "\n".join(sentence(rng) for _ in range(sentences))


def results(entry, documents):
    """For each document, its new text and the reason for which it is dropped, if any."""
    steps = Source(path="a", steps=[entry]).ready_steps(None)
    count = len(documents)
    origins = {
        "file": [0] * count,
        "member": [None] * count,
        "record": range(count),
        "unit": [3] * count,
    }
    columns = {name: pa.array(values, ORIGIN.field(name).type) for name, values in origins.items()}
    batch = batch_of(columns | {"text": texts_of([text.encode() for text in documents])})
    with tempfile.TemporaryDirectory() as folder:
        run = StepRun(Store(folder), put_block(Store(folder), [batch]).block, steps, ["a"])
        texts = [text.decode() for text in run.texts(run.block, np.arange(count)).to_pylist()]
    return list(zip(texts, run.table["dropped"].to_pylist(), strict=True))


def similarity(first, second):
    """The exact share of their runs of five words that two texts have in common."""
    runs = []
    for text in (first, second):
        words = re.findall(r"\w+", text.lower())
        runs.append({tuple(words[at : at + 5]) for at in range(max(1, len(words) - 4))})
    return len(runs[0] & runs[1]) / len(runs[0] | runs[1])


def warc_record(kind, content, url="https://a.test/", content_type="text/plain", more=""):
    head = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\n{more}"
        f"Content-Type: {content_type}\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content + b"\r\n\r\n"


def response(body, url="https://a.test/", status=200, headers="Content-Type: text/html\r\n"):
    content = f"HTTP/1.1 {status} X\r\n{headers}\r\n".encode() + body
    return warc_record("response", content, url, "application/http; msgtype=response")


def page(text, head=""):
    paragraphs = "".join(f"<p>{line}</p>" for line in text.splitlines())
    menu = '<nav><ul><li><a href="/">Home</a></li></ul></nav><script>track()</script>'
    return f"<html><head>{head}</head><body>{menu}<article>{paragraphs}</article></body></html>"


def wet(documents):
    """As Common Crawl writes it: a record about the file, and a gzip member for each record."""
    records = [warc_record("warcinfo", b"software: none", content_type="application/warc-fields")]
    for number, text in enumerate(documents):
        records.append(warc_record("conversion", text.encode(), f"https://a.test/{number}"))
    return b"".join(gzip.compress(record, 1, mtime=0) for record in records)
