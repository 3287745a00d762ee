"""Loaders: their order, resuming, masks, packing and mixing."""

import gc
import itertools
import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import UsageError
from tokenmill.dataset.loader.order import StripeLayout, key_of, permute
from tokenmill.dataset.loader.packing import best_fit
from tokenmill.dataset.loader.windows import windows_at


@pytest.fixture(scope="module")
def train(shared):
    return shared.open()["train"]


@pytest.fixture(scope="module")
def flat(shared):
    return np.concatenate(shared.documents())


def rows(loader, steps=None):
    return [
        tuple(row)
        for batch in itertools.islice(loader, steps)
        for row in batch.inputs[batch.lengths > 0].tolist()
    ]


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_is_a_bijection(size, seed):
    assert sorted(permute(np.arange(size), size, key_of(seed)).tolist()) == list(range(size))


@given(st.integers(1, 20_000), st.integers(1, 200), st.integers(0, 10**9))
def test_each_window_comes_once_in_any_epoch_of_any_layout(count, stripe, epoch):
    windows = windows_at(
        np.arange(count) + epoch * count, StripeLayout.for_items(count, 12, stripe), key_of(0)
    )
    assert np.array_equal(np.sort(windows), np.arange(count))


def test_the_order_is_frozen():
    """These values are part of the format. If they change, running jobs resume wrongly."""
    assert permute(np.arange(10), 10, key_of(0, "train")).tolist() == [1, 2, 3, 0, 5, 8, 9, 7, 4, 6]
    layout = StripeLayout.for_items(7_000_000_001, 4096, 512 << 10)
    assert layout == (7000000001, 1536, 393237)
    assert windows_at(
        np.array([0, 1, 2, 7_000_000_000, 7_000_000_001, 2**50]), layout, key_of(7, "train")
    ).tolist() == [3443353499, 6565494634, 2505610074, 3770340003, 3250607997, 1213352698]


def test_an_epoch_holds_each_window_once_across_shard_ends(train, flat):
    batches = list(train.loader(100, 64, epochs=1))
    real = np.concatenate([batch.lengths for batch in batches]) > 0
    inputs, targets = (
        np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("inputs", "targets")
    )
    wanted = [
        (flat[at : at + 100].tolist(), flat[at + 1 : at + 101].tolist())
        for at in range(0, len(flat) - 100, 100)
    ]
    assert len(wanted) == (len(flat) - 1) // 100
    assert sorted(zip(inputs[real].tolist(), targets[real].tolist(), strict=True)) == sorted(wanted)
    assert {(b.inputs.shape, b.inputs.dtype.name, b.targets.dtype.name) for b in batches} == {
        ((64, 100), "int64", "int64")
    }
    assert (targets[~real] == -100).all()


@pytest.mark.parametrize("packing", [False, True])
def test_epochs_and_seeds_give_new_orders_of_the_same_rows(train, packing):
    count = train.loader(256, 1, packing=packing).samples_per_epoch
    both = rows(train.loader(256, 16, epochs=2, packing=packing))
    other = rows(train.loader(256, 16, epochs=1, seed=1, packing=packing))
    assert sorted(both[:count]) == sorted(both[count:])
    assert len({tuple(both[:count]), tuple(both[count:]), tuple(other)}) == 3
    assert rows(train.loader(256, 1, start=2 * count - 1, packing=packing), 2)[0] == both[-1]


def loaders(train, kind):
    if kind == "mixture":
        return tokenmill.mix({train.source("web"): 0.3, train.source("books"): 0.7}).loader
    return lambda *args, **options: train.loader(*args, packing=kind == "packed", **options)


@pytest.mark.parametrize("kind", ["windows", "packed", "mixture"])
def test_a_job_resumes_from_one_number_at_any_batch_and_world_size(train, kind):
    loader = loaders(train, kind)
    unbroken = rows(loader(64, 12, seed=5), 500)
    first = loader(64, 12, seed=5)
    list(itertools.islice(first, 7))
    ranks = [loader(64, 20, seed=5, rank=rank, world_size=4) for rank in range(4)]
    for rank in ranks:
        rank.load_state_dict(json.loads(json.dumps(first.state_dict())))
    resumed = [
        tuple(row)
        for step in itertools.islice(zip(*ranks, strict=True), 290)
        for batch in step
        for row in batch.inputs.tolist()
    ]
    assert resumed == unbroken[84:5884]
    assert ranks[3].start == 5884
    assert rows(loader(64, 2, seed=5, start=10**15 + 1), 1)[0] == tuple(
        loader(64, 1, seed=5).sample(10**15 + 1).inputs[0]
    )


