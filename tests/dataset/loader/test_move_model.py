"""Random jobs, over random histories of a corpus, against a model that lists every token."""

import itertools
import json
import random

import numpy as np
import pytest

import tokenmill
from support.moving import Corpus, flat, rows_of, saved, tokens_in
from tokenmill.dataset.loader.moves import shuffles_in
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage.trained import TrainedMatch, find_trained, open_run

VERSIONS = 4


class Model:
    """Knows which tokens each shuffle still owes its epoch, and which it has given in it."""

    def __init__(self, seq_len, packing):
        self.seq_len, self.packing = seq_len, packing
        self.tokens, self.due, self.seen = {}, {}, {}

    def _whole_epoch(self, name):
        tokens = self.tokens[name]
        windows = max(1, (len(tokens) - 1) // self.seq_len)
        return set(tokens if self.packing else tokens[: windows * self.seq_len])

    def move(self, shuffles, unchanged):
        self.tokens = {own.name: tokens_in(own) for own in shuffles}
        self.owner = {token: name for name, own in self.tokens.items() for token in own}
        trained = set().union(*self.seen.values())
        self.seen = {name: own - self.owner.keys() for name, own in self.seen.items()}
        for name, tokens in self.tokens.items():
            own = trained.intersection(tokens)
            self.seen[name] = self.seen.get(name, set()) | own
            if name not in unchanged:
                self.due[name] = set(tokens) - own if own else self._whole_epoch(name)
            self._end_epoch(name)

    def _end_epoch(self, name):
        if not self.due[name]:
            self.due[name], self.seen[name] = self._whole_epoch(name), set()

    def train_on(self, row):
        name = self.owner[row[0]]
        assert len(set(row)) == len(row) and self.due[name].issuperset(row)
        self.due[name].difference_update(row)
        self.seen[name].update(row)
        self._end_epoch(name)


def history(corpus):
    """Publishes versions with files added, removed, renamed and rewritten, and other filters."""
    rng, versions, removed = corpus.random, [], {}
    for source in "aabb":
        corpus.add_file(source, rng.randint(40, 120))
    for _ in range(VERSIONS):
        curve = [rng.choice([0, 1, 3]), 1, rng.choice([1, 2])]
        mixture = {"tokens": "1M", "weights": {"a": rng.randint(1, 3), "b": 1}}
        where = [{"field": "score", "op": ">", "value": rng.choice([0, 0, 0.15, 0.3])}]
        source = {
            "attributes": ["score"],
            "buckets": {"score": 3},
            "where": where,
            "id_field": "id",
        }
        repeat = {"repeat": {"a": {"score": curve}}} if rng.random() < 0.8 else {}
        versions.append(corpus.publish(source, mixture=mixture | repeat))
        for change in rng.sample(["add", "remove", "restore", "rewrite", "rename"], 2):
            name = rng.choice(sorted(corpus.files))
            if change == "add":
                corpus.add_file(name[0], rng.randint(1, 60))
            elif change == "remove" and sum(own[0] == name[0] for own in corpus.files) > 1:
                removed[name] = corpus.files.pop(name)
            elif change == "restore" and removed:
                corpus.files.update([removed.popitem()])
            elif change == "rewrite":
                records = corpus.files[name]
                corpus.files[name] = [*rng.sample(records, len(records) - 1), corpus.record()]
            elif change == "rename":
                corpus.files[f"{name[0]}/z{name[2:]}"] = corpus.files.pop(name)
    return versions


def data_of(dataset, kind, rng):
    """Returns what a job reads, and the splits that have epochs of their own in it."""
    train = dataset["train"]
    a, b = train.source("a"), train.source("b")
    buckets = [a.bucket(score=number) for number in range(3)]
    if kind == "split":
        return train, [train]
    if kind == "recipe":
        has_curve = dataset.manifest["recipe"]["mixture"][0].get("repeat")
        return dataset.mixture(), [*buckets, b] if has_curve else [a, b]
    parts = rng.choice([[a, b], [b, a], [a], [*buckets, b], buckets[1:]])
    return tokenmill.mix({part: rng.randint(1, 4) for part in parts}), parts


def layouts(loader):
    """With the same of these, a shuffle keeps its order, which may spare the last few tokens."""
    found = (own.own for own, _ in shuffles_in(loader._order, np.array([0])))
    return {own.part.name: (own.layout, [s.path for s in own.part.shards()]) for own in found}


def run_job(versions, rng):
    """Returns the rows of each step, and the last state."""
    kind, seq_len = rng.choice(["split", "recipe", "mix"]), rng.choice([7, 32, 64])
    options = {"packing": rng.random() < 0.5, "seed": rng.randrange(9)}
    model, log, state, before = Model(seq_len, options["packing"]), [], None, {}

    def ranks(state, move_on):
        for rank in range(world_size):
            loader = data.loader(seq_len, size, rank=rank, world_size=world_size, **options)
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), move_on=move_on)
            yield loader

    for leg in range(6):
        data, shuffles = data_of(rng.choice(versions), kind, rng)
        world_size, size = rng.choice([(1, 1), (1, 5), (2, 6), (2, 16)])
        loaders = list(ranks(state, move_on=True))
        if leg and rng.random() < 0.1:  # It moves again before it has trained on anything.
            state = saved(loaders[0])
            continue
        after = layouts(loaders[0])
        model.move(shuffles, {name for name in after if before.get(name) == after[name]})
        count = 2 + rng.choice([0, 500, 3000, 3000, 12_000]) // (seq_len * size)
        steps = list(itertools.islice(zip(*loaders, strict=True), count))
        for row in flat(map(rows_of, steps)):
            model.train_on(row)
        middle = rng.randrange(count - 1)
        resumed = ranks(steps[middle][0].state, move_on=False)
        assert rows_of(next(iter(own)) for own in resumed) == rows_of(steps[middle + 1])
        log, state, before = [*log, *map(rows_of, steps)], saved(loaders[0]), after
    return log, state


def check_replay_and_find(log, state, corpus, rng):
    (file := corpus.folder / "state.json").write_text(json.dumps(state))
    opened = [(corpus.built.folder, read_manifest(f"{corpus.built.folder}/manifest.json"))]
    run = open_run(str(file), opened, None)
    for step in rng.sample(range(len(log)), 5):
        rows = map(run.course.row, run.samples_at(None, step))
        assert [flat(s.tokens(a, b).tolist() for s, a, b, _ in row) for row in rows] == log[step]
    matches = list(find_trained(run, opened, None, f"k{rng.randrange(10)}"))
    in_step = [set(flat(rows)) for rows in log]
    for match in (own for own in matches if isinstance(own, TrainedMatch)):
        train = tokenmill.open_dataset(corpus.built.folder, version=match.version)["train"]
        tokens = train.document(match.document).tolist()
        assert match.steps == [n for n, own in enumerate(in_step) if not own.isdisjoint(tokens)]
    return sum(isinstance(own, TrainedMatch) and own.trained for own in matches)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 30))]
)
def test_random_jobs_agree_with_the_model(seed, tmp_path, word_tokenizer, monkeypatch):
    monkeypatch.setattr("tokenmill.dataset.loader.order._STRIPE_PAGES", 1)
    monkeypatch.setattr("tokenmill.dataset.loader.order._MIN_STRIPES", 1 + seed % 2)
    corpus = Corpus(tmp_path, word_tokenizer, seed)
    versions, rng = history(corpus), random.Random(seed)
    jobs = [run_job(versions, rng) for _ in range(8)]
    assert sum(check_replay_and_find(*job, corpus, rng) for job in jobs[:3])
