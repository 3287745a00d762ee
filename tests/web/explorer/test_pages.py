"""Each page's figures are those that follow from the input."""

import hashlib
import json
import re
import shutil
from collections import Counter

import pytest
from hypothesis import strategies
from ruamel.yaml import YAML

from support import exploring
from support.building import build, contents
from support.corpora import jsonl, texts, write
from support.exploring import ADDRESS, HOSTILE, LIMIT, NEAR, NOTE, TURNS
from support.scoring import pages, scored, size
from tokenmill.display import printable
from tokenmill.manage import versions
from tokenmill.web.explorer import search
from tokenmill.web.explorer.differences import differences

PAGES = ("", "funnel", "thresholds", "documents", "copies", "training", "changes")


def shown(names):
    return sorted(map(printable, names))


def test_the_store_follows_the_log_and_one_damaged_dataset_spoils_no_other(
    explore, explored, tmp_path
):
    store = shutil.copytree(explored.store, tmp_path / "store")
    visit, first, last = explore(store), explored.first, explored.last
    assert last.version[:12] in visit("/").text
    assert "held" not in visit("/").text
    versions.rollback(f"{store}/datasets/test", None, hold=True)
    shutil.copy(f"{last.folder}/manifest.json", store / "datasets/test")  # The copy lags behind.
    write(store / "datasets", {"broken/manifest.json": "{"})
    broken, row = visit("/").all("//tbody/tr")
    tokens = sum(len(ids) for split in ("train", "validation") for ids in first.documents(split))
    assert re.match(rf"test {first.version[:12]} {tokens:,} .* rollback, .* held 1 warning$", row)
    assert "cannot be read" in broken
    history = visit().all("//*[@id='history']//tbody/tr/td[1]")
    assert history == ["rollback", "publish", "publish"]
    assert f"rollback {store}/datasets/test --release" in visit().part("actions")


def test_the_lines_that_load_a_version_run(visit, explored):
    page = visit(f"/datasets/test/{explored.first.version[:8]}")
    exec(page.tree.xpath("//pre")[0].text, names := {})
    assert names["dataset"].version == explored.first.version
    assert next(iter(names["loader"])).inputs.shape == (64, 2048)
    assert 'No document matches 1 line of the list to exclude: "never"' in page.text


def test_changes_name_the_setting_and_lead_to_the_documents(visit, explored):
    lost = [r["name"] for r in explored.rows if 0.1 <= r["score"] < LIMIT and size(r) >= 40]
    while "being compared" in (page := visit("changes")).text:
        pass
    assert '"value": 0.1' in page.all("//del")[0]
    assert f"{len(lost)} documents removed, now dropped as where" in page.part("documents")
    assert sorted(page.all("//*[@id='documents']//li/a")) == sorted(lost)
    assert page.click(lost[0]).titles() == [lost[0]]


def test_each_row_of_the_funnel_has_its_count_and_opens_its_documents(visit, explored):
    page, total = visit("funnel"), len(explored.rows)
    rows = dict(
        zip(*(page.all(f"//section[1]/ol/li/div/{own}") for own in ("a", "span")), strict=True)
    )
    order = "filtered drop_matching drop_matching#2 where replace redact excluded"
    assert list(rows)[1:] == [
        *order.split(),
        "too short",
        "duplicate",
        "near duplicate",
        "published",
    ]
    for fate, count in Counter(explored.fates().values()).items():
        label = {None: "published", "too_short": "too short", "near_duplicate": "near duplicate"}
        assert f"{count} ({count / total:.1%})" in rows[label.get(fate, fate)]
        if fate != "excluded":
            titles = page.click(label.get(fate, fate)).every_title()
            assert sorted(titles) == shown(explored.named(fate))
    assert page.click("replace").titles() == ["edited"]


@pytest.mark.parametrize("limit", [0.55, 0.15])
def test_a_moved_limit_gives_counts_neighbours_and_a_line(visit, explored, limit):
    page = visit("thresholds", source="web", attribute="score", limit=limit)
    scores = {
        name: explored.row(name)["score"] for name in explored.named(None) + explored.named("where")
    }
    staying = [name for name, score in scores.items() if score >= limit]
    assert page.part("recipe-limit") == str(LIMIT)
    assert page.number("documents") == len(staying)
    exact = limit > LIMIT
    tokens = sum(map(explored.tokens, staying))
    assert page.number("tokens") == pytest.approx(tokens, rel=0 if exact else 0.02)
    assert ("by estimate" not in page.text) == exact
    nearest = sorted(scores, key=lambda name: abs(scores[name] - limit))
    assert page.titles("inside") == [name for name in nearest if name in staying][:4]
    assert page.titles("outside") == [name for name in nearest if name not in staying][:4]
    line = YAML(typ="safe").load(page.all("//pre")[0])
    assert line == [{"where": [{"field": "score", "op": ">=", "value": limit}]}]
    bars = [re.findall(r"(\d+) (?:published|dropped)", own) for own in page.all("//svg//title")]
    published, dropped = (sum(map(int, column)) for column in zip(*bars, strict=True))
    assert (published, published + dropped) == (len(explored.named(None)), len(explored.rows))


