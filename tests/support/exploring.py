"""A store with something for each page of the explorer, and figures worked out from its input."""

import random
from typing import NamedTuple

from support.building import Built, build
from support.chats import chat, chats
from support.corpora import WORDS, jsonl, write
from support.scoring import pages

HOSTILE = '</pre><script>alert(1)</script><img src="/pixel" onerror="alert(1)"> {{ 7*7 }}\u202e'
ADDRESS = "ada.byron@mill.org"
NOTE = "Share this page\n"
LIMIT, MIN_LENGTH, TURNS = 0.3, 40, 30
# The id of each near copy, and after how many words it has a new one.
NEAR = {"far": 75, "middle": 150, "close": 600}


class Explored(NamedTuple):
    store: str
    rows: list[dict]
    first: Built
    last: Built

    def row(self, name):
        return next(row for row in self.rows if row["name"] == name)

    def fates(self):
        """Says for each page which row of the funnel takes it."""

        def fate(row):
            if row["topic"] == "spam":
                return "filtered"
            if "lottery" in row["text"]:
                return "drop_matching"
            if "casino" in row["text"]:
                return "drop_matching#2"
            if row["score"] < LIMIT:
                return "where"
            if row["name"] == "withdrawn":
                return "excluded"
            if len(row["text"].encode()) < MIN_LENGTH:
                return "too_short"
            return {"twin": "duplicate", **dict.fromkeys(NEAR, "near_duplicate")}.get(row["name"])

        return {row["name"]: fate(row) for row in self.rows}

    def named(self, fate):
        return [name for name, own in self.fates().items() if own == fate]

    def tokens(self, name):
        text = self.row(name)["text"].replace(NOTE, "").replace(ADDRESS, "email@example.com")
        return len(self.last.reference().encode(text)) + 1


def similarity(first, second):
    def runs(text):
        words = text.split()
        return {tuple(words[start : start + 5]) for start in range(len(words) - 4)}

    return len(runs(first) & runs(second)) / len(runs(first) | runs(second))


def _rows():
    rows, rng = pages(150), random.Random(1)
    plain = [word for word in WORDS if word.isalpha() and word.isascii() and word.islower()]

    def add(name, text, score=0.9, topic="news"):
        url = f"https://www.other.test/{len(rows)}"
        rows.append({"text": text, "name": name, "url": url, "score": score, "topic": topic})

    for name, gap in NEAR.items():
        words = rng.choices(plain, k=600)
        add(f"{name}-original", " ".join(words))
        add(name, " ".join("swapped" if n % gap == 40 else word for n, word in enumerate(words)))
    add("twin", rows[-2]["text"])
    add("edited", f"The wheel turns all day and all night.\n{NOTE}Write to {ADDRESS} for flour.")
    add("private", f"This page of {ADDRESS} has a low score, and is dropped.", 0.01)
    add("withdrawn", "A secret that somebody has asked us to take down at once.")
    add("spam", "Cheap flour, cheap flour, and yet more cheap flour.", topic="spam")
    add("lottery", "You have won the lottery, and need only send us a fee.")
    add("casino-1", "Come to the casino by the river, where the wheel turns.")
    add("casino-2", "Another casino has opened its doors beside the old mill.")
    add(HOSTILE, f"{HOSTILE} is published.", topic=HOSTILE)
    add(f"{HOSTILE} too", f"{HOSTILE} is dropped.", 0.02)
    return rows


def build_explored(folder):
    rows, store = _rows(), str(folder / "store")
    long_chat = chat(
        *(f"{('Question', 'Answer')[n % 2]} {n}: {'so ' * 200}" for n in range(2 * TURNS))
    )
    records = [own | {"id": f"chat-{n}"} for n, own in enumerate([long_chat, *chats(40)])]
    files = {
        "web.jsonl": jsonl(rows),
        "chats.jsonl": jsonl(records),
        "withdrawn.txt": "withdrawn\nnever\n",
    }
    write(folder, files)

    def version(limit):
        steps = [
            {"drop_matching": {"pattern": "lottery"}},
            {"drop_matching": {"pattern": "casino"}},
            {"where": [{"field": "score", "op": ">=", "value": limit}]},
            {"replace": {"pattern": NOTE, "with": ""}},
            {"redact": ["email"]},
        ]
        web = {
            "name": "web",
            "path": str(folder / "web.jsonl"),
            "id_field": "name",
            "attributes": ["url", "score", "topic"],
            "where": [{"field": "topic", "op": "!=", "value": "spam"}],
            "min_length": MIN_LENGTH,
            "steps": steps,
            "buckets": {"score": [0.7]},
        }
        talk = {
            "name": "chats",
            "path": str(folder / "chats.jsonl"),
            "chat": True,
            "id_field": "id",
        }
        mixture = [
            {"tokens": 20_000, "weights": {"web": 1}},
            {"tokens": 40_000, "weights": {"web": 1, "chats": 3}},
        ]
        return build(
            store,
            [web, talk],
            dedup={"near": 0.8},
            exclude=str(folder / "withdrawn.txt"),
            holdout={"validation": 0.1},
            shard_size="16kB",
            mixture=mixture,
        )

    return Explored(store, rows, version(0.1), version(LIMIT))
