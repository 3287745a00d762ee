"""What each step makes of single documents. interop/ compares the rules with datatrove's."""

import re
from collections import Counter

import pytest

from support.cleaning import article, results

GOOD = article(0)
LINE = "A line that is long enough to be no short one, number {}."


@pytest.mark.parametrize(
    ("entry", "text", "reason"),
    [
        ("gopher_repetition", "\n".join([GOOD[:50]] * 5), "gopher_repetition:repeated_lines"),
        ("gopher_repetition", GOOD + " buy now" * 40, "gopher_repetition:top_2_gram"),
        ("gopher_quality", "Too few words.", "gopher_quality:too_few_words"),
        (
            {"gopher_quality": {"min_words": 2}},
            "Quite enough words",
            "gopher_quality:few_stop_words",
        ),
        ("gopher_quality", GOOD + " #tag" * 30, "gopher_quality:hashes"),
        ("c4", GOOD + "\nThen call f() { again }.", "c4:curly_bracket"),
        ("c4", "One full sentence here.\nHome\nAbout", "c4:too_few_sentences"),
        ("fineweb_quality", GOOD.replace(".", ""), "fineweb_quality:few_punctuated_lines"),
        ("fineweb_quality", GOOD + "\nMenu" * 30, "fineweb_quality:short_lines"),
        ("code_quality", "a = 1\n" * 99 + "x" * 1001, "code_quality:long_line"),
        ("code_quality", ("é" * 101 + "\r\n") * 3, "code_quality:long_lines"),
        ("code_quality", "a = [[], [], {}]", "code_quality:few_alphanumeric"),
        ("code_quality", "\n\n\n\n# Auto-generated file\na = 1", "code_quality:generated"),
        ({"drop_matching": {"pattern": "(?i)all rights"}}, "ALL RIGHTS", "drop_matching"),
        ({"replace": {"pattern": "^x+$", "with": " "}}, "xxx", "replace:empty"),
        ({"language": {"keep": "en"}}, "Der Garten liegt still hinter dem alten Haus.", "language"),
    ],
)
def test_a_step_keeps_an_article_and_names_the_rule_that_a_text_breaks(entry, text, reason):
    kept, dropped = results(entry, [GOOD, text])
    assert (kept, dropped[1]) == ((GOOD, None), reason)


def test_a_limit_itself_is_allowed_and_null_turns_a_rule_off():
    code = ["é" * 100 + "\r\n", "a\n" * 5 + "# Automatically generated"]
    assert [reason for _, reason in results("code_quality", code)] == [None, None]
    off = {"code_quality": {"max_line_length": None, "max_mean_line_length": None}}
    assert results(off, ["word " * 1000])[0][1] is None


def test_c4_removes_lines_and_citations():
    text = f"Home\n {LINE.format('[1]2')} \nEnable JavaScript to go on.\n{GOOD}\nRead more..."
    assert results("c4", [text]) == [(f"{LINE.format(2)}\n{GOOD}", None)]


def test_replace_takes_groups():
    entry = {"replace": {"pattern": r"(\pL+) +\n", "with": r"\1|"}}
    assert results(entry, ["né  \nb \n"]) == [("né|b|", None)]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Write to a.b+c@mail.uni-x.de.", "Write to E."),
        ("<o'neil@münchen.de>, 请联系a@b.cn谢谢", "<E>, 请联系E谢谢"),
        ("From 93.184.216.255:80, or 8.8.8.8.", "From I:80, or I."),
        ("[2001:db8::8a2e:370:7334]:443 and ::ffff:1.2.3.4", "[I]:443 and I"),
        ("1.2.3.4.5, v1.2.3.4, 256.1.1.1, 12:30:45, a[1::2], Face::add, std::cout", None),
        ("@decorator, a@b, a @ b.c, user@localhost", None),
    ],
)
def test_redact_replaces_addresses_and_not_their_lookalikes(text, wanted):
    assert results({"redact": {"email": "E", "ip": "I"}}, [text]) == [(wanted or text, None)]


def test_redact_takes_a_list_of_kinds():
    assert results({"redact": ["ip"]}, ["a@b.de 8.8.8.8"]) == [("a@b.de 192.0.2.1", None)]


def repeats(parts):
    later = [part for number, part in enumerate(parts) if part in parts[:number]]
    return len(later) / len(parts), sum(map(len, later))


def repetition(text):
    """Gopher's thirteen measures, by their definitions."""
    found, words = {}, text.split()
    for name, parts in (("paragraph", text.split("\n\n")), ("line", re.split("\n+", text))):
        share, characters = repeats(parts)
        found |= {f"repeated_{name}s": share, f"repeated_{name}_text": characters / len(text)}
    for n in range(2, 5):
        runs = Counter(" ".join(words[at : at + n]) for at in range(len(words) - n + 1))
        run, count = runs.most_common(1)[0]
        found[f"top_{n}_gram"] = len(run) * count / len(text)
    for n in range(5, 11):
        seen, at, characters = set(), 0, 0
        while at <= len(words) - n:
            run = "".join(words[at : at + n])
            is_repeat = run in seen
            seen.add(run)
            at, characters = at + (n if is_repeat else 1), characters + is_repeat * len(run)
        found[f"repeated_{n}_grams"] = characters / len(text)
    return found


REPETITIVE = "\n\n".join([article(1, 3), article(2, 2), article(1, 3), article(2, 4)]).replace(
    ".", ""
)


@pytest.mark.parametrize(("rule", "measure"), repetition(REPETITIVE).items())
def test_each_rule_on_repetition_trips_just_past_its_limit(rule, measure):
    def reason(limit):
        limits = {f"max_{name}": None for name in repetition(REPETITIVE)} | {f"max_{rule}": limit}
        return results({"gopher_repetition": limits}, [REPETITIVE])[0][1]

    assert reason(measure + 1e-9) is None
    assert reason(measure - 1e-9) == f"gopher_repetition:{rule}"
