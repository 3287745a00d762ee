"""More merges on top of a loaded tokenizer."""

import itertools
import json
import random
from collections import Counter

import pytest
import tokenizers

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, texts, write
from support.shapes import BYTE_LEVEL, merges_learned_from, shaped
from tokenmill import InputError, UsageError
from tokenmill.corpus.texts import texts_of
from tokenmill.tokenizer import engines, training
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of
from tokenmill.tokenizer.training.extend import extend, splitter_of

PARTS = [
    *"жизнь",
    "ка",
    "ba",
    "an",
    "e\u0301",
    "7",
    "12",
    "'s",
    " ",
    " ",
    "  ",
    "\n",
    "\x04",
    "<K>",
]


def foreign(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randint(1, 60))) + "." for _ in range(count)]


def arrow(documents):
    return texts_of([text.encode() for text in documents])


@pytest.fixture(scope="module")
def merges():
    return merges_learned_from(arrow(texts(200)), 500)[True]


def slowly_learned(spec, documents, count):
    """Counts all pairs anew for each merge, in the words that `tokenizers` itself gives."""
    tokens, words = {n: token for token, n in spec.vocabulary.items()}, Counter()
    for text in (part for document in documents for part in cut_at_added(spec, document)):
        for word, _ in spec.reference.pre_tokenizer.pre_tokenize_str(text):
            ids = tuple(token.id for token in spec.reference.model.tokenize(word))
            words[ids] += "".join(map(tokens.get, ids)) == word
    learned = []
    while len(learned) < count:
        pairs = Counter()
        for ids, times in words.items():
            for pair in itertools.pairwise(ids):
                pairs[pair] += times * (tokens[pair[0]] + tokens[pair[1]] not in spec.vocabulary)
        best = min(pairs, key=lambda pair: (-pairs[pair], pair))
        learned.append([tokens[n] for n in best])
        tokens[new := len(tokens)] = "".join(learned[-1])
        words = {merged(ids, best, new): times for ids, times in words.items()}
    return learned


def cut_at_added(spec, text):
    text = spec.normalize(text)
    return text.split("<K>") if "<K>" in spec.vocabulary else [text]


def merged(ids, pair, new):
    result = []
    for token in ids:
        result[-1:] = [new] if (*result[-1:], token) == pair else [*result[-1:], token]
    return tuple(result)


@pytest.mark.parametrize("shape", BYTE_LEVEL)
def test_it_learns_what_plain_bpe_would_and_changes_no_old_id(shape, merges):
    file, documents = shaped(shape, merges), foreign(100) + texts(20, 3)
    old, base = spec_of(file), Tokenizer(file, spec_of(file).roles({}))
    grown = extend(base, [training.count_words([arrow(documents)], splitter_of(base))], 40).file
    new = spec_of(grown)
    assert new.model["merges"] == old.model["merges"] + slowly_learned(old, documents, 40)
    assert old.vocabulary.items() <= new.vocabulary.items()
    assert new.vocab_size == len(new.vocabulary) == old.vocab_size + 40

    parts = {}
    for number, (left, right) in enumerate(new.model["merges"][-40:], old.vocab_size):
        assert [token.id for token in new.reference.model.tokenize(left + right)] == [number]
        ids = map(new.vocabulary.get, (left, right))
        parts[number] = [part for own in ids for part in parts.get(own, [own])]
    others = foreign(50, 1) + texts(50, 4)
    wanted = [new.encode_one(text) for text in others]
    undone = [[part for own in ids for part in parts.get(own, [own])] for ids in wanted]
    assert undone == [old.encode_one(text) for text in others] != wanted

    assert engines.fallback_reason(grown) is None
    ids, _ = engines.engine(grown).encode(arrow(others), False)
    assert ids.tolist() == list(itertools.chain.from_iterable(wanted))


