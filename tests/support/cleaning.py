"""Runs one cleaning step on strings, and makes up text and web archives for the steps."""

import gzip
import itertools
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
from tokenmill.steps.quality.words import FIRST, word_marks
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


def pdf(*pages, drawing=b""):
    """A PDF file with these lines on each page. Readers rebuild its missing table of objects."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"",
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for lines in pages:
        shown = b"".join(b"(%s) Tj T* " % line.encode() for line in lines)
        content = drawing + b" BT /F 10 Tf 14 TL 40 750 Td " + shown + b"ET"
        objects += [
            b"<</Length %d>>\nstream\n%s\nendstream" % (len(content), content),
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents %d 0 R" % (len(objects) + 1)
            + b"/Resources<</Font<</F 3 0 R>>>>>>",
        ]
    kids = b" ".join(b"%d 0 R" % number for number in range(5, len(objects) + 1, 2))
    objects[1] = b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\n%%EOF\n"


def chinese(seed, sentences=12):
    """Sentences of real words, which have no spaces between them."""
    rng = random.Random(seed)
    nouns = [
        "学生",
        "老师",
        "城市",
        "政府",
        "公司",
        "朋友",
        "历史",
        "经济",
        "文化",
        "技术",
        "医生",
        "记者",
        "农民",
        "市场",
        "学校",
        "国家",
    ]
    verbs = ["喜欢", "研究", "讨论", "改变", "支持", "了解", "介绍", "发现", "保护", "影响"]
    parts = [nouns, ["的"], nouns, ["在"], nouns, verbs, ["了"], nouns, ["和"], nouns, ["。"]]
    return "".join(rng.choice(own) for _ in range(sentences) for own in parts)


def config(stop_words, shortest=3, longest=10, score=0.5):
    """A file in the form of FineWeb-2's, with thresholds of our own."""
    return (
        "dup_line_frac: 0.3\ndup_n_grams:\n- - 5\n  - 0.2\n- - 10\n  - 0.1\n"
        f"language_score: {score}\nline_punct_thr: 0.0\nmax_avg_word_length: {longest}\n"
        f"max_non_alpha_words_ratio: 0.7\nmin_avg_word_length: {shortest}\nnew_line_ratio: 0.2\n"
        f"stopwords: [{', '.join(stop_words)}]\ntop_n_grams: [[2, 0.25], [3, 0.2], [4, 0]]\n"
    )


def words(text):
    """The words that the rules on quality see."""
    data = text.encode()
    starts = np.flatnonzero(word_marks(texts_of([data])) == FIRST).tolist()
    return [data[a:b].decode().strip() for a, b in itertools.pairwise([*starts, None])]
