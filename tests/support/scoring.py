"""Pages with fields, and a way to ask for the table of documents."""

import random

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill.dataset.versions import read_manifest, version_url
from tokenmill.manage.query import Version, open_database

TOPICS = ("law", "news", "science")


def pages(count=200, seed=0):
    rng = random.Random(seed)
    return [
        {
            "text": text,
            "name": f"p{seed}-{number}",
            "url": f"https://www.site{number % 4}.test/{number}",
            "score": rng.random(),
            "topic": rng.choice(TOPICS),
        }
        for number, text in enumerate(texts(count, seed))
    ]


def web(data, rows=None, **settings):
    """A source of pages that keeps their fields."""
    path = write(data, {"web.jsonl": jsonl(pages() if rows is None else rows)})
    kept = {"id_field": "name", "attributes": ["url", "score", "topic"]}
    return {"name": "web", "path": f"{path}/web.jsonl"} | kept | settings


def scored(store, data, rows=None, source=None, **settings):
    return build(store, web(data, rows, **(source or {})), **settings)


def query(built, sql):
    version = Version(built.folder, read_manifest(version_url(built.folder, built.version)))
    with open_database({"documents": version}) as database:
        return list(database.select(sql)[1])


def column(split, name="id"):
    return split.attributes()[name].to_pylist()


def size(row):
    return len(row["text"].encode())