def test_a_state_loaded_while_iterating_takes_effect(train):
    loader = train.loader(64, 4)
    state, batches = loader.state_dict(), iter(loader)
    first = next(batches)
    loader.load_state_dict(state)
    assert np.array_equal(next(batches).inputs, first.inputs)


def test_loading_the_present_state_while_iterating_changes_nothing(train):
    loader, wanted = train.loader(8, 2048), train.loader(8, 2048)
    for _, batch, shared, other in zip(range(5), loader, loader.share(0, 1), wanted, strict=False):
        assert np.array_equal(batch.inputs, other.inputs) and shared.lengths.all()
        loader.load_state_dict(batch.state)


@pytest.mark.parametrize("name", ["split", "seq_len", "seed", "order"])
def test_a_state_is_refused_by_any_other_loader(train, name):
    with pytest.raises(UsageError, match=f"saved with {name} 'other', and this loader has"):
        train.loader(64, 4).load_state_dict(train.loader(64, 4).state_dict() | {name: "other"})


def test_evaluation_predicts_every_token_once_in_order(train, flat):
    ranks = [list(train.evaluation(1000, 6, rank=rank, world_size=2)) for rank in range(2)]
    targets = np.concatenate(
        [batch.targets for step in zip(*ranks, strict=True) for batch in step]
    ).ravel()
    assert np.array_equal(targets[: len(flat) - 1], flat[1:])
    assert set(targets[len(flat) - 1 :].tolist()) == {-100}


def test_each_evaluation_sees_the_same_batches(train):
    loader = train.evaluation(1000, 16)
    first = [batch.consumed for batch in loader]
    assert next(iter(loader)).consumed == first[0] == 16
    assert [batch.consumed for batch in loader] == first


def test_a_loader_that_has_run_out_says_so(train):
    loader = train.loader(1000, 16, epochs=1)
    assert list(loader)
    with pytest.warns(UserWarning, match="has given all of its epochs"):
        assert not list(loader)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs /proc")
def test_mapped_shards_hold_no_descriptors_and_go_with_their_dataset(shared, tmp_path):
    folder = shutil.copytree(shared.folder, tmp_path / "copy")
    train = tokenmill.open_dataset(folder)["train"]
    tokens = train.tokens(0, train.token_count)
    assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]
    assert Path("/proc/self/maps").read_text().count(str(folder)) == len(shared.shards())
    del train
    gc.collect()
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert np.array_equal(tokens, np.concatenate(shared.documents()))


@pytest.mark.parametrize("packing", [False, True])
def test_positions_restart_with_each_document(train, packing):
    batch = next(iter(train.loader(700, 8, boundaries=True, packing=packing)))
    for row, length, positions in zip(
        batch.inputs.tolist(), batch.lengths, batch.position_ids.tolist(), strict=True
    ):
        wanted = [0]
        for at, token in enumerate(row[:-1], 1):
            wanted.append(0 if token == 3 or at == length else wanted[-1] + 1)
        assert positions == wanted
    assert batch.cu_seqlens.tolist() == [*np.flatnonzero(batch.position_ids == 0).tolist(), 5600]


