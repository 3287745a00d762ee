"""From Common Crawl's files to tokens, beside datatrove, and how well pages are extracted."""

import gzip
import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import harmonic_mean, mean
from typing import Any

from isal import isal_zlib
from ruamel.yaml import YAML

from bench import Bench, stage_seconds
from cleaning import OWN_BYTES, PEER_BYTES, RULES, datatrove_filters, sample, speed
from contenders import SPECIAL
from curation import blocklists, their_url_filter
from measure import medians, megabytes, row, table
from support.building import build
from support.cleaning import warc_record, wet
from support.corpora import jsonl
from support.scoring import query
from tokenmill.sources.formats.html import EXTRACTORS, main_text
from tokenmill.steps.models import fasttext
from tokenmill.steps.models.language import Language, _usual_model

_HTTP = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n"
_RECIPES = Path(__file__).parents[1] / "deployments" / "recipes"
_FILES, _COPIES_IN_A_FILE = 4, 15


def _shingles(text: str) -> Counter[tuple[str, ...]]:
    words = re.findall(r"\w+", text)
    starts = range(max(1, len(words) - 3) if words else 0)
    return Counter(tuple(words[start : start + 4]) for start in starts)


def extractors(bench: Bench) -> None:
    """Precision and recall are those of each page's runs of four words, averaged over pages."""
    if not bench.pages:
        return
    labels = json.loads((bench.pages / "ground-truth.json").read_text())
    pages = [gzip.decompress(path.read_bytes()).decode() for path in _pages(bench)]
    wanted = [
        _shingles(labels[path.name.partition(".")[0]]["articleBody"]) for path in _pages(bench)
    ]
    table("Extracting pages", "html", "F1", "precision", "recall", "milliseconds for a page")
    for name in EXTRACTORS:
        main_text("<p>Its packages are loaded now.", name)
        started = time.process_time()
        texts = [main_text(page, name) for page in pages]
        seconds, pairs = (
            time.process_time() - started,
            list(zip(map(_shingles, texts), wanted, strict=True)),
        )
        precision = mean((found & true).total() / found.total() for found, true in pairs if found)
        recall = mean((found & true).total() / true.total() for found, true in pairs if true)
        scores = harmonic_mean([precision, recall]), precision, recall
        row(name, *(f"{score:.3f}" for score in scores), 1000 * seconds / len(pages))


def _their_last_steps(bench: Bench, kept: list[Any]) -> None:
    from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer
    from datatrove.utils.hashing import HashConfig

    config = MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
    MinhashDedupSignature(str(bench.empty("peer")), config).run(iter(kept))
    DocumentTokenizer(str(bench.empty("peer")), str(bench.gpt2), eos_token=SPECIAL).run(kept)


def warc_to_tokens(bench: Bench) -> None:
    """Ours is a whole build of fineweb.yaml, on many copies of the pages, with its start-up.

    datatrove gets them once, after its own start-up, and is spared `redact` and all of MinHash
    after the signatures.
    """
    if not bench.pages:
        return
    from datatrove.pipeline.readers import WarcReader

    lists, folder, pages = blocklists(bench), bench.empty("input"), len(_pages(bench))
    (folder / "0.warc.gz").write_bytes(_real_crawl(bench))
    steps = their_fineweb(lists)

    def theirs(limit: int) -> float:
        before = sum(os.times()[:4])  # It extracts in a child process.
        documents = WarcReader(str(folder), limit=limit).run()
        for step in steps:
            documents = step.run(documents)
        _their_last_steps(bench, list(documents))
        return sum(os.times()[:4]) - before

    theirs(10)
    peer = 1000 * theirs(-1) / pages
    for file in range(_FILES):
        copies = range(file * _COPIES_IN_A_FILE, (file + 1) * _COPIES_IN_A_FILE)
        (folder / f"{file}.warc.gz").write_bytes(b"".join(_real_crawl(bench, n) for n in copies))
    recipe = YAML(typ="safe").load(_RECIPES / "fineweb.yaml")
    source = {name: recipe["sources"][0][name] for name in ("html", "pdf", "id_field", "steps")}
    source["steps"][0]["block_urls"] = lists
    own = {"sources": [source | {"path": str(folder)}]} | {k: recipe[k] for k in ("dedup", "steps")}
    build = partial(bench.build, server=bench.prefect_url, **own)
    found, count = (
        medians({"ours": build}, bench.repeats)["ours"],
        pages * _FILES * _COPIES_IN_A_FILE,
    )
    header = "pages", "tokenmill", "datatrove", "times", "our process, s", "memory"
    table("From WARC to tokens, in CPU milliseconds for a page", *header)
    ours = 1000 * found.cpu / count
    row(count, ours, peer, peer / ours, found.seconds, megabytes(found.peak))


