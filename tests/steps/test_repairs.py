"""clean_lines, fix_mojibake, secrets, and the rules on encoded data."""

import base64
import random
import string

import pytest

from support.building import build
from support.cleaning import article, results
from support.corpora import jsonl, write
from support.scoring import column

BODY = article(0, 30)


def noise(count, letters=string.ascii_letters + string.digits):
    return "".join(random.Random(count).choices(letters, k=count))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("line", "left"),
    [
        *[("BREAKING NEWS", None), ("2024", None), ("Menu", None), ("- 1.2K Likes!", None)],
        *[("Sign-in to comment", "to comment"), ("The rest. Read more...", "The rest.")],
        *[("You have 3 items in cart", "You have 3"), ("Read more…", None), ("", "")],
        *[(same, same) for same in ("In NASA we trust", "3 likes are few", "1 2")],
        ("Sign-in sheets were handed to all of the many new guests", ...),
    ],
)
def test_clean_lines(line, left, end):
    kept = [] if left is None else [line if left is ... else left]
    ((text, reason),) = results("clean_lines", [end.join([BODY, line, BODY])])
    assert (text, reason) == (end.join([BODY, *kept, BODY]), None)


def test_a_page_may_lose_a_twentieth_of_its_words():
    pages = [" ".join(["word"] * 95) + "\nMenu" * count for count in (5, 6)]
    assert [reason for _, reason in results("clean_lines", pages)] == [
        None,
        "clean_lines:lost_words",
    ]
    assert results({"clean_lines": {"max_lost_words": None}}, ["Menu"]) == [
        ("", "clean_lines:empty")
    ]


def test_mojibake_is_repaired_and_nothing_else():
    right = "Café — “naïve” Привет"
    wrong = right.encode().decode("latin-1")
    same = ["ﬁne “quotes” ＡＢ &amp; \x1b[0m\r\n", "Ça va, à bientôt. 東京"]
    found = results("fix_mojibake", [f"{wrong}\n{right}", *same])
    assert [text for text, _ in found] == [f"{right}\n{right}", *same]


KEY_LINES = "\n".join([noise(64)] * 3)


@pytest.mark.parametrize(
    ("around", "secret"),
    [
        ("id = '%s'", "AKIA" + noise(16, string.ascii_uppercase)),
        ('aws_secret_access_key = "%s"', noise(38) + "/+"),
        ("AWS_SECRET_ACCESS_KEY=%s\n", noise(40)),
        ("Use %s.", "ghp_" + noise(36)),
        ("Use %s.", "github_pat_" + noise(82)),
        ("login(%s)", "hf_" + noise(34)),
        ("?key=%s&a", "AIza" + noise(35)),
        ("x %s y", "sk_live_" + noise(99)),
        ("x %s y", "sk-ant-api03-" + noise(90)),
        ("x %s y", "xoxb-1234-5678-" + noise(24)),
        ("x %s y", "glpat-" + noise(20)),
        ("x %s y", f"eyJ{noise(30)}.eyJ{noise(50)}.{noise(43)}"),
        ("Authorization: Bearer %s", noise(32)),
        ("postgres://me:%s@db.test/a", "hunter2"),
        ("a;AccountKey=%s;b", noise(86) + "=="),
        (
            "a\n%s\nb",
            f"-----BEGIN RSA PRIVATE KEY-----\n{KEY_LINES}\n-----END RSA PRIVATE KEY-----",
        ),
        ('{"k": "%s"}', f"-----BEGIN PRIVATE KEY-----\\n{noise(64)}\\n-----END PRIVATE KEY-----"),
        ("%s\n[cut off]", f"-----BEGIN EC PRIVATE KEY-----\n{KEY_LINES}"),
    ],
)
def test_a_secret_is_replaced_whole(around, secret):
    text = f"é {around % secret} " * 2
    assert results({"redact": ["secrets"]}, [text]) == [(f"é {around % '<SECRET>'} " * 2, None)]


def test_what_only_looks_like_a_secret_stays():
    texts = [
        "token = self.tokenizer.next_token2()",
        "secret = MAX_SECRET_LENGTH_IN_BYTES",
        'password = os.environ["DATABASE_PASSWORD"]',
        'api_key = "xxxxxxxxxxxxxxxxxxxxxxxx"',
        f"commit {noise(40, '0123456789abcdef')}",
        "https://user:password@host/ and https://u:${PASS}@host/ and http://host:80/@me",
        'if line in ("-----BEGIN PRIVATE KEY-----", "-----END PRIVATE KEY-----"):',
        "task-oriented-and-risk-based-approach-for-a-desk-job",
        "eyJ" * 300_000,
    ]
    assert [text for text, _ in results({"redact": "secrets"}, texts)] == texts


def test_secrets_are_counted_and_leave_the_attributes_too(store, data):
    key = "ghp_" + noise(36)
    write(data, {"a.jsonl": jsonl([{"text": f"{key} me@a.org", "url": f"https://a.org/?t={key}"}])})
    source = {"path": str(data), "id_field": "url", "attributes": ["url"]}
    built = build(store, source | {"steps": [{"redact": ["secrets"]}]})
    assert (built.texts(), built.source["counted"]) == (
        ["<SECRET> me@a.org"],
        {"redact:secrets": 1},
    )
    train = built.open()["train"]
    assert column(train, "url") == [train.origin(0).id] == ["https://a.org/?t=<SECRET>"]


CODE = "def add(first, second):\n    return first + second\n" * 60


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (CODE + base64.encodebytes(bytes(range(256)) * 4).decode(), "encoded_run"),
        (CODE + base64.encodebytes(bytes(range(256)) * 2).decode(), None),
        (CODE + ("de ad be ef " * 6 + "\n") * 20, "encoded_run"),
        (CODE + ('"' + "\\u4e2d" * 10 + '"\n') * 90, "encoded"),
        (("{" + "0x1f," * 9 + "},\n") * 30, "encoded"),
        ("x = 1\n" * 100_000, None),
        ("x = 1\n" * 100_001, "many_lines"),
    ],
    ids=range(7),
)
def test_encoded_data_and_size(text, rule):
    assert results("code_quality", [text])[0][1] == (rule and f"code_quality:{rule}")