def test_blocks_for_hugging_face_have_unshifted_labels(train, flat):
    block = list(train.evaluation(1000, 1))[-1].as_hf()
    tail = flat[(len(flat) - 1) // 1000 * 1000 : -1].tolist()
    padding = 1000 - len(tail)
    assert {name: array[0].tolist() for name, array in block.items()} == {
        "input_ids": tail + [0] * padding,
        "attention_mask": [1] * len(tail) + [0] * padding,
        "labels": tail + [-100] * padding,
    }


def test_get_batch_draws_new_pairs_that_resume_too(train):
    loader = train.loader(32, 1)
    inputs, targets = loader.get_batch(5)
    again = train.loader(32, 1)
    again.load_state_dict(loader.state_dict())
    assert inputs.shape == (5, 32)
    assert np.array_equal(inputs[:, 1:], targets[:, :-1])
    assert loader.get_batch(5)[0].tolist() == again.get_batch(5)[0].tolist() != inputs.tolist()


def test_best_fit_takes_the_fullest_row_that_has_room():
    assert best_fit(np.array([3, 10, 6, 7, 4]), 10).tolist() == [1, 0, 2, 1, 2]


@pytest.mark.parametrize("stripe_pages", [12, 1])
def test_packing_cuts_only_long_documents_and_loses_no_token(
    shared, train, monkeypatch, stripe_pages
):
    monkeypatch.setattr("tokenmill.dataset.loader.order._STRIPE_PAGES", stripe_pages)
    wanted = Counter(
        (tuple(ids[at : at + 512]), tuple([*ids, -100][at + 1 : at + 513]))
        for ids in shared.documents()
        for at in range(0, len(ids), 512)
    )
    found, padding = Counter(), []
    for batch in train.loader(512, 1, epochs=1, packing=True, boundaries=True):
        edges = [edge for edge in batch.cu_seqlens if edge <= batch.lengths[0]]
        found.update(
            (tuple(batch.inputs[0, a:b].tolist()), tuple(batch.targets[0, a:b].tolist()))
            for a, b in itertools.pairwise(edges)
        )
        padding.append(1 - batch.lengths[0] / 512)
    assert found == wanted
    assert np.mean(padding) < 0.04


def test_a_mixture_keeps_its_weights_at_every_length_and_each_parts_order(shared, train):
    parts = {train.source("web"): 5, train.source("books"): 2, shared.open()["validation"]: 3}
    mixture = tokenmill.mix(parts)
    mixed = rows(mixture.loader(64, 50), 20)
    taken = np.zeros((1000, 3))
    for number, (part, weight) in enumerate(parts.items()):
        own = rows(part.loader(64, 100), weight)
        assert [row for row in mixed if row in set(own)] == own
        taken[:, number] = (
            np.cumsum([row in set(own) for row in mixed]) - np.arange(1, 1001) * weight / 10
        )
    assert np.abs(taken).max() <= 1
    web = (train.source("web").token_count - 1) // 64
    assert mixture.epochs(10**6, 64)["test/train/web"] == 500_000 / web


def test_a_mixture_refuses_another_tokenizer_and_odd_weights(train, store, data, shared):
    write(data, {"a.jsonl": jsonl(texts(30, 7))})
    with pytest.raises(UsageError, match="Cannot mix other/train, whose tokenizer is"):
        tokenmill.mix({train: 1, build(store, data, name="other").open()["train"]: 1})
    same = build(store, data, name="same", tokenizer={"load": shared.folder}).open()["train"]
    loader = tokenmill.mix({train: 1, same: 1}).loader(8, 2)
    with pytest.raises(UsageError, match=r"weights 0.5, 0.5, and this mixture has 0.25, 0.75\."):
        tokenmill.mix({train: 1, same: 3}).loader(8, 2).load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="must be a positive number"):
        tokenmill.mix({train: 0})


def test_a_state_with_other_weights_is_refused_in_terms_of_weights(shared, train):
    parts = [train.source("web"), train.source("books"), shared.open()["validation"]]
    state = tokenmill.mix(zip(parts, [6, 3, 1], strict=True)).loader(8, 2).state_dict()
    loader = tokenmill.mix(zip(parts, [0.2, 0.3, 0.5], strict=True)).loader(8, 2)
    assert state["shares"] == ["3/5", "3/4", "1"]
    with pytest.raises(UsageError) as refused:
        loader.load_state_dict(state)
    assert (
        "The state was saved with weights 0.6, 0.3, 0.1, and this mixture has 0.2, 0.3, 0.5."
        in str(refused.value)
    )
    with pytest.raises(UsageError, match="saved with shares None"):
        loader.load_state_dict(state | {"shares": None})


def test_a_sample_leads_back_to_its_records(shared, train):
    loader, sources = train.loader(600, 4), {"web": texts(900), "books": texts(60, 1, 400)}
    for number in range(0, 400, 23):
        whole = "".join(
            sources[origin.source][origin.record - 1] for origin in loader.origins(number)
        )
        assert (
            shared.reference().decode(loader.sample(number).inputs[0].tolist()).strip("\ufffd")
            in whole
        )
