"""A training program written against release 0.1.0. It must keep working as it is.

The literal values are what that release gave. Never change them.
"""

import hashlib
import itertools
import shutil

import numpy as np
import pytest
import s3fs

import tokenmill

FIRST = "54b005acce2f89546541d2c2601599429d3118381ccf2262da3f778216bff19a"
CURRENT = "1cb5fbdcc5005524dfa571bfb8b51136ca271dd7067b5d45803e2410ddc80095"
TOKENIZER = "46fdf03c67d624918eba8ba7b99e4c5a18d1b70c879ed8363c47a8c4b40ba605"
FIRST_DOCUMENT = [293, 290, 17, 20, 30, 283, 269, 272, 297, 299, 80, 265, 269, 266, 298, 280, 18, 3]
PAD, MASKED = 0, -100
STATE = {
    "start": 12,
    "draws": 2,
    "seq_len": 16,
    "version": CURRENT,
    "split": "train",
    "order": "windows",
    "seed": 5,
}
PACKED_STATE = STATE | {"seq_len": 64, "order": "packed"}
MIXED_STATE = STATE | {
    "version": [CURRENT, CURRENT],
    "split": ["train/web", "train/notes"],
    "shares": ["3/4", "1"],
}


@pytest.fixture
def train(stories):
    return tokenmill.open_dataset(tokenmill.open_dataset(stories).url)["train"]


def first(loader):
    return next(iter(loader))


def digest(batch):
    data = batch.inputs.astype("<i8").tobytes() + batch.targets.astype("<i8").tobytes()
    return hashlib.sha256(data).hexdigest()[:16]


def mixture_of(train):
    return tokenmill.mix({train.source("web"): 0.75, train.source("notes"): 0.25})


def test_the_released_names_are_exported():
    released = {"build", "load_tokenizer", "mix", "open_dataset", "train_tokenizer"}
    released |= {"Batch", "BuildResult", "Dataset", "Loader", "Mixture", "Origin", "Recipe"}
    released |= {"SpecialTokens", "Split", "Tokenizer"}
    released |= {"DatasetError", "InputError", "StorageError", "TokenmillError", "UsageError"}
    assert released <= set(tokenmill.__all__)
    assert all(callable(getattr(tokenmill, name)) for name in released)


@pytest.mark.parametrize("name", ["UsageError", "InputError", "DatasetError", "StorageError"])
def test_every_error_is_a_tokenmill_error(name):
    assert issubclass(getattr(tokenmill, name), tokenmill.TokenmillError)


def test_a_dataset_describes_itself_and_maps_names_to_splits(stories):
    dataset = tokenmill.open_dataset(str(stories), tokenizer_sha256=TOKENIZER, vocab_size=300)
    assert isinstance(dataset, tokenmill.Dataset)
    assert (dataset.name, dataset.version) == ("stories", CURRENT)
    assert (dataset.vocab_size, dataset.tokenizer_sha256) == (300, TOKENIZER)
    assert dataset.url == f"{stories}/versions/{CURRENT}.json"
    assert dataset.manifest["splits"]["validation"]["token_count"] == 265
    assert dataset.special_tokens.ids == {"pad": 0, "unk": 1, "bos": 2, "eos": 3, "mask": 4}
    counts = {name: (split.token_count, split.document_count) for name, split in dataset.items()}
    assert counts == {"train": (3252, 69), "validation": (265, 7)}
    assert "test" not in dataset


def test_a_dataset_opens_by_any_manifest_or_as_a_copy(stories, tmp_path):
    assert tokenmill.open_dataset(stories / "manifest.json").version == CURRENT
    assert tokenmill.open_dataset(stories / "versions" / f"{FIRST}.json").version == FIRST
    assert tokenmill.open_dataset(shutil.copytree(stories, tmp_path / "copy")).version == CURRENT


@pytest.mark.parametrize("expected", [{"tokenizer_sha256": "0" * 64}, {"vocab_size": 299}])
def test_a_dataset_that_does_not_fit_the_model_is_refused(stories, expected):
    with pytest.raises(tokenmill.DatasetError):
        tokenmill.open_dataset(stories, **expected)


def test_damage_is_an_error_unless_hashes_are_not_checked(stories):
    manifest = tokenmill.open_dataset(stories).manifest
    shard = stories / manifest["splits"]["train"]["shards"][0]["path"]
    shard.write_bytes(b"\x09\x00" + shard.read_bytes()[2:])
    with pytest.raises(tokenmill.DatasetError):
        tokenmill.open_dataset(stories)["train"].document(0)
    assert tokenmill.open_dataset(stories, check_hashes=False)["train"].document(0)[0] == 9


