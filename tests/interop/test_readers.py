"""Other projects' own readers take what tokenmill writes."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill.manage.export import export

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module", params=["uint16", "uint32"])
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    spec = json.loads(tokenmill.train_tokenizer(texts(100), vocab_size=400).file)
    spec["model"]["vocab"]["~"] = 70_000 if request.param == "uint32" else 60_000
    write(
        folder,
        {"tokenizer.json": json.dumps(spec), "a.jsonl": jsonl(f"{text}\n~" for text in texts(300))},
    )
    settings = {
        "tokenizer": {"load": str(folder)},
        "shard_size": "50kB",
        "holdout": {"validation": 0.1},
    }
    dataset = build(folder / "store", folder / "a.jsonl", **settings)
    assert dataset.manifest["dtype"] == request.param
    return dataset


def test_megatron_reads_the_shards_as_they_are(built, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import get_blend_from_list

    export(built.folder, "megatron", tmp_path)
    prefixes, weights = get_blend_from_list((tmp_path / "train.txt").read_text().split())
    shards = [IndexedDataset(prefix) for prefix in prefixes]
    assert [shard[n].tolist() for shard in shards for n in range(len(shard))] == built.documents()
    assert weights == [shard.sequence_lengths.sum() for shard in shards]
    assert shards[0].document_indices.tolist() == list(range(len(shards[0]) + 1))


def test_megatron_takes_the_splits_from_one_file(built, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import get_blend_from_list

    export(built.folder, "megatron", tmp_path)
    lists = json.loads((tmp_path / "per_split_data_args.json").read_text())
    train, valid, test = (get_blend_from_list(lists[name]) for name in ("train", "valid", "test"))
    for (prefixes, _), split in ((train, "train"), (valid, "validation")):
        shards = [IndexedDataset(prefix) for prefix in prefixes]
        assert [s[n].tolist() for s in shards for n in range(len(s))] == built.documents(split)
    assert test is None


def test_the_tokenizer_in_datatroves_metadata_loads_as_nanotron_loads_it(built, tmp_path):
    from transformers import AutoTokenizer

    export(built.folder, "datatrove", tmp_path)
    name, _ = (tmp_path / "train" / "00000.ds.metadata").read_text().splitlines()[0].split("|")
    assert AutoTokenizer.from_pretrained(name).get_vocab() == built.reference().get_vocab()


def test_datatrove_reads_tokens_and_document_ends(built, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    export(built.folder, "datatrove", tmp_path)
    size = np.dtype(built.manifest["dtype"]).itemsize
    theirs = DatatroveFolderDataset(
        str(tmp_path / "train"), seq_len=999, token_size=size, return_positions=True
    )
    items = [theirs[number] for number in range(len(theirs))]
    tokens = np.concatenate(built.documents())
    assert (
        np.concatenate([item["input_ids"] for item in items]).tolist()
        == tokens[: len(tokens) // 1000 * 1000].tolist()
    )
    assert (
        items[0]["positions"].tolist()
        == [n for ids in built.documents() for n in range(len(ids))][:1000]
    )


def test_datasets_reads_the_blocks(built, tmp_path):
    import datasets

    export(built.folder, "hf", tmp_path / "out", seq_len=64)
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert list(loaded) == ["train", "validation"]
    for name, split in loaded.items():
        blocks = split.with_format("numpy")[:]
        assert (
            blocks["input_ids"][blocks["attention_mask"] == 1].tolist()
            == np.concatenate(built.documents(name)).tolist()
        )


def test_llmc_headers_and_nanogpts_limit(built, tmp_path):
    export(built.folder, "llmc", tmp_path / "llmc")
    path, tokens = tmp_path / "llmc" / "test_train_000000.bin", np.concatenate(built.documents())
    wide = built.manifest["dtype"] == "uint32"
    assert np.fromfile(path, "<i4", 3).tolist() == [
        *((20240801, 7) if wide else (20240520, 1)),
        len(tokens),
    ]
    assert np.array_equal(np.fromfile(path, built.manifest["dtype"], offset=1024), tokens)
    if wide:
        with pytest.raises(tokenmill.UsageError, match="nanoGPT reads only uint16"):
            export(built.folder, "nanogpt", tmp_path / "nanogpt")


@pytest.mark.parametrize(
    "model",
    [None, "openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"],
)
def test_a_published_folder_loads_in_auto_tokenizer(store, data, pretrained, model):
    from transformers import AutoTokenizer

    settings = (
        {"load": pretrained(model)}
        if model
        else {"train": {"vocab_size": 400, "normalizer": "nfc"}}
    )
    text = "It's plain text, 42 words long ."
    dataset = build(
        store,
        write(data, {"a.jsonl": jsonl([text, *texts(30)])}),
        tokenizer=settings | {"model_max_length": 128},
    )
    theirs = AutoTokenizer.from_pretrained(
        os.path.dirname(f"{dataset.folder}/{dataset.manifest['tokenizer_path']}")
    )
    roles = {
        role: getattr(theirs, f"{role}_token_id") for role in ("pad", "unk", "bos", "eos", "mask")
    }
    assert {
        role: number for role, number in roles.items() if number is not None
    } == dataset.manifest["special_token_ids"]
    assert (theirs.model_max_length, len(theirs)) == (128, dataset.manifest["vocab_size"])
    assert theirs(text, add_special_tokens=False).input_ids == dataset.documents()[0][:-1]


@pytest.mark.parametrize(
    "settings", [{}, {"split_pattern": "gpt4", "normalizer": "nfkc"}, {"normalizer": "nfc"}]
)
def test_a_trained_tokenizer_gives_the_same_ids_under_tokenizers_1(tmp_path, settings):
    documents = [*texts(50), "e\u0301 ﬁ WE'LL 12345\r\n"]
    plain = [text.replace("<", "") for text in documents]
    tokenizer = tokenmill.train_tokenizer(documents, vocab_size=500, **settings)
    tokenizer.save(tmp_path)
    script = (
        "import json, sys, tokenizers; assert tokenizers.__version__.startswith('1.');"
        "loaded = tokenizers.Tokenizer.from_file(sys.argv[1]).compile();"
        "print(json.dumps([list(loaded.encode(text).ids) for text in json.load(sys.stdin)]))"
    )
    environment = os.environ | {"PYTHONPATH": f"{sys.prefix}/tokenizers-1"}
    command = [sys.executable, "-c", script, tmp_path / "tokenizer.json"]
    done = subprocess.run(
        command, input=json.dumps(plain), env=environment, capture_output=True, text=True
    )
    assert json.loads(done.stdout or "null") == list(map(tokenizer.encode, plain)), done.stderr
