"""Rules that are made for English do not throw another language away in silence."""

import pytest

from support.building import build
from support.cleaning import article, results
from support.corpora import jsonl, write
from tokenmill import InputError, UsageError

GERMAN = "Der ruhige Garten liegt hinter dem alten Haus, und die Kinder spielen dort am Abend. " * 6
CHINESE = "安静的花园在老房子的后面，孩子们每天傍晚都在那里玩耍。\n" * 8


@pytest.fixture
def cleaned(store, data, small_tokenizer):
    def run(text, english, *steps):
        rows = [f"{n} {text}" for n in range(10)] + [article(n) for n in range(english)]
        source = {"path": write(data, {"a.jsonl": jsonl(rows)}), "steps": list(steps)}
        return build(store, source, tokenizer=small_tokenizer)

    return run


@pytest.mark.parametrize(
    ("text", "step"), [(GERMAN, "gopher_quality"), (CHINESE, "gopher_quality"), (CHINESE, "c4")]
)
def test_losing_most_documents_for_their_language_stops_the_build(cleaned, text, step):
    with pytest.raises(InputError, match=f"keeps 2 of 12 documents in the step {step}.*English"):
        cleaned(text, 2, step)
    assert len(cleaned(text, 2, {"language": {"keep": "en"}}, step).texts()) == 2
    assert cleaned(text, 11, step).source["counted"] == {f"{step}:other_language": 10}


def test_another_language_needs_its_stop_words(cleaned):
    german = {"language": {"keep": ["de"]}}
    with pytest.raises(UsageError, match=r"language keeps.*de.*stop_words"):
        cleaned(GERMAN, 2, german, "gopher_quality")
    rules = {"gopher_quality": {"stop_words": ["und", "die"]}}
    assert len(cleaned(GERMAN, 2, german, rules).texts()) == 10


@pytest.mark.parametrize("step", ["gopher_repetition", "gopher_quality", "c4", "fineweb_quality"])
@pytest.mark.parametrize("ending", ["\r\n", " \n", "\t\r\n", "\xa0\u3000\n"])
def test_how_lines_end_decides_no_verdict(step, ending):
    plain = [article(n).replace("\n", "\n" * (1 + n % 2)) + "\nMenu" * n for n in range(30)]
    reasons = [
        [reason for _, reason in results(step, documents)]
        for documents in (plain, [text.replace("\n", ending) for text in plain])
    ]
    assert reasons[0] == reasons[1] and None in reasons[0]