def wet_to_tokens(bench: Bench) -> None:
    """datatrove is spared reading WET, and all of MinHash after its signatures."""
    from datatrove.data import Document

    model, filters = Language(keep=["en"]).find_file(None), datatrove_filters()

    def theirs(documents: list[str]) -> None:
        english = (t for t in documents if fasttext.scores(model, [t])[0].get("en", 0) > 0.65)
        kept = [
            document
            for document in (Document(text, "") for text in english)
            if all(filters[name].filter(document) is True for name in RULES)
        ]
        _their_last_steps(bench, kept)

    folder, documents = bench.empty("input"), sample(bench, 5 * OWN_BYTES)
    for part in range(4):
        (folder / f"{part}.warc.wet.gz").write_bytes(wet(documents[part::4]))
    source = {"path": str(folder), "steps": [{"language": {"keep": ["en"]}}, *RULES]}
    build = partial(bench.build, server=bench.prefect_url, sources=[source], dedup={"near": 0.8})
    found = medians({"ours": build}, bench.repeats)["ours"]
    ours = sum(len(text.encode()) for text in documents) / 1e6 / found.cpu
    peer = speed(theirs, sample(bench, 4 * PEER_BYTES))
    header = "tokenmill, with start-up", "datatrove", "times", "our stages, s"
    table("From WET to tokens, in MB for each CPU second", *header)
    row(ours, peer, ours / peer, stage_seconds(found))


def their_fineweb(lists: dict[str, str]) -> list[Any]:
    """Returns datatrove's steps after its reader. Its own model of languages is not on the Hub."""
    import fasttext
    from datatrove.pipeline import filters
    from datatrove.pipeline.extractors import Trafilatura

    model = fasttext.load_model(str(_usual_model()))

    def is_english(document: Any) -> Any:
        scores = dict(zip(*model.predict(document.text.replace("\n", " "), k=-1), strict=True))
        return scores.get("__label__en", 0) > 0.65 or (False, "language")

    return [
        their_url_filter(lists),
        Trafilatura(favour_precision=True),
        filters.LambdaFilter(is_english),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]


def _pages(bench: Bench) -> list[Path]:
    assert bench.pages
    return sorted(bench.pages.glob("html/*.html.gz"))


def _real_crawl(bench: Bench, copy: int = 0) -> bytes:
    pages = enumerate(_pages(bench), copy * 1000)
    more = "WARC-Record-ID: <{}>\r\nWARC-Date: 2024-01-01T00:00:00Z\r\n"
    more += "WARC-Identified-Payload-Type: text/html\r\n"
    records = (
        warc_record(
            "response",
            _HTTP + gzip.decompress(path.read_bytes()),
            f"https://a.test/{n}",
            "application/http; msgtype=response",
            more.format(n),
        )
        for n, path in pages
    )
    return b"".join(isal_zlib.compress(own, 3, wbits=31) for own in records)


def _their_reasons(documents: Iterable[Any], steps: list[Any]) -> dict[str, str | None]:
    """Names the step that drops each document."""
    left = list(documents)
    reasons: dict[str, str | None] = {own.metadata["url"]: None for own in left}
    for step in steps:
        before, left = {own.metadata["url"] for own in left}, list(step.run(iter(left)))
        reasons |= dict.fromkeys(
            before - {own.metadata["url"] for own in left}, type(step).__name__
        )
    return reasons


def fineweb(bench: Bench) -> None:
    """The share of documents on which the shipped recipe and datatrove agree, before dedup."""
    from datatrove.data import Document
    from datatrove.pipeline.readers import WarcReader

    lists, folder = blocklists(bench), bench.empty("input")
    steps, recipe = their_fineweb(lists), YAML(typ="safe").load(_RECIPES / "fineweb.yaml")
    own = {name: recipe["sources"][0][name] for name in ("id_field", "steps")}
    own["steps"][0]["block_urls"] = lists
    rows = [
        {"text": text, "url": f"https://a.test/{n}"}
        for n, text in enumerate(sample(bench, 25 * 10**6))
    ]
    (folder / "text.jsonl").write_bytes(jsonl(rows))
    documents = (Document(found["text"], "", metadata={"url": found["url"]}) for found in rows)
    cases = {
        "the corpus": ({"path": str(folder / "text.jsonl")}, _their_reasons(documents, steps[2:]))
    }
    if bench.pages:
        (path := folder / "pages.warc.gz").write_bytes(_real_crawl(bench))
        reasons = _their_reasons(WarcReader(str(folder), glob_pattern="*.warc.gz").run(), steps)
        for html in ("trafilatura", "article"):
            cases[f"pages, with {html}"] = {"path": str(path), "html": html}, reasons
    table(
        "FineWeb's steps",
        "input",
        "documents",
        "agree",
        "datatrove keeps",
        "of those, we keep",
        "of its drops, we keep",
        "ours and theirs, where they differ",
    )
    for name, (source, theirs) in cases.items():
        built = build(
            bench.empty("store"), own | source, tokenizer={"load": str(bench.gpt2)}, dedup=False
        )
        ours = dict(query(built, "SELECT id, dropped FROM documents"))
        differing = Counter(
            (ours[url], why) for url, why in theirs.items() if bool(why) != bool(ours[url])
        )
        kept = sum(why is None for why in theirs.values())
        lost = sum(count for (_, why), count in differing.items() if why is None)
        passed = differing.total() - lost
        row(
            name,
            len(theirs),
            f"{1 - differing.total() / len(theirs):.1%}",
            kept,
            kept - lost,
            passed,
            dict(differing),
        )
