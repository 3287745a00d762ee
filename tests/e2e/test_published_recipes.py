"""Each shipped recipe on a small crawl or corpus. Only its locations and sizes are replaced."""

from pathlib import Path

import pytest
from ruamel.yaml import YAML

from support.building import build_recipe
from support.cleaning import article, chinese, config, page, pdf, response, warc_record
from support.corpora import jsonl, parquet, texts, write
from support.scoring import column
from tokenmill.pipeline.classifier import train_classifier

RECIPES = Path(__file__).parents[2] / "deployments" / "recipes"
LISTS = {"domains": "spam.com", "urls": "", "words": "casino", "soft_words": "", "substrings": ""}


def shipped(name):
    recipe = YAML(typ="safe").load(RECIPES / f"{name}.yaml")
    return recipe | {"tokenizer": {"train": {"vocab_size": 400}}, "holdout": {}}


def dated(text, url, day=1):
    content = (
        b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + page(text).encode()
    )
    return warc_record(
        "response", content, url, "application/http", f"WARC-Date: 2024-01-{day:02}T00:00:00Z\r\n"
    )


@pytest.fixture
def on_a_crawl(store, data):
    def run(recipe, records):
        spam = [
            dated(article(900), "https://www.spam.com/"),
            dated(article(901), "https://a.org/casino"),
        ]
        paper = response(
            pdf(article(902).splitlines()), headers="Content-Type: application/pdf\r\n"
        )
        lists = {f"blocklists/{name}.txt": entries for name, entries in LISTS.items()}
        write(data, lists | {"1.warc": b"".join([*spam, paper, *records]), "warc.paths": "1.warc"})
        recipe["sources"][0] |= {"url_list": str(data / "warc.paths"), "base_url": str(data)}
        YAML().dump(recipe, data / "recipe.yaml")
        built = build_recipe(store, data / "recipe.yaml")
        dropped = dict(built.source["dropped"])
        assert [dropped.pop(n) for n in ("block_urls:domain", "block_urls:word", "not_a_page")] == [
            1
        ] * 3
        return built, dropped

    return run


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    good = [article(n, 3) for n in range(100)]
    write(
        folder, {"a.jsonl": jsonl(good), "b.jsonl": jsonl([*texts(100), *map(pitch, range(100))])}
    )
    train_classifier([f"{folder}/a.jsonl"], [f"{folder}/b.jsonl"], f"{folder}/q.bin", 1000)
    return f"{folder}/q.bin"


def pitch(seed):
    swaps = {"The": "Buy the", " of ": " with our great ", " and ": " and your own "}
    text = article(seed + 5000, 20)
    for old, new in swaps.items():
        text = text.replace(old, new)
    return text


def pages(documents):
    return [dated(text, f"https://a.org/{n}", n % 28 + 1) for n, text in enumerate(documents)]


def lines(built):
    return [list(filter(None, text.splitlines())) for text in built.texts()]


def test_fineweb(on_a_crawl):
    mail = "Write to the teacher at {} and ask."
    documents = [
        article(1, 20),
        f"{article(2, 20)}\n{mail.format('me@a.org')}",
        chinese(1),
        article(3, 2),
    ]
    built, dropped = on_a_crawl(shipped("fineweb"), pages([*documents, f"{article(1, 20)} Again."]))
    assert built.texts() == [
        article(1, 20),
        f"{article(2, 20)}\n{mail.format('email@example.com')}",
    ]
    assert {reason.partition(":")[0] for reason in dropped} == {
        "language",
        "near_duplicate",
        "gopher_quality",
    }


def test_fineweb_2(on_a_crawl, data):
    write(data, {"fineweb-2/configs/cmn_Hani.yml": config(["的", "和"], 1, 5)})
    recipe = shipped("fineweb-2")
    recipe["sources"][0]["steps"][1]["language"] |= {"model": None, "keep": None}
    documents = [
        chinese(1, 30),
        *[chinese(2, 30)] * 3,
        chinese(3, 30) + "\ncafÃ© 的 东西。",
        article(1),
    ]
    built, dropped = on_a_crawl(recipe, pages(documents))
    assert built.texts() == [chinese(1, 30), chinese(3, 30) + "\ncafé 的 东西。", chinese(2, 30)]
    assert column(built.open()["train"], "copies") == [1, 1, 3]
    assert dropped == {"duplicate": 2, "language": 1}


def test_dclm(on_a_crawl, classifier):
    recipe = shipped("dclm")
    recipe["steps"][0]["classify"] |= {"model": classifier, "label": "positive", "min_score": 0.5}
    footer = article(9, 3)
    documents = [f"{article(n, 20)}\nSHARE THIS\n{footer}" for n in (1, 2)]
    built, dropped = on_a_crawl(recipe, pages([*documents, pitch(1000)]))
    assert lines(built) == [f"{article(1, 20)}\n{footer}".splitlines(), article(2, 20).splitlines()]
    assert sum(dropped.values()) == 1


def test_dolma_3(on_a_crawl, classifier):
    recipe = shipped("dolma-3")
    recipe["steps"][0]["classify"]["model"] = classifier
    recipe["steps"][1]["classify"] |= {"model": classifier, "label": "positive"}
    footer = article(99, 9)
    documents = [f"{article(n, 30)}\n{footer}" for n in range(24)]
    built, dropped = on_a_crawl(recipe, pages([*documents, f"{documents[0]} It is newer."]))
    train = built.open()["train"]
    assert dropped == {"near_duplicate": 1}
    assert (
        dict(zip(column(train, "id"), column(train, "copies"), strict=True))["https://a.org/24"]
        == 2
    )
    assert sum(footer.split("\n")[4] in text for text in built.texts()) == 1
    assert {bucket["key"]["quality"] for bucket in built.source["buckets"]} >= {0, 10, 19}


def test_starcoder2(store, data):
    def program(name):
        return "".join(f"{name}_{n} = compute({n}, {n * n})\n" for n in range(30))

    files = [
        ("fork", "a.py", 1, program("a") + "more = 1\n"),
        ("origin", "a.py", 50, program("a")),
        ("other", "min.js", None, "a=1;" * 900),
        ("origin", "b.py", 50, f"key = 'ghp_{'a1' * 18}'\n"),
    ]
    names = ("max_stars_repo_name", "max_stars_repo_path", "max_stars_count", "content")
    write(
        data,
        {"the-stack/python/0.parquet": parquet([dict(zip(names, f, strict=True)) for f in files])},
    )
    recipe = shipped("starcoder2")
    recipe["sources"][0]["steps"][-1]["fim"]["rate"] = 0
    YAML().dump(recipe, data / "recipe.yaml")
    built = build_recipe(store, data / "recipe.yaml")
    (ids,) = built.documents()
    start, *found = built.reference().decode(ids[:-1], False).split("<file_sep>")
    assert (start, sorted(found)) == (
        "<repo_name>origin",
        [f"a.py\n{program('a')}", "b.py\nkey = '<SECRET>'\n"],
    )
    assert ids[0] == built.reference().token_to_id("<repo_name>")
