"""A job that goes on in a newer version. test_move_model.py tries random ones."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest

import tokenmill
from support.building import build, contents
from support.chats import chats
from support.corpora import jsonl, texts, write
from support.loading import digest
from support.moving import Corpus, flat, moved, rows_of, saved, take, tokens_in
from tokenmill import DatasetError, UsageError

both_orders = pytest.mark.parametrize("packing", [False, True])


def change(corpus):
    del corpus.files[min(corpus.files)][40:60]
    corpus.add_file("a", 100)


@both_orders
def test_the_rest_of_the_epoch_is_what_has_not_come_and_later_ones_are_its_own(corpus, packing):
    first = corpus.publish()["train"].loader(32, 4, packing=packing)
    trained = set(flat(take(first, 40)))
    change(corpus)
    train = corpus.publish()["train"]
    rest = rows_of(moved(train, saved(first), 32, 6, packing=packing, epochs=1))
    assert sorted(flat(rest)) == sorted(set(tokens_in(train)) - trained)

    own = train.loader(32, 1, packing=packing, epochs=3)
    later = rows_of(own)[own.samples_per_epoch :]
    assert rows_of(moved(train, saved(first), 32, 5, packing=packing, epochs=3)) == rest + later


@both_orders
def test_a_job_that_has_ended_gets_only_what_is_new(corpus, packing):
    loader = corpus.publish()["train"].loader(32, 4, packing=packing, epochs=1)
    trained = flat(rows_of(loader))
    for _ in range(2):
        corpus.add_file("a", 20)
        train = corpus.publish()["train"]
        loader = moved(train, saved(loader), 32, 4, packing=packing, epochs=1)
        trained += flat(rows_of(loader))
        assert sorted(trained) == sorted(tokens_in(train))


def test_every_target_is_the_next_token_of_the_text_or_is_masked(corpus):
    first = corpus.publish()["train"].loader(32, 4)
    take(first, 40)
    change(corpus)
    train = corpus.publish()["train"]
    following = dict(itertools.pairwise(tokens_in(train)))
    batches = list(moved(train, saved(first), 32, 4, epochs=1))
    inputs, targets = (
        np.vstack([vars(b)[name] for b in batches]) for name in ("inputs", "targets")
    )
    is_real = targets != -100
    assert [following[token] for token in inputs[is_real].tolist()] == targets[is_real].tolist()
    assert (targets[:, :-1] == inputs[:, 1:])[is_real[:, :-1]].all()
    assert 0 < (~is_real).sum() < 0.02 * targets.size


@both_orders
def test_new_text_is_spread_over_the_whole_rest(corpus, monkeypatch, packing):
    monkeypatch.setattr("tokenmill.dataset.loader.order._STRIPE_PAGES", 1)
    monkeypatch.setattr("tokenmill.dataset.loader.order._MIN_STRIPES", 4)
    corpus.add_file("a", 900)
    old = corpus.publish(shard_size="1MB")["train"]
    first = old.loader(32, 4, packing=packing)
    take(first, 50)
    corpus.add_file("a", 700)
    train = corpus.publish(shard_size="1MB")["train"]
    rest = flat(rows_of(moved(train, saved(first), 32, 4, packing=packing, epochs=1)))
    is_new = ~np.isin(rest, tokens_in(old))
    assert all(abs(own.mean() - is_new.mean()) < 0.15 for own in np.array_split(is_new, 4))


@both_orders
def test_an_edited_document_is_the_same_one_to_within_a_window_for_each_piece(corpus, packing):
    corpus.files.clear()
    name = corpus.add_file("a", 12, length=2500)
    corpus.files[name] += [corpus.record(12) for _ in range(100)]
    first = corpus.publish()["train"].loader(64, 4, packing=packing)
    trained = set(flat(take(first, 12)))
    cut = {"replace": {"pattern": r"w\d*[0-3]\d\d ", "with": ""}}  # 400 words of each 1,000.
    train = corpus.publish({"steps": [cut]})["train"]
    rest = flat(rows_of(moved(train, saved(first), 64, 4, packing=packing, epochs=1)))
    tokens = np.array(tokens_in(train))
    assert len(set(rest)) == len(rest)
    is_wrong = np.isin(tokens, rest) == np.isin(tokens, list(trained))
    runs = [len(list(own)) for wrong, own in itertools.groupby(is_wrong) if wrong]
    assert max(runs, default=0) <= 64 and is_wrong.mean() < (0.15 if packing else 0.02)


def test_a_copy_of_a_document_that_was_trained_on_does_not_come_in_its_place(corpus):
    first = corpus.publish(dedup=True)["train"].loader(32, 4, packing=True)
    trained = set(flat(take(first, 40)))
    corpus.files["a/0.jsonl"] = corpus.files[max(corpus.files)][::-1]
    train = corpus.publish(dedup=True)["train"]
    assert train.origin(0).file == "0.jsonl"
    rest = flat(rows_of(moved(train, saved(first), 32, 4, packing=True, epochs=1)))
    assert sorted(rest) == sorted(set(tokens_in(train)) - trained)


def test_without_a_new_version_it_resumes_and_at_the_start_it_is_a_fresh_loader(corpus):
    train = corpus.publish()["train"]
    first = train.loader(32, 4)
    at_start, state = saved(first), next(iter(first)).state
    again = moved(train, state, 32, 4)
    assert saved(again) == state and take(again, 9) == take(first, 9)
    change(corpus)
    train = corpus.publish()["train"]
    fresh, again = train.loader(32, 4), moved(train, at_start, 32, 4)
    assert take(again, 9) == take(fresh, 9) and saved(again) == saved(fresh)


@both_orders
def test_new_weights_leave_each_parts_order_as_it_is(corpus, packing):
    corpus.add_file("b", 200)
    train = corpus.publish()["train"]
    a, b = train.source("a"), train.source("b")
    first = tokenmill.mix({a: 1, b: 1}).loader(32, 4, packing=packing)
    before = take(first, 10)
    after = take(moved(tokenmill.mix({b: 3, a: 1}), saved(first), 32, 4, packing=packing), 20)
    of_a = [row for row in before + after if row[0] in tokens_in(a)]
    assert of_a == take(a.loader(32, 1, packing=packing), 20 + 20)


def test_a_recipe_that_gains_a_mixture_goes_on_with_the_rest_of_its_budget(corpus):
    corpus.add_file("b", 300)
    first = corpus.publish()["train"].loader(32, 4)
    trained = flat(take(first, 25))
    mixture = corpus.publish(mixture={"tokens": 9600, "weights": {"a": 1, "b": 1}}).mixture()
    rest = rows_of(moved(mixture, saved(first), 32, 4))
    assert len(rest) == 200 and set(trained).isdisjoint(flat(rest))


def test_parts_that_share_documents_each_go_by_their_own_past(corpus):
    corpus.add_file("b", 300)

    def mixture():
        train = corpus.publish()["train"]
        return tokenmill.mix({train: 1, train.source("b"): 1}), train.source("b")

    first = mixture()[0].loader(32, 2, packing=True)
    of_b = flat(take(first, 50)[1::2])
    corpus.add_file("b", 20)
    both, b = mixture()
    of_b += flat(take(moved(both, saved(first), 32, 2, packing=True), 600)[1::2])
    assert sorted(of_b[: b.token_count]) == sorted(tokens_in(b))


def test_a_dataset_may_leave_a_mixture_and_come_back(corpus, tmp_path, word_tokenizer):
    other = Corpus(tmp_path / "other", word_tokenizer)
    other.folder.mkdir()
    other.files["a/x.jsonl"] = [corpus.record() for _ in range(200)]
    a, b = corpus.publish()["train"], other.publish(name="other")["train"]
    loader = tokenmill.mix({a: 1, b: 1}).loader(32, 4)
    rows = take(loader, 10)
    loader = moved(a, saved(loader), 32, 4)
    rows += take(loader, 10)
    with pytest.raises(UsageError, match="left the mixture"):
        loader.sample(1)
    rows += take(moved(tokenmill.mix({a: 1, b: 1}), saved(loader), 32, 4), 10)
    assert rows[2::2][:19] + rows[40:80] == take(a.loader(32, 1), 60)[1:]
    assert max(Counter(flat(rows)).values()) == 1


def test_a_mixture_of_windows_and_packed_chats_resumes_and_moves(mixed):
    dataset = mixed.open()
    train, options = dataset["train"], {"long_chats": "truncate"}
    parts = [train.source("web"), train.source("chats"), dataset["validation"].source("web")]
    first, resumed = (tokenmill.mix(dict.fromkeys(parts, 1)).loader(64, 3, **options) for _ in "ab")
    trained = take(first, 5)
    resumed.load_state_dict(state := saved(first))
    assert take(resumed, 3) == take(first, 3)
    after = take(moved(tokenmill.mix({parts[1]: 1}), state, 64, 3, **options), 5)
    before = [row for n, row in enumerate(trained) if first.origins(n)[0].source == "chats"]
    assert before + after == take(parts[1].loader(64, 1, **options), 20)


def test_a_chat_that_was_too_long_comes_once_it_fits(store, data):
    write(data, {"a.jsonl": jsonl(chats(200, 1))})

    def train(**settings):
        return build(store, {"path": str(data), "chat": True} | settings).open()["train"]

    old = train()
    first = old.loader(128, 4, long_chats="drop")
    list(itertools.islice(first, first.samples_per_epoch // 8))
    new = train(steps=[{"replace": {"pattern": r" [bdfgk]\w+", "with": ""}}])
    assert 0 < new.count_long_chats(128) < old.count_long_chats(128)
    loader = moved(new, saved(first), 128, 1, long_chats="drop", epochs=1)
    came = [own.record for n in range(list(loader)[-1].consumed) for own in loader.origins(n)]
    fitting = [n for n in range(new.document_count) if len(new.document(n)) <= 128]
    assert sorted(came) == [new.origin(n).record for n in fitting]


@both_orders
def test_a_tokenizer_with_more_merges_is_taken_and_no_text_comes_twice(
    store, data, small_tokenizer, packing
):
    write(data, {"a.jsonl": jsonl(texts(150)), "b.jsonl": jsonl(texts(5, 1, 2000))})
    old = build(store, data, tokenizer=small_tokenizer).open()
    first = old["train"].loader(128, 4, packing=packing)
    trained = flat(take(first, 30))
    write(data, {"a.jsonl": jsonl(texts(150)[::-1])})
    new = build(store, data, tokenizer=small_tokenizer | {"extend": 300}).open()
    rest = flat(rows_of(moved(new["train"], saved(first), 128, 4, packing=packing, epochs=1)))
    sizes = new.token_bytes
    assert max(rest) >= old.vocab_size
    error = sizes[trained].sum() + sizes[rest].sum() - sizes[tokens_in(new["train"])].sum()
    assert abs(error) < (0.1 if packing else 0.01) * sizes[trained].sum()
    eos = new.special_tokens.id("eos")
    assert abs(trained.count(eos) + rest.count(eos) - 155) <= (20 if packing else 0)


def test_another_tokenizer_is_refused(store, data):
    write(data, {"a.jsonl": jsonl(texts(100))})
    state = next(iter(build(store, data).open()["train"].loader(16, 4))).state
    for other in ({"vocab_size": 399}, {"vocab_size": 400, "normalizer": "nfkc"}):
        train = build(store, data, tokenizer={"train": other}).open()["train"]
        with pytest.raises(UsageError, match=r"another tokenizer.*tokenizer\.load"):
            moved(train, state, 16, 4)
    grown = {"train": {"vocab_size": 400}, "extra_special_tokens": ["<x>"]}
    build(store, data, retrain=True)
    assert take(moved(build(store, data, tokenizer=grown).open()["train"], state, 16, 4), 1)


def test_other_settings_are_refused_and_the_loader_stays_as_it_was(corpus):
    state = next(iter(corpus.publish()["train"].loader(32, 4))).state
    dataset = corpus.publish(holdout={"validation": 0.2})
    train = dataset["train"]
    for name, loader in {
        "seq_len": train.loader(16, 4),
        "seed": train.loader(32, 4, seed=1),
        "order": train.loader(32, 4, packing=True),
        "split": dataset["validation"].loader(32, 4),
    }.items():
        before = saved(loader)
        with pytest.raises(UsageError, match=f"Cannot move on.*saved with {name}"):
            loader.load_state_dict(state, move_on=True)
        assert saved(loader) == before
    old = tokenmill.open_dataset(corpus.built.folder, version=state["version"])["train"]
    with pytest.raises(UsageError, match="several versions"):
        moved(tokenmill.mix({old: 1, train: 1}), state, 32, 4)


@pytest.fixture
def twice_moved(corpus):
    """The last loader of a job that has been in three versions, and the rows of its steps."""
    loader = corpus.publish()["train"].loader(32, 4)
    steps = [take(loader, 1) for _ in range(10)]
    for size in (8, 2):
        change(corpus)
        loader = moved(corpus.publish()["train"], saved(loader), 32, size)
        steps += [take(loader, 1) for _ in range(10)]
    return loader, steps


def test_a_moved_state_is_small_and_resumes_even_when_there_is_a_newer_version(twice_moved, corpus):
    loader, steps = twice_moved
    state = saved(loader)
    assert state == loader.state_dict() and len(json.dumps(state)) < 600
    change(corpus)
    resumed = corpus.publish()["train"].loader(32, 2)
    resumed.load_state_dict(state)
    assert take(pickle.loads(pickle.dumps(resumed)), 50) == take(loader, 50)
    assert rows_of(map(resumed.sample, range(140))) == flat(steps)
    with pytest.raises(UsageError, match="moved on at sample 120"):
        resumed.start = 119


def test_random_draws_are_of_the_new_version_alone(corpus):
    mixture = {"tokens": 6400, "weights": {"a": 1}}
    first = corpus.publish(mixture=mixture).mixture().loader(32, 4)
    take(first, 40)
    del corpus.files[min(corpus.files)]
    dataset = corpus.publish(mixture=mixture)
    inputs, _ = moved(dataset.mixture(), saved(first), 32, 4).get_batch(200)
    assert np.isin(inputs, tokens_in(dataset["train"])).all()


def test_a_state_with_a_version_that_is_gone_is_refused(twice_moved, corpus, cli, tmp_path):
    state, train = saved(twice_moved[0]), corpus.publish()["train"]
    cli("copy", corpus.built.folder, tmp_path / "copy")
    cli("gc", corpus.store, "--keep", 2, "--grace-days", 0, "--delete")
    copy = tokenmill.open_dataset(tmp_path / "copy")["train"]
    for split, move_on in itertools.product([train, copy], [False, True]):
        with pytest.raises(DatasetError, match=r"gc has removed.*tokenmill pin"):
            split.loader(32, 4).load_state_dict(state, move_on=move_on)


def test_a_damaged_state_is_refused(twice_moved):
    loader, state = twice_moved[0], saved(twice_moved[0])
    mark, order, legs = state["order"]
    for damage in (
        {"order": [mark, order, legs[::-1]]},
        {"order": [mark, order, [legs[0][:3]]]},
        {"order": [mark, order, [[5, legs[0][1], "nothing", *legs[0][3:]]]]},
        {"order": [mark, order, [[5, [legs[0][1]], ["train"], *legs[0][3:]]]]},
        {"order": [mark, order, 7]},
        {"start": 3},
        {"batch_sizes": [[0, 0]]},
    ):
        with pytest.raises(UsageError, match="state is damaged"):
            loader.load_state_dict(state | damage)


def test_ranks_that_may_have_opened_different_versions_do_not_move(corpus):
    state = next(iter(corpus.publish()["train"].loader(32, 4))).state
    change(corpus)
    corpus.publish()
    train = tokenmill.open_dataset(corpus.built.folder)["train"]
    with pytest.raises(UsageError, match="another rank"):
        take(moved(train, state, 32, 4, rank=1, world_size=2), 1)


def test_a_move_reads_nothing_of_the_shards_that_both_versions_have(corpus, site):
    corpus.add_file("a", 600)
    old = corpus.publish()
    state = list(itertools.islice(old["train"].loader(32, 4), 200))[-1].state
    del corpus.files[min(corpus.files)][70]
    new = corpus.publish()
    site.files |= {f"/{name}": data for name, data in contents(corpus.built.folder).items()}
    train = tokenmill.open_dataset(site.url, version=new.version, cache_size=0)["train"]
    loader = moved(train, state, 32, 4)
    before, after = (
        {s["path"] for s in d.manifest["splits"]["train"]["shards"]} for d in (old, new)
    )
    read = {str(request) for request in site.requests}
    assert {path for path in before | after if path[:-4] in str(read)} == before ^ after
    assert len(before ^ after) < len(after) / 2 and take(loader, 5)


def test_inspect_replays_each_step_from_the_state(twice_moved, corpus, cli, tmp_path):
    (tmp_path / "state.json").write_text(json.dumps(saved(twice_moved[0])), "utf-16")
    arguments = "inspect", corpus.built.folder, "--state", "state.json"
    for step in (0, 9, 10, 19, 20, 29):
        shown = cli(*arguments, "--step", step, "--json").json["shown"]
        assert [own["ids"] for own in shown] == twice_moved[1][step]
    assert (
        f"sample 130, of version {corpus.built.version[:12]}"
        in cli(*arguments, "--sample", 130).out
    )
    assert "Leave out --seed" in cli(*arguments, "--step", 1, "--seed", 5, code=2).err
    (tmp_path / "state.json").write_text("[]")
    assert "is not a loader's state" in cli(*arguments, "--step", 1, code=2).err


def test_find_says_at_which_steps_a_job_met_a_document_that_is_now_gone(
    store, data, small_tokenizer, cli, tmp_path
):
    write(data, {"a.jsonl": jsonl(texts(200))})
    built = build(store, data, tokenizer=small_tokenizer)
    train = built.open()["train"]
    loader = train.loader(512, 2, packing=True)
    take(loader, 10)
    met = {own.document: n // 2 for n in range(20) for own in loader.origins(n)}
    trained, spared = (next(n for n in range(200) if (n in met) == was) for was in (True, False))
    (tmp_path / "state.json").write_text(json.dumps(saved(loader)))
    arguments = "find", built.folder, "--state", "state.json", "--text"

    line = cli(*arguments, f"Text 0-{trained}:").out
    assert f"trained on at step {met[trained]}\n" in line
    (tmp_path / "removed.txt").write_text(line)
    build(store, data, tokenizer=small_tokenizer, exclude=str(tmp_path / "removed.txt"))
    found = cli(*arguments, f"Text 0-{trained}:", "--json")
    [match] = found.json["matches"]
    assert (match["version"], match["trained"]) == (built.version, True)
    assert match["steps"] == [met[trained]] and "Dropped as excluded" in found.err
    found = cli(*arguments, f"Text 0-{spared}:")
    assert (
        found.out.endswith("; not trained on\n")
        and "1 document. The job has trained on 0" in found.err
    )

    older = {name: own for name, own in saved(loader).items() if name != "batch_sizes"}
    (tmp_path / "state.json").write_text(json.dumps(older))
    assert "--global-batch-size" in cli(*arguments, f"Text 0-{trained}:", code=2).err
    found = cli(*arguments, f"Text 0-{trained}:", "--global-batch-size", 4, "--json")
    assert found.json["matches"][0]["steps"] == [met[trained] // 2]


@pytest.mark.parametrize(
    ("packing", "wanted"), [(False, "eb7e65c514574507"), (True, "b4280b039842b4f9")]
)
def test_the_order_after_a_move_is_part_of_the_format(corpus, monkeypatch, packing, wanted):
    """A saved state relies on this order."""
    monkeypatch.setattr("tokenmill.dataset.loader.order._STRIPE_PAGES", 1)
    monkeypatch.setattr("tokenmill.dataset.loader.order._MIN_STRIPES", 1)
    corpus.add_file("a", 4, length=2500)
    first = corpus.publish(shard_size="1MB")["train"].loader(32, 4, packing=packing)
    take(first, 40)
    change(corpus)
    cut = {"steps": [{"replace": {"pattern": r"w\d*0\d\d ", "with": ""}}]}
    train = corpus.publish(cut, shard_size="1MB")["train"]
    assert digest(moved(train, saved(first), 32, 4, packing=packing), 200) == wanted
