"""Words in any script, and the rules of other languages than English."""

import pytest

import tokenmill
from support.building import build
from support.cleaning import article, chinese, config, words
from support.corpora import jsonl, write
from support.scoring import query
from tokenmill.steps.quality import configs

GERMAN = " ".join(
    f"Der {a} und die {b} gehen mit dem {c} in den Garten."
    for a, b, c in zip(
        ["Lehrer", "Bauer", "Arzt", "Richter", "Maler", "Gärtner"],
        ["Ärztin", "Köchin", "Sängerin", "Malerin", "Nachbarin", "Tochter"],
        ["Hund", "Kind", "Gast", "Freund", "Bruder", "Onkel"],
        strict=True,
    )
)
CONFIGS = {
    "configs/cmn_Hani.yml": config(["的", "和"], 1, 5),
    "configs/deu_Latn.yml": config(["der", "und", "die"], 0, 15),
    "configs/README.md": "Not a config.",
}


@pytest.mark.parametrize(
    "wanted",
    [
        "Mr. Lee does|n't pay $|3.50 (|or 10|km|)|.",
        "The U.S. and a well|-|known site|: https://a.org/b-c?d=e|, e.g. John|'s|...",
        "Use --all or x=1 and/or path|/|to|/|it|; I can|not",
        "यह किताब अच्छी है|।",
        "学生|喜欢|历史|。",
        "私|は|学生|です|。",
        "ฉัน|ชอบ|กิน|ข้าว",
    ],
)
def test_words(wanted):
    assert words(wanted.replace("|", "")) == wanted.replace("|", " ").split()


@pytest.mark.parametrize(
    ("label", "wanted"),
    [
        *[("de", "deu_Latn"), ("deu", "deu_Latn"), ("deu,eng", "deu_Latn"), ("zh", "cmn_Hani")],
        *[("ja", "jpn_Jpan"), ("ko", "kor_Hang"), ("ar", "arb_Arab"), ("arb_Latn", "arb_Latn")],
        *[("no", "nob_Latn"), ("als", "gsw_Latn"), ("sq", "als_Latn"), ("deu_Cyrl", None)],
        *[("fr", None), ("not a language", None), (None, None)],
    ],
)
def test_a_language_finds_its_config(data, label, wanted):
    names = "deu_Latn cmn_Hani jpn_Jpan kor_Hang arb_Arab arb_Latn nob_Latn gsw_Latn als_Latn"
    write(data, {f"{name}.yml": config([]) for name in names.split()})
    assert configs.chooser(configs.config_file(str(data), lambda own: {}).content)(label) == wanted


def source(data, documents, **settings):
    write(data, CONFIGS | {"a.jsonl": jsonl(documents)})
    own = {"config": str(data / "configs")}
    rules = [
        {name: own | settings.get(name, {})}
        for name in ("gopher_repetition", "fineweb_quality", "gopher_quality")
    ]
    return {"path": str(data / "a.jsonl"), "steps": [{"language": {"keep": None}}, *rules]}


def test_each_document_is_judged_by_its_own_language(store, data):
    without_stop_words = chinese(3).replace("的", "").replace("和", "")
    documents = [chinese(1), GERMAN, article(1), chinese(2, 2), without_stop_words]
    built = build(
        store,
        source(
            data,
            documents,
            gopher_repetition={
                "max_repeated_5_grams": None,
                "max_top_2_gram": None,
                "max_top_3_gram": None,
            },
        ),
    )
    assert built.texts() == documents[:3]
    assert built.source["dropped"] == {
        "gopher_quality:few_stop_words": 1,
        "gopher_quality:too_few_words": 1,
    }
    assert query(built, 'SELECT "gopher_quality.words" FROM documents LIMIT 1') == [(120,)]


def test_a_changed_threshold_in_a_config_measures_nothing(store, data, monkeypatch):
    own = source(data, [chinese(1), article(1)])
    assert len(build(store, own).texts()) == 2
    write(data, {"configs/cmn_Hani.yml": config(["的", "和"], 2, 5)})
    monkeypatch.setattr("tokenmill.steps.running.StepRun._measure", None)
    assert build(store, own, allow_shrink=True).source["dropped"] == {
        "gopher_quality:short_words": 1
    }


def test_language_takes_its_limits_and_its_languages_from_the_configs(store, data):
    french = "Le professeur et la voisine vont dans le jardin avec leur chien."
    own = source(data, [chinese(1), GERMAN, french])
    write(data, {"configs/deu_Latn.yml": config([], score=1.01)})
    own["steps"] = [{"language": {"keep": None, "config": str(data / "configs")}}]
    assert build(store, own).texts() == [chinese(1)]
    own["steps"][0]["language"]["keep"] = ["de", "fr"]
    assert build(store, own, retrain=True).texts() == [french]


def test_one_file_serves_documents_without_a_language(store, data):
    own = source(data, [chinese(1), article(1)])
    own["steps"] = [{"gopher_quality": {"config": str(data / "configs/cmn_Hani.yml")}}]
    assert build(store, own).texts() == [chinese(1)]


def test_a_missing_config_or_language_stops_the_build(store, data):
    own = source(data, ["Le professeur et la voisine vont dans le jardin avec leur chien."])
    with pytest.raises(tokenmill.InputError, match='no file for the language "fr"'):
        build(store, own)
    with pytest.raises(tokenmill.UsageError, match='needs the attribute "language"'):
        build(store, own | {"steps": own["steps"][1:]})
    write(data, {"configs/fra_Latn.yml": "stop_words: [le]"})
    with pytest.raises(
        tokenmill.UsageError, match=r"fra_Latn\.yml is not a FineWeb-2 config.*stop_words"
    ):
        build(store, own)