SPARED = {"unless": [{"field": "score", "op": ">", "value": 0.8}]}


@pytest.mark.parametrize("value", [25, 90])
@pytest.mark.parametrize("sparing", [{}, SPARED])
def test_a_build_with_the_line_keeps_what_the_page_has_promised(
    explore, store, data, value, sparing
):
    """What comes back must still pass the step's later rules."""
    rules = {"min_stop_words": None, "min_words_with_letters": 0.9, **sparing}
    scored(store, data, source={"steps": [{"gopher_quality": rules}]})
    page = explore(store)("thresholds", attribute="gopher_quality.words", limit=value - 0.5)
    ((line,),) = (step.values() for step in YAML(typ="safe").load(page.all("//pre")[0]))
    assert line == {"min_words": value}
    steps = [{"gopher_quality": rules | line}]
    built = scored(store, data, source={"steps": steps}, allow_shrink=True)
    assert page.number("documents") == len(built.documents())


def test_limits_on_cells_of_csv_on_top_and_on_length(explore, store, data):
    rows = [row | {"text": row["text"].replace('"', "")} for row in pages(100)]
    cells = "".join(f'{row["name"]},{row["score"]},"{row["text"]}"\n' for row in rows)
    write(data, {"a.csv": f"name,score,text\n{cells}"})
    source = {"path": str(data), "attributes": ["score"], "id_field": "name"}
    build(store, source, steps=[{"top": {"by": "score", "share": 0.5} | SPARED}])
    visit = explore(store)
    page = visit("thresholds", attribute="score", limit=0.9)
    assert page.number("documents") == sum(row["score"] > 0.8 for row in rows)
    assert "in the place of top" in page.text
    kept = visit("documents", reason="published").every_title()
    page = visit("thresholds", attribute="bytes", limit=300)
    assert page.number("documents") == sum(size(r) >= 300 for r in rows if r["name"] in kept)
    assert page.all("//pre") == ["min_length: 300"]
    found = visit("documents", attribute="score", op="<", value="1e-1", order="highest").titles()
    assert found == [r["name"] for r in sorted(rows, key=lambda r: -r["score"]) if r["score"] < 0.1]


def test_a_label_has_its_commonest_values(visit, explored):
    page = visit("thresholds", source="web", attribute="domain")
    hosts = Counter(
        row["url"].split("/")[2][4:] for row in explored.rows if row["name"] != "withdrawn"
    )
    counts = [own.split()[0] for own in page.all("//*[@id='values']/li/div/span")]
    assert dict(zip(page.all("//*[@id='values']//a"), map(int, counts), strict=True)) == hosts
    assert page.click("site1.test").number("count") == hosts["site1.test"]


def test_filters_and_samples(visit, explored):
    kept = [explored.row(name) for name in explored.named(None)]

    def found(**query):
        return sorted(visit("documents", source="web", **query).every_title())

    assert found(bucket=1) == shown(row["name"] for row in kept if row["score"] >= 0.7)
    laws = shown(row["name"] for row in kept if row["topic"] == "law")
    assert found(reason="published", attribute="topic", value="law") == laws
    held = explored.last.open()["validation"].source("web")
    assert found(split="validation") == shown(held.origin(n).id for n in range(held.document_count))
    assert found(within="name", q="http://site2.test/14/") == ["p0-14", "p0-142", "p0-146"]
    samples = [visit("documents", order="random", seed=seed).titles() for seed in (1, 1, 2)]
    assert samples[0] == samples[1]
    assert len(set(samples[0]) & set(samples[2])) < 10
    assert "No document fits" in visit("documents", source="chats", reason="where").text


@pytest.mark.parametrize("seconds", [0, 99])
def test_a_search_finds_each_match_once_however_often_it_pauses(
    visit, explored, seconds, monkeypatch
):
    monkeypatch.setattr(search, "SECONDS", seconds)
    page, titles, shares = visit("documents", q="TEXT 0-1", source="web"), [], []
    while True:
        titles += page.titles()
        shares.append(float(page.tree.xpath("//progress/@value")[0]))
        assert set(page.all("//mark")) <= {"Text 0-1"}
        if "Search on" not in page.text:
            break
        page = page.click("Search on")
    assert sorted(titles) == sorted(r["name"] for r in explored.rows if "Text 0-1" in r["text"])
    assert shares == sorted(shares)
    assert (len(shares) > 2, shares[-1]) == (True, 1)