def test_a_pair_that_spells_an_old_token_is_passed_over():
    file = shaped("gpt-2", [("b", "c"), ("a", "b"), ("ab", "c")])  # It gives "abc" as a, bc.
    base = Tokenizer(file, spec_of(file).roles({}))
    words = training.count_words([arrow(["abc"] * 9 + ["xy"] * 2)], splitter_of(base))
    assert spec_of(extend(base, [words], 5).file).model["merges"][3:] == [["x", "y"]]


@pytest.fixture
def built(store, data, small_tokenizer):
    write(data, {"a.jsonl": jsonl(foreign(300))})
    return lambda **own: build(store, data, tokenizer=small_tokenizer | own)


def vocabulary(built):
    return built.reference().get_vocab()


def test_a_build_extends_once_and_keeps_the_result_as_the_corpus_grows(
    built, data, small_tokenizer
):
    first = built(
        extend=50, expect={"sha256": tokenmill.load_tokenizer(small_tokenizer["load"]).sha256}
    )
    assert first.manifest["vocab_size"] == 450 and first.texts() == foreign(300)
    assert [ids[:-1] for ids in first.documents()] == [
        first.reference().encode(text).ids for text in foreign(300)
    ]
    write(data, {"b.jsonl": jsonl(texts(900, 7))})
    assert vocabulary(built(extend=50)) == vocabulary(first)
    more = built(extend=80, extra_special_tokens=["<x>"])
    assert vocabulary(first).items() < vocabulary(more).items() and len(vocabulary(more)) == 481
    assert "no id has changed" in " ".join(more.result.warnings)
    assert built(extend=80, extra_special_tokens=["<x>"]).result.status == "unchanged"
    assert "tokenizer has changed" in " ".join(built(extend=20).result.warnings)


def test_two_steps_give_what_one_gives(built, tmp_path, data, small_tokenizer):
    built(), built(extend=30)
    at_once = build(tmp_path / "other", data, tokenizer=small_tokenizer | {"extend": 60})
    assert built(extend=60).manifest["tokenizer_sha256"] == at_once.manifest["tokenizer_sha256"]


def test_a_dataset_that_extends_its_own_tokenizer_does_so_once(store, data):
    first = build(store, write(data, {"a.jsonl": jsonl(foreign(300))}))
    again = [build(store, data, tokenizer={"load": first.folder, "extend": 25}) for _ in range(3)]
    assert [own.manifest["vocab_size"] for own in again] == [425] * 3
    assert again[2].result.status == "unchanged"


def test_a_plan_says_that_it_gains_merges(built, cli, store, data, small_tokenizer, tmp_path):
    built(extend=10)
    recipe = recipe_of(data, tokenizer=small_tokenizer | {"extend": 15}, store=store)
    write(tmp_path, {"recipe.json": json.dumps(recipe)})
    assert "extend: it gains 5 merges" in cli("plan", "recipe.json").out


def test_too_little_text_gives_fewer_merges_and_a_warning(store, data, small_tokenizer):
    built = build(
        store, write(data, {"a.txt": "qxq qxq"}), tokenizer=small_tokenizer | {"extend": 9}
    )
    assert built.manifest["vocab_size"] == 402
    assert "gives only 2 of the 9 merges" in " ".join(built.result.warnings)


def test_what_cannot_be_extended_is_refused(store, data, tmp_path, small_tokenizer):
    write(data, {"a.txt": "Some text."})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0}, "[UNK]"))
    write(tmp_path, {"words.json": words.to_str(), "llama.json": shaped("llama-2", [])})
    for name in ("words.json", "llama.json"):
        with pytest.raises(InputError, match=r"needs a byte-level BPE.*added_tokens"):
            build(
                store, data, tokenizer={"load": str(tmp_path / name), "extend": 5}, framing="none"
            )
    with pytest.raises(UsageError, match="extend needs a tokenizer to build on"):
        build(store, data, tokenizer={"extend": 5})
    with pytest.raises(UsageError, match="extend needs a corpus"):
        tokenmill.load_tokenizer(small_tokenizer["load"], extend=5)