def test_a_dataset_on_s3_is_read_through_the_chosen_cache(
    stories, s3, s3_server, tmp_path, monkeypatch
):
    bucket = s3fs.S3FileSystem(endpoint_url=s3_server.url, skip_instance_cache=True)
    files = [path for path in stories.rglob("*") if path.is_file()]
    bucket.pipe({f"{s3}/{path.relative_to(stories)}": path.read_bytes() for path in files})
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "by-variable"))
    for folder, options, used in [
        ("off", {"cache_dir": tmp_path / "off", "cache_size": 0}, False),
        ("by-argument", {"cache_dir": tmp_path / "by-argument", "cache_size": 10**8}, True),
        ("by-variable", {}, True),
    ]:
        url = tokenmill.open_dataset(s3, cache_size=0).url
        loader = tokenmill.open_dataset(url, **options)["train"].loader(16, 4, seed=5, start=12)
        assert digest(first(loader)) == "5d301cfed8beb539"
        assert any(path.is_file() for path in (tmp_path / folder).rglob("*")) == used


def test_a_split_gives_documents_tokens_and_origins(train, train_ids):
    assert isinstance(train, tokenmill.Split)
    assert train.document(0).tolist() == FIRST_DOCUMENT
    assert train.tokens(start=10, stop=3200).tolist() == train_ids[10:3200]
    assert train.document_span(1) == (18, 38)
    assert [train.document_at(token) for token in (17, 18)] == [0, 1]
    origin = train.origin(train.document_at(100))
    assert isinstance(origin, tokenmill.Origin)
    assert (origin.source, origin.file, origin.member) == ("web", "first.jsonl", None)
    assert (origin.record, origin.document) == (5, 4)


def test_the_part_from_one_source_is_a_split(train, train_ids):
    assert train.sources == ["web", "notes"]
    notes = train.source(name="notes")
    assert (notes.document_count, notes.token_count) == (6, 164)
    assert notes.tokens(0, 164).tolist() == train_ids[-164:]


def test_an_epoch_has_every_window_once_and_ends_in_masked_rows(train, train_ids):
    loader = train.loader(seq_len=16, global_batch_size=4, epochs=1)
    batches = list(loader)
    assert isinstance(loader, tokenmill.Loader)
    assert isinstance(batches[0], tokenmill.Batch)
    assert loader.samples_per_epoch == 203
    assert [batch.consumed for batch in batches] == [*range(4, 203, 4), 203]
    assert batches[0].inputs.dtype == batches[0].targets.dtype == np.int64
    assert batches[-1].lengths.tolist() == [16, 16, 16, 0]
    rows = [
        (i.tolist(), t.tolist()) for b in batches for i, t in zip(b.inputs, b.targets, strict=True)
    ]
    windows = [(train_ids[n : n + 16], train_ids[n + 1 : n + 17]) for n in range(0, 203 * 16, 16)]
    assert sorted(rows[:203]) == sorted(windows)
    assert rows[203][1] == [MASKED] * 16


def test_ranks_take_consecutive_slices_and_a_loader_goes_on_where_it_stopped(train):
    loader = train.loader(16, 4, seed=5, start=8)
    assert first(loader).consumed == loader.start == 12
    whole = first(loader)
    assert digest(whole) == "5d301cfed8beb539"
    half = first(train.loader(16, 4, seed=5, start=12, rank=1, world_size=2))
    assert half.inputs.tolist() == whole.inputs[2:].tolist()
    assert loader.sample(13).inputs.tolist() == whole.inputs[1:2].tolist()


def test_a_sample_names_its_documents(train):
    (origin,) = train.loader(16, 4).origins(3)
    assert origin[:5] == ("web", "first.jsonl", None, 4, 3)


def test_packing_makes_every_token_an_input_once(train, train_ids):
    loader = train.loader(64, 1, packing=True, epochs=1)
    rows = [batch.inputs[0, : batch.lengths[0]].tolist() for batch in loader]
    assert len(rows) == loader.samples_per_epoch == 53
    assert sorted(itertools.chain(*rows)) == sorted(train_ids)


def test_an_evaluation_has_every_target_in_order_each_time(train, train_ids):
    evaluation = train.evaluation(seq_len=100, global_batch_size=4)
    for _ in range(2):
        targets = np.concatenate([batch.targets.ravel() for batch in evaluation])
        assert targets[targets != MASKED].tolist() == train_ids[1:]
    half = first(train.evaluation(100, 2, rank=1, world_size=2))
    assert half.inputs.tolist() == [train_ids[100:200]]


def test_boundaries_restart_the_positions_with_each_document(train):
    batch = first(train.evaluation(20, 2, boundaries=True))
    assert batch.position_ids.tolist() == [[*range(18), 0, 1], [*range(18), 0, 1]]
    assert batch.cu_seqlens.tolist() == [0, 18, 20, 38, 40]
    assert batch.as_hf().keys() >= {"input_ids", "labels", "position_ids"}
    assert "attention_mask" not in batch.as_hf()
    assert first(train.loader(16, 4, boundaries=True)).position_ids.shape == (4, 16)