def test_a_document_has_its_origin_tokens_edits_and_takedown_line(visit, explored):
    page, row = visit.document("edited"), explored.row("edited")
    assert f"web: web.jsonl, record {explored.rows.index(row) + 1}." in page.part("origin")
    assert "in the bucket score=1" in page.part("origin")
    assert page.part("text").startswith(f"{explored.tokens('edited')} tokens The wheel turns")
    assert (page.all("//del"), page.all("//ins")) == ([NOTE.strip()], [])
    assert hashlib.sha256(row["text"].encode()).hexdigest() in page.part("takedown")
    assert "topicnews" in page.part("attributes")


def test_a_dropped_document_says_why(visit):
    page = visit.document("private")
    assert "Its score is 0.01, which fails >= 0.3." in page.part("why")
    assert page.click("Try another limit.").part("recipe-limit") == "0.3"
    assert 'Its topic is "spam"' in visit.document("spam").part("why")
    assert "The same text is in close-original" in visit.document("twin").part("why")


def test_near_copies_stand_beside_the_kept_ones_from_the_least_similar(visit, explored):
    page = visit("copies")
    assert page.all("//section//a") == [own for n in NEAR for own in (n, f"{n}-original")]
    for name, figure in zip(NEAR, page.all("//h2/span"), strict=True):
        pair = (explored.row(own)["text"] for own in (name, f"{name}-original"))
        assert float(figure) == pytest.approx(exploring.similarity(*pair), abs=0.06)
    assert page.all("//del") == ["swapped"] * sum(600 // gap for gap in NEAR.values())
    assert visit.document("close").all("//ins") == [
        explored.row("close-original")["text"].split()[40]
    ]
    assert visit("documents", reason="near_duplicate").titles() == list(NEAR)


def test_a_long_chat_shows_every_turn_and_what_is_trained_on(visit):
    page, trained, untrained = visit.document("chat-0"), "", ""
    assert len(page.all("//nav[@class='replies']/a")) == TURNS
    assert f"Answer {2 * TURNS - 1}:" in page.click(str(TURNS)).text
    while True:
        trained += " ".join(page.all("//div[@class='turn trained']/pre"))
        untrained += " ".join(page.all("//div[@class='turn untrained']/pre"))
        if "Next" not in page.all("//a"):
            break
        page = page.click("Next")
    assert re.findall(r"(Question|Answer) \d+", trained) == ["Answer"] * TURNS
    assert re.findall(r"(Question|Answer) \d+", untrained) == ["Question"] * TURNS


def test_the_run_has_total_epochs_and_the_documents_of_a_step(visit, explored):
    dataset = explored.last.open()
    sizes = {name: dataset["train"].source(name).token_count for name in ("web", "chats")}
    assert visit("training").all("//*[@id='epochs']/table/tbody/tr") == [
        f"{name}{size:,}30,000{30_000 / size:.2f}" for name, size in sizes.items()
    ]
    run = {"seq_len": 128, "global_batch_size": 4, "seed": 3, "long_chats": "drop"}
    loader, page = dataset.mixture().loader(**run), visit("training", step=60, **run)
    wanted = [origin.id for sample in range(240, 244) for origin in loader.origins(sample)]
    assert [page.click(title).all("//h1")[0] for title in page.titles()] == wanted
    assert "last step is 117" in visit("training", step=118, **run).part("problem")
    assert "long_chats" in visit("training", step=0).part("problem")


def test_what_redact_hides_or_a_takedown_removed_is_on_no_page_and_is_not_found(visit):
    assert "This page of email@example.com has" in visit.document("private").part("text")
    withdrawn = visit("documents", reason="excluded")
    opened = withdrawn.click(withdrawn.titles()[0])
    assert "taken down" in opened.text
    pages = [
        withdrawn,
        opened,
        visit.document("edited"),
        visit("documents", reason="where", page=3),
    ]
    pages += [visit("thresholds", attribute="score", limit=0), visit("documents", q="low score")]
    for page in pages:
        assert not re.search(f"{ADDRESS}|A secret|withdrawn", page.answer.text)
    for query in ({"q": "ada.byron"}, {"q": "A secret"}, {"q": "withdrawn", "within": "name"}):
        assert visit("documents", **query).titles() == []


def test_documents_and_queries_stay_text(visit):
    found = visit("documents", q="<script>")
    pages = [found, *map(found.click, found.titles()), visit("thresholds", attribute="topic")]
    pages.append(visit("documents", attribute="topic", value=HOSTILE))
    assert len(pages) == 5
    for page in pages:
        assert printable(HOSTILE) in page.text
        assert page.tree.xpath("//img | //main//script | //@onerror | //@style") == []
        assert all(link[0] in "/#" for link in page.tree.xpath("//@href | //@src"))
        assert "default-src 'none'" in page.answer.headers["content-security-policy"]
    for value in ("' OR 1=1 --", "\0"):
        assert visit("documents", attribute="topic", value=value).titles() == []
    assert "Pick another" in visit("thresholds", 400, attribute='score" FROM x --').text


@pytest.mark.parametrize(
    ("path", "status", "remedy"),
    [
        ("/datasets/other", 404, "The first page lists all"),
        ("/datasets/test/0000", 404, "Its page lists them"),
        ("/nothing", 404, "Check the address"),
        ("documents/999-0", 404, "Find it under Documents"),
        ("documents/0-99999", 404, "Find it under Documents"),
        ("documents?page=0", 400, "Correct it"),
        ("documents?source=other", 400, "The funnel lists"),
        ("documents?attribute=score&value=high", 400, "Type one"),
        ("documents?order=random&page=501", 400, "Narrow the filter"),
        ("thresholds?attribute=score&limit=nan", 400, "Type one"),
    ],
)
def test_a_wrong_address_says_what_to_do(visit, path, status, remedy):
    assert remedy in visit(path, status).text


def test_a_copy_shows_what_is_published_and_says_what_is_missing(explore, explored, cli, tmp_path):
    cli("copy", explored.last.folder, tmp_path / "test")
    visit = explore(tmp_path / "test")
    for path in PAGES:
        assert ("shows only what is published" in visit(path).text) == (path in PAGES[1:5])
    assert sorted(visit("documents", source="web").every_title()) == shown(explored.named(None))
    assert visit("documents", reason="where").titles() == []
    assert visit("documents", q="wheel turns").titles() == ["edited"]
    assert "Answer 1:" in visit.document("chat-0").text
    page = visit("thresholds", attribute="score", limit=0.7)
    assert page.number("documents") == visit("documents", source="web", bucket=1).number("count")


@pytest.mark.parametrize("release", ["store-v1", "store-v2"])
def test_every_page_opens_on_a_store_of_an_earlier_release(explore, release, request, tmp_path):
    store = shutil.copytree(request.config.rootpath / "tests/compat" / release, tmp_path / "store")
    visit = explore(store)
    for name in visit("/").all("//tbody//a"):
        manifest = json.loads((store / "datasets" / name / "manifest.json").read_bytes())
        for path in (*PAGES, "report", "documents/0-0", "training?step=0&long_chats=drop"):
            visit(path, dataset=name)
        published = sum(split["document_count"] for split in manifest["splits"].values())
        assert visit("documents", dataset=name).number("count") == published


def test_it_reads_s3_and_writes_nothing(explore, s3, data):
    write(data, {"a.jsonl": jsonl([*texts(30), "tiny"]) + b"{\n"})
    build(s3, {"path": str(data), "min_length": 5}, max_bad_records=1)
    before, visit = contents(s3), explore(s3)
    for path in PAGES:
        visit(path)
    assert "tiny" in visit("documents", reason="too_short").text
    page = visit("documents", reason="bad").click("a.jsonl, record 32")
    assert "cannot be read" in page.part("why")
    assert contents(s3) == before


def test_lost_work_files_give_a_remedy_and_then_what_is_published(explore, store, data):
    scored(store, data)
    visit = explore(store)
    assert visit("documents").number("count") == 200
    shutil.rmtree(f"{store}/work/blobs")
    assert "again" in visit("documents", 502).part("problem")
    assert "shows only what is published" in visit("documents").text


def test_differences_give_back_both_texts(fuzz):
    words = strategies.lists(strategies.sampled_from(["a", "bb ", "\n", "\r\n", "東", "x" * 700]))

    @fuzz
    def check(data):
        left, right = ("".join(data.draw(words)) for _ in range(2))
        sides = list(zip(*(hunk[:2] for hunk in differences(left, right).hunks), strict=True))
        pieces = [[piece for own in side for piece in own] for side in sides]
        assert ["".join(piece.text for piece in own) for own in pieces] == [left, right]
        same = ["".join(piece.text for piece in own if not piece.is_changed) for own in pieces]
        assert same[0] == same[1]
        assert (same[0] == left == right) == (left == right)
