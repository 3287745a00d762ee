"""`tokenmill plan` says what a build would do, and does none of it."""

import json

from support.building import build, contents, recipe_of
from support.corpora import jsonl, texts, write


def test_plan_says_what_and_why_and_writes_nothing(cli, store, data, tmp_path):
    def plan(**settings):
        write(
            tmp_path,
            {"recipe.json": json.dumps(recipe_of(data, store=store, shard_size="30kB") | settings)},
        )
        before = contents(store)
        found = cli("plan", "recipe.json", "--json").json
        assert "encode " in cli("plan", "recipe.json").out
        assert contents(store) == before
        return found

    write(data, {f"{n}.jsonl": jsonl(texts(100, n)) for n in range(1, 7)})
    assert (len(plan()["fetch"]), plan()["tokenizer"]["action"], plan()["encode"]["shards"]) == (
        6,
        "train",
        None,
    )
    shards = len(build(store, data, shard_size="30kB").shards())
    assert plan()["fetch"] == []
    assert plan()["encode"] == {
        "shards": 0,
        "of": shards,
        "exact": True,
        "reason": "all are in the store",
    }
    assert plan(framing="none")["encode"] == {
        "shards": shards,
        "of": shards,
        "exact": True,
        "reason": '"framing" changed',
    }
    assert plan(tokenizer={"train": {"vocab_size": 300}})["tokenizer"] == {
        "action": "train",
        "reason": '"tokenizer.train.vocab_size" changed',
    }
    write(data, {"0.jsonl": jsonl(["new"])})
    found = plan()
    assert [(item["file"], item["reason"]) for item in found["fetch"]] == [("0.jsonl", "new")]
    assert (found["tokenizer"]["action"], found["encode"]["reason"]) == (
        "keep",
        "1 new or changed file",
    )
    assert 1 <= found["encode"]["shards"] <= shards // 3