def test_a_hugging_face_block_has_unshifted_labels_and_a_mask(train, train_ids):
    block = first(train.source("notes").evaluation(200, 1)).as_hf()
    real = train_ids[-164:-1]
    assert {name: array[0].tolist() for name, array in block.items()} == {
        "input_ids": real + [PAD] * 37,
        "labels": real + [MASKED] * 37,
        "attention_mask": [1] * 163 + [0] * 37,
    }


@pytest.mark.parametrize(
    ("state", "batch", "draw"),
    [
        (STATE, "5d301cfed8beb539", [3, 293, 225, 23, 17, 22]),
        (PACKED_STATE, "5aed76001b16a972", [77, 75, 18, 3, 293, 225]),
        (MIXED_STATE, "ba9a4a7a60f04374", [17, 21, 28, 30, 225, 85]),
    ],
    ids=["windows", "packed", "mixed"],
)
def test_a_state_that_the_release_saved_resumes_at_the_same_batch(train, state, batch, draw):
    data = mixture_of(train) if "shares" in state else train
    loader = data.loader(state["seq_len"], 4, seed=5, packing=state["order"] == "packed")
    loader.load_state_dict(state)
    assert state.items() <= loader.state_dict().items()
    assert digest(first(loader)) == batch
    inputs, targets = loader.get_batch(batch_size=1)
    assert (inputs[0, :6].tolist(), targets[0, :2].tolist()) == (draw, draw[1:3])


@pytest.mark.parametrize("other", [{"seed": 6}, {"seq_len": 32}])
def test_a_state_from_other_settings_is_refused(train, other):
    with pytest.raises(tokenmill.UsageError):
        train.loader(16, 4, seed=5).load_state_dict(STATE | other)


def test_a_state_from_an_earlier_version_goes_on_there(train, stories):
    loader = train.loader(16, 4, seed=5)
    loader.load_state_dict(STATE | {"version": FIRST})
    earlier = tokenmill.open_dataset(stories / "versions" / f"{FIRST}.json")["train"]
    assert digest(first(loader)) == digest(first(earlier.loader(16, 4, seed=5, start=12)))


def test_a_mixture_deals_out_its_weights(train):
    mixture = mixture_of(train)
    assert isinstance(mixture, tokenmill.Mixture)
    epochs = mixture.epochs(samples=1000, seq_len=16)
    assert epochs == {"stories/train/web": 3.90625, "stories/train/notes": 25.0}
    loader = mixture.loader(seq_len=16, global_batch_size=4, seed=5, start=12)
    assert [loader.origins(sample)[0].source for sample in range(40)].count("notes") == 10
    half = first(mixture.loader(16, 4, seed=5, start=12, rank=1, world_size=2, boundaries=True))
    assert half.inputs.tolist() == first(loader).inputs[2:].tolist()
    assert half.position_ids.shape == (2, 16)


def test_parts_with_different_tokenizers_are_not_mixed(train, frozen):
    other = tokenmill.open_dataset(frozen / "datasets" / "formats")["train"]
    with pytest.raises(tokenmill.UsageError):
        tokenmill.mix({train: 0.5, other: 0.5})


@pytest.mark.interop
def test_pytorch_gets_the_loaders_batches_and_the_splits_windows(train, train_ids):
    import torch
    from torch.utils.data import DataLoader

    from tokenmill.pytorch import Batches, Windows

    loader = train.loader(16, 4, seed=5, start=12)
    batch = first(DataLoader(Batches(loader), batch_size=None, num_workers=1))
    wanted = first(train.loader(16, 4, seed=5, start=12))
    assert batch["inputs"].tolist() == wanted.inputs.tolist()
    assert batch["targets"].tolist() == wanted.targets.tolist()
    loader.start = batch["consumed"]
    assert loader.state_dict()["start"] == 16

    blocks = Batches(train.evaluation(16, 1), hf=True, device="cpu")
    assert first(blocks)["labels"].tolist() == [train_ids[:16]]
    inputs, targets = Batches(loader).get_batch(batch_size=3)
    assert (inputs.dtype, inputs.shape) == (torch.int64, (3, 16))
    assert torch.equal(inputs[:, 1:], targets[:, :-1])

    windows = Windows(train, seq_len=16)
    assert len(windows) == 203
    assert first(DataLoader(windows, batch_size=2))["targets"].ravel().tolist() == train_ids[1:33]
    assert Windows(train, 16, hf=True, device="cpu")[1]["input_ids"].tolist() == train_ids[16:32]
