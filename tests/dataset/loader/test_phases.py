"""A recipe's mixture: its phases, its budget, and resuming it."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, texts, write
from tokenmill import InputError, UsageError

SEQ_LEN, FIRST, SECOND = 32, 200, 101  # The phases of `mixed` have so many samples.
WINDOWS = {"seed": 3, "packing": False}


def rows_of(loader):
    return [
        (inputs.tolist(), targets.tolist())
        for batch in loader
        for inputs, targets, length in zip(batch.inputs, batch.targets, batch.lengths, strict=True)
        if length
    ]


@pytest.fixture(scope="module")
def rows(mixed):
    return rows_of(mixed.open().mixture().loader(SEQ_LEN, 8, **WINDOWS))


def test_each_source_gives_its_share_and_goes_on_where_it_was_left(mixed, rows):
    dataset = mixed.open()
    loader = dataset.mixture().loader(SEQ_LEN, 8, **WINDOWS)
    assert len(rows) == loader.samples_per_epoch == FIRST + SECOND
    sources = [loader.origins(number)[0].source for number in range(len(rows))]
    assert Counter(sources[:FIRST]) == {"web": 150, "chats": 50}
    assert Counter(sources[FIRST:]) == {"web": 20, "chats": 81}
    for name, count in Counter(sources).items():
        own = dataset["train"].source(name).loader(SEQ_LEN, 1, **WINDOWS)
        found = [row for row, source in zip(rows, sources, strict=True) if source == name]
        assert found == rows_of(itertools.islice(own, count))


@pytest.mark.parametrize("start", [0, 197, 200, 299, 301])
@pytest.mark.parametrize(("batch_size", "world_size"), [(1, 1), (6, 3), (64, 2)])
def test_it_resumes_from_one_number_at_any_size(mixed, rows, start, batch_size, world_size):
    mixture = mixed.open().mixture()
    ranks = [
        mixture.loader(
            SEQ_LEN, batch_size, **WINDOWS, start=start, rank=rank, world_size=world_size
        )
        for rank in range(world_size)
    ]
    assert rows_of(itertools.chain(*zip(*ranks, strict=True))) == rows[start:]


def test_mix_takes_phases_and_one_phase_keeps_the_order_of_plain_weights(mixed, rows):
    web, chats = map(mixed.open()["train"].source, ("web", "chats"))
    phases = [
        {"tokens": 6400, "weights": {web: 3, chats: 1}},
        {"tokens": "3.21k", "weights": [(web, 0.2), (chats, 0.8)]},
    ]
    assert rows_of(tokenmill.mix(phases).loader(SEQ_LEN, 8, **WINDOWS)) == rows
    endless = tokenmill.mix({web: 3, chats: 1}).loader(SEQ_LEN, 8, **WINDOWS)
    assert rows_of(itertools.islice(endless, FIRST // 8)) == rows[:FIRST]

    state = json.loads(json.dumps(tokenmill.mix(phases).loader(SEQ_LEN, 8, **WINDOWS).state_dict()))
    mixed.open().mixture().loader(SEQ_LEN, 2, **WINDOWS).load_state_dict(state)
    for other in (endless, tokenmill.mix(phases[0]).loader(SEQ_LEN, 8, **WINDOWS)):
        with pytest.raises(UsageError, match="saved with phases"):
            other.load_state_dict(state)
    with pytest.raises(UsageError, match='"tokens" and "weights"'):
        tokenmill.mix([{"weights": {web: 1}}])


def test_inspect_shows_a_step_of_the_mixture(mixed, rows, cli):
    options = ["--seq-len", SEQ_LEN, "--global-batch-size", 8, "--seed", 3, "--json"]
    options.append("--no-packing")
    for step in (25, 37):
        shown = cli("inspect", mixed.folder, "--step", step, *options).json["shown"]
        assert [view["ids"] for view in shown] == [ids for ids, _ in rows[8 * step :][:8]]
    assert "from 0 to 300" in cli("inspect", mixed.folder, "--step", 38, *options, code=2).err


def test_an_export_writes_the_mixed_stream(mixed, rows, cli, tmp_path):
    options = ["--mixture", "--seq-len", SEQ_LEN, "--shuffle-seed", 3]
    cli("export", mixed.folder, "--format", "flat", "--output", "flat", "--without-masks", *options)
    ids = np.fromfile(tmp_path / "flat/train.bin", "<u2").reshape(-1, SEQ_LEN)
    assert ids.tolist() == [inputs for inputs, _ in rows]

    options += ["--long-chats", "truncate"]
    cli("export", mixed.folder, "--format", "olmo", "--output", "out", *options)
    ids = np.fromfile(tmp_path / "out/train/part-00000.npy", "<u2")
    mask = np.fromfile(tmp_path / "out/train/labels_mask-00000.npy", bool)
    loader = mixed.open().mixture().loader(SEQ_LEN, 8, seed=3, long_chats="truncate")
    assert np.array_equal(ids[mask], np.concatenate([b.inputs[b.loss_mask] for b in loader]))


def test_the_megatron_export_carries_the_weights(mixed, cli, tmp_path):
    cli(
        "export",
        mixed.folder,
        "--format",
        "megatron",
        "--output",
        "out",
        "--without-masks",
        "--mixture",
    )
    source_of = {shard["path"][:-4].split("/")[-1]: shard["source"] for shard in mixed.shards()}

    def weights(name):
        found = Counter()
        for weight, path in map(str.split, (tmp_path / "out" / name).read_text().splitlines()):
            found[source_of[path.split("/")[-1]]] += float(weight)
        return dict(found)

    assert weights("train+phase-1.txt") == pytest.approx({"web": 4800, "chats": 1600})
    assert weights("train.txt") == pytest.approx({"web": 4800 + 642, "chats": 1600 + 2568})


@pytest.fixture
def sources(data):
    write(data, {"a.jsonl": jsonl(texts(40)), "b.jsonl": jsonl(texts(4, 1))})
    return [{"name": name, "path": str(data / f"{name}.jsonl")} for name in "ab"]


def test_a_changed_mixture_encodes_nothing_and_warns_past_four_epochs(
    store, sources, cli, tmp_path
):
    plain = build(store, sources)
    with pytest.raises(UsageError, match="has no mixture"):
        plain.open().mixture()
    size = plain.open()["train"].source("b").token_count
    mixture = [
        {"tokens": 3 * size, "weights": {"b": 1}},
        {"tokens": 4 * size, "weights": {"a": 1, "b": 1}},
    ]

    write(tmp_path, {"recipe.json": json.dumps(recipe_of(sources, mixture=mixture, store=store))})
    planned = cli("plan", "recipe.json", "--json").json
    assert [share["epochs"] for share in planned["mixture"] if share["source"] == "b"] == [3, 2]
    built = build(store, sources, mixture=mixture)
    assert built.version != plain.version
    assert built.ran == {"publish": 1}
    report = built.read(f"reports/{built.version}.html").decode()
    for warnings in (built.result.warnings, planned["warnings"], [report]):
        assert any("5.00 epochs" in warning for warning in warnings)
    assert "3.00" in cli("inspect", built.folder).out


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({"tokens": 9, "weights": {"c": 1}}, 'names "c", and the sources are "a", "b"'),
        ({"tokens": "lots", "weights": {"a": 1}}, "is not a count"),
        ({"tokens": 0, "weights": {"a": 1}}, "greater than 0"),
        ({"tokens": 9, "weights": {"a": -1}}, "greater than 0"),
    ],
)
def test_a_wrong_phase_is_refused(store, sources, phase, message):
    with pytest.raises(UsageError, match=message):
        build(store, sources, mixture=phase)


def test_a_source_without_train_tokens_is_refused(store, sources):
    sources[1]["path"] = sources[0]["path"]
    with pytest.raises(InputError, match='"b"'):
        build(store, sources, dedup=True, mixture={"tokens": 9, "weights": {"b": 1}})
