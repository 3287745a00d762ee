"""A recipe is read as it was written, or refused with a clear error, whatever it holds."""

import contextlib
import json

from hypothesis import strategies as st

from support.fuzzing import damaged, with_another_value
from tokenmill import UsageError
from tokenmill.recipe import Recipe
from tokenmill.recipe.files import parse, validated

RECIPE = {
    "name": "a",
    "store": "s",
    "sources": [
        {
            "path": ["a"],
            "encoding": "utf-8",
            "documents": {"separator": "x"},
            "join": {"start": "a"},
            "where": [{"field": "a", "value": 1}],
        }
    ],
    "tokenizer": {
        "train": {"vocab_size": 300, "split_pattern": "gpt2"},
        "special_tokens": {"eos": "<e>"},
        "extra_special_tokens": ["<x>"],
    },
    "holdout": {"validation": 0.1},
    "shard_size": "1MB",
    "max_bad_records": "1%",
    "decontaminate": {"sources": ["b"], "words": 5},
}


def as_yaml(fields):
    return "\n".join(f"{name}: {json.dumps(value)}" for name, value in fields.items()).encode()


def test_a_damaged_recipe_is_refused_or_means_the_same_when_it_is_saved_again(fuzz):
    accepted, tried = [], []

    @fuzz
    def _(data):
        content = damaged(data, as_yaml(RECIPE))
        for fields in (lambda: with_another_value(data, RECIPE), lambda: parse(content, "r")):
            tried.append(fields)
            with contextlib.suppress(UsageError):
                accepted.append(validated(Recipe, fields(), "r"))

    for recipe in accepted:
        again = validated(Recipe, recipe.model_dump(exclude_defaults=True), "r")
        assert again.settings() == recipe.settings()
    assert len(tried) / 50 < len(accepted) < len(tried) / 2


def test_any_valid_values_are_accepted_and_kept(fuzz):
    @fuzz
    def _(data):
        name = data.draw(st.from_regex(r"[a-z0-9][a-zA-Z0-9_.-]{0,20}", fullmatch=True))
        separator = data.draw(st.text(st.characters(max_codepoint=0xD7FF), min_size=1))
        kilobytes, words = data.draw(st.integers(1, 10**9)), data.draw(st.integers(1, 256))
        fields = RECIPE | {
            "name": name,
            "sources": [{"path": "a", "documents": {"separator": separator}}],
            "shard_size": f"{kilobytes}kB",
            "decontaminate": {"sources": ["b"], "words": words},
        }
        found = validated(Recipe, parse(as_yaml(fields), "r"), "r").settings()
        assert (found["name"], found["shard_size"]) == (name, 1000 * kilobytes)
        assert found["sources"][0]["documents"] == {"separator": separator}
        assert found["decontaminate"]["words"] == words
