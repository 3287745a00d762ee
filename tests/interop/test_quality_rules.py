"""The quality rules give datatrove's verdict and reason, on made-up text and on a real corpus."""

import os
import random
from collections import Counter
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.cleaning import article, results, sentence, words
from tokenmill.steps.urls import BlockUrls

pytestmark = [
    pytest.mark.interop,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*registered_domain"),
]

PIECES = [
    *"\n\n\n\r\x0b\x85\u2028  \xa0#…•-.!?\"'’,{_１。½İ東é\x00",
    *("\n\n", "\r\n", "...", "....", "[1]", "[]", "[٣]", "[edit]", "[citation needed]", "[x]"),
    *("Lorem Ipsum", "JavaScript", "use coo\u212aies", "Terms of Use", "3.14", "it's", "a" * 1001),
    *("ab c", "a bc", "the", "of", "\n- ", "...\n", "internationalisation"),
]
LENIENT = {"top_n_grams": (), "dup_line_frac": None, "dup_line_char_frac": None}
CASES = [
    ("gopher_repetition", {}, {}),
    (
        "gopher_repetition",
        dict.fromkeys(["max_repeated_lines", "max_repeated_line_text"])
        | {f"max_top_{n}_gram": None for n in (2, 3, 4)},
        LENIENT,
    ),
    ("gopher_quality", {}, {}),
    (
        "gopher_quality",
        {"min_words": None, "max_words": 90, "max_bullet_lines": 0.2, "stop_words": ["é", "of"]},
        {"min_doc_words": None, "max_doc_words": 90, "max_bullet_lines_ratio": 0.2}
        | {"stop_words": ["é", "of"]},
    ),
    ("c4", {}, {}),
    (
        "c4",
        {"require_final_punctuation": False, "min_words_in_line": None, "min_sentences": 2},
        {"filter_no_terminal_punct": False, "min_words_per_line": -1, "min_num_sentences": 2},
    ),
    ("fineweb_quality", {}, {}),
    (
        "fineweb_quality",
        {"min_punctuated_lines": 0, "max_short_lines": 1},
        {"line_punct_thr": 0, "short_line_thr": 1},
    ),
]


def made_up(seed):
    rng = random.Random(seed)
    odd = rng.sample(PIECES, rng.randrange(1, 8))
    usual = [sentence(rng) + rng.choice("\n ") for _ in range(rng.choice([1, 5, 40]))]
    share = rng.choice([0.05, 0.3, 0.7, 1])
    parts = (rng.choice(odd if rng.random() < share else usual) for _ in range(rng.randrange(40)))
    return rng.choice(["", " "]).join(parts)


def compare(name, ours, theirs, documents):
    from support.datatrove_oracle import their_verdicts

    documents = list(filter(str.strip, documents))
    if name in ("gopher_repetition", "fineweb_quality"):  # datatrove counts blanks at a line's end.
        documents = ["\n".join(map(str.rstrip, text.split("\n"))) for text in documents]
    found = [reason or text for text, reason in results({name: ours}, documents)]
    for text, verdict, wanted in zip(
        documents, found, their_verdicts(name, documents, **theirs), strict=True
    ):
        assert verdict == wanted, text
    return {verdict for verdict in found if verdict.startswith(f"{name}:")}


@pytest.mark.parametrize(("name", "ours", "theirs"), CASES)
def test_made_up_text_gets_datatroves_verdicts(name, ours, theirs):
    reasons = compare(name, ours, theirs, [*map(made_up, range(1500)), *map(article, range(20))])
    assert len(reasons) >= 2


@pytest.mark.soak
@pytest.mark.parametrize(("name", "ours", "theirs"), CASES[::2])
def test_a_corpus_gets_datatroves_verdicts(name, ours, theirs):
    if not os.environ.get("CORPUS"):
        pytest.skip("set CORPUS to a folder of Parquet files")
    for path in sorted(Path(os.environ["CORPUS"]).glob("*.parquet")):
        for batch in pq.ParquetFile(path).iter_batches(500, columns=["text"]):
            compare(name, ours, theirs, batch[0].to_pylist())


def test_words_are_those_of_spacy():
    """On the manual, which has prose, tables, commands and links."""
    import spacy

    tokenizer, differing, total = spacy.blank("en").tokenizer, 0, 0
    for path in (Path(__file__).parents[2] / "docs").glob("*.md"):
        theirs = Counter(token.text for token in tokenizer(path.read_text()) if token.text.strip())
        ours = Counter(words(path.read_text()))
        differing, total = differing + (theirs - ours).total(), total + theirs.total()
    assert differing < total / 200


def test_urls_get_datatroves_verdicts(monkeypatch):
    import tldextract
    from datatrove.data import Document
    from datatrove.pipeline.filters.url_filter import URLFilter

    offline = partial(tldextract.TLDExtract, suffix_list_urls=(), cache_dir=None)
    monkeypatch.setattr(tldextract, "TLDExtract", offline)
    rng, labels = random.Random(0), ["ab", "cd", "Ab", "www", "é", "x-y", "9", "blogspot"]
    suffixes = ["com", "co.uk", "uk", "COM", "test", "ck", "com.", "рф", "1"]
    pieces = [*labels, *"/?#@:.-_ 。", "//", "bet", "win", "free", "Free", "pi", "lls", "[::1]"]

    def host():
        return ".".join([*rng.choices(labels, k=rng.randrange(3)), rng.choice(suffixes)])

    def url():
        start = rng.choice(
            ["https://"] * 6 + ["", "//", "a+b://", "http:/", " http://", "ftp://u@"]
        )
        return start + host() + "".join(rng.choices(pieces, k=rng.randrange(9)))

    urls = [url() for _ in range(30_000)]
    lists = {
        "domains": [host() for _ in range(40)],
        "urls": [own for own in urls[:300] if own == own.strip()],
        "words": ["Bet", "x-y"],
        "soft_words": ["win", "free", "cd"],
        "substrings": ["PILLS", "9-9"],
    }
    theirs = URLFilter(
        2,
        *(lists[name] for name in ("domains", "urls", "words", "substrings", "soft_words")),
        use_integrated_lists=False,
    )
    names = [
        "domain",
        "subdomain",
        "url",
        "hard_blacklisted",
        "soft_blacklisted",
        "blacklisted_subword",
    ]
    found = (theirs.filter(Document("", "", metadata={"url": own})) for own in urls)
    wanted = [0 if verdict is True else names.index(verdict[1]) + 1 for verdict in found]
    step = BlockUrls(**lists)
    assert step.verdicts(pa.array(urls), step.find_file(None)).tolist() == wanted
    assert len(set(wanted)) == 7
