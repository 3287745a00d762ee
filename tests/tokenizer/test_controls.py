"""Control tokens inside documents: listed spellings, added tokens and fill-in-the-middle."""

import re

import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import InputError, UsageError

FIM = r"(?s)<\|fim_prefix\|>(.*?)<\|fim_suffix\|>(.*?)<\|fim_middle\|>(.*)"


def with_tokens(**settings):
    return {"train": {"vocab_size": 400}, **settings}


def test_listed_spellings_become_ids_in_their_own_source_alone(store, data):
    write(data, {"a.jsonl": jsonl(["a.py<|file_sep|>b.py<eos>", *texts(30)])})
    sources = [
        {"name": "repos", "path": str(data), "parse_special_tokens": ["<|file_sep|>"]},
        {"name": "web", "path": str(data)},
    ]
    tokens = {"special_tokens": {"eos": "<eos>"}, "extra_special_tokens": ["<|file_sep|>"]}
    built = build(store, sources, tokenizer=with_tokens(**tokens))
    reference, documents = built.reference(), built.documents()
    separator, eos = map(reference.token_to_id, ("<|file_sep|>", "<eos>"))
    before, after = (reference.encode(text).ids for text in ("a.py", "b.py<eos>"))
    assert documents[0] == [*before, separator, *after, eos]
    assert documents[31] == [*reference.encode("a.py<|file_sep|>b.py<eos>").ids, eos]
    assert separator not in documents[31]
    assert built.manifest["format"] == "tokenmill-v2"
    assert built.open().token_bytes[separator] == 0


def test_a_spelling_that_is_no_special_token_is_refused(store, data):
    source = {"path": write(data, {"a.txt": "x"}), "parse_special_tokens": ["<|sep|>"]}
    with pytest.raises(InputError, match=r"<\|sep\|>.*extra_special_tokens"):
        build(store, source)


@pytest.mark.parametrize("loaded", [False, True])
def test_added_tokens_are_matched_in_every_text(store, data, small_tokenizer, loaded):
    write(data, {"a.jsonl": jsonl(["Write to <EMAIL>.", *texts(30)])})
    tokenizer = (small_tokenizer if loaded else with_tokens()) | {"added_tokens": ["<EMAIL>"]}
    built = build(store, data, tokenizer=tokenizer)
    assert built.reference().token_to_id("<EMAIL>") in built.documents()[0]
    assert built.texts()[0] == "Write to <EMAIL>."
    assert built.manifest["format"] == "tokenmill-v1"


def test_the_parts_of_fim_give_the_original(store, data):
    documents = [*texts(400, words=8), "東京🙂", "x"]
    write(data, {"a.jsonl": jsonl(documents)})
    built = build(store, {"path": str(data), "steps": [{"fim": {"rate": 0.75}}]})
    train, orders = built.open()["train"], {"psm": 0, "spm": 0}
    for number, document in enumerate(documents):
        if found := re.fullmatch(FIM, train.text(number)):
            prefix, suffix, middle = found.groups()
            assert prefix + middle + suffix == document
            orders["psm" if prefix else "spm"] += 1
        else:
            assert train.text(number) == document
    assert all(120 < count < 180 for count in orders.values())
    counted = built.source["counted"]
    assert counted["fim:psm"] + counted["fim:spm"] == sum(orders.values())

    write(data, {"a.jsonl": jsonl(documents[::-1])})
    reordered = build(store, {"path": str(data), "steps": [{"fim": {"rate": 0.75}}]})
    assert reordered.documents() == built.documents()[::-1]


@pytest.mark.parametrize("rate", [0, 1])
def test_a_document_that_spells_a_fim_token_keeps_it_as_text(store, data, rate):
    documents = [f"{number} <|fim_middle|> <|fim_middle|> <|fim_middle|>" for number in range(9)]
    write(data, {"a.jsonl": jsonl(documents)})
    built = build(store, {"path": str(data), "steps": [{"fim": {"rate": rate}}]})
    middle = built.reference().token_to_id("<|fim_middle|>")
    assert [ids.count(middle) for ids in built.documents()] == [rate] * 9


def test_fim_comes_last_and_needs_its_tokens(store, data, small_tokenizer):
    path = write(data, {"a.txt": "x"})
    with pytest.raises(UsageError, match="List it last"):
        build(store, {"path": path, "steps": ["fim", "redact"]})
    with pytest.raises(InputError, match=r"the tokenizer lacks <\|fim_prefix\|>"):
        build(store, {"path": path, "steps": ["fim"]}, tokenizer=small_tokenizer)
