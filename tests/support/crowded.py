"""A dataset that is hard to lay out: many long names, six reasons for drops, and Arabic text."""

import json

from support.building import build
from support.corpora import texts, write

ARABIC = "تطحن الطاحونة القمح عند النهر كل صباح، ثم يخبز الطحان الخبز. "


def source_name(number):
    glue = "_-"[number % 2]
    return glue.join(["common", "crawl", "snapshot", "filtered", "english", f"part{number:02}"]) + (
        "x" * (number % 5)
    )


def build_crowded(store, data, source_count):
    sources = []
    for number in range(source_count):
        kept = [*texts(6 + number % 7, number), f"{ARABIC * 3}{number}"]
        dropped = [kept[0], " ", "tiny", ARABIC * 200]
        rows = [{"text": text, "language": "en"} for text in kept + dropped]
        rows.append({"text": "Ein Satz in einer anderen Sprache.", "language": "de"})
        name = source_name(number)
        lines = "".join(f"{json.dumps(row)}\n" for row in rows) + "not JSON\n"
        write(data, {f"{name}.jsonl": lines.encode()})
        sources.append(
            {
                "name": name,
                "path": str(data / f"{name}.jsonl"),
                "min_length": 10,
                "max_length": 10_000,
                "where": [{"field": "language", "value": "en"}],
            }
        )
    settings = {"dedup": True, "max_bad_records": source_count, "holdout": {"validation": 0.2}}
    return build(store, sources, **settings)
