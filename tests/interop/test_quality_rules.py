"""The quality rules give datatrove's verdict and reason, on made-up text and on a real corpus."""

import os
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from support.cleaning import article, results, sentence

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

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
