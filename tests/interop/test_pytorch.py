"""The PyTorch datasets under workers and ranks, and the example that trains a model."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from support.building import contents
from support.corpora import write
from support.processes import torchrun

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore:This DataLoader will create")]
ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def remote(shared, s3):
    return write(s3, contents(shared.folder)) + "/manifest.json"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_loaders_batches_in_order(shared, remote, tmp_path, method):
    from torch.utils.data import DataLoader

    from tokenmill.pytorch import Batches, Windows

    train = tokenmill.open_dataset(remote, cache_dir=tmp_path)["train"]
    train.document(0)  # the parent has a connection open when it forks
    settings = {
        "seq_len": 1000,
        "global_batch_size": 16,
        "start": 32,
        "epochs": 1,
        "boundaries": True,
    }
    options = {"num_workers": 3, "multiprocessing_context": method}
    found = list(DataLoader(Batches(train.loader(**settings)), batch_size=None, **options))
    wanted = list(shared.open()["train"].loader(**settings))
    assert [batch["consumed"] for batch in found] == [batch.consumed for batch in wanted]
    assert [batch["state"] for batch in found] == [batch.state for batch in wanted]
    for ours, theirs in zip(wanted, found, strict=True):
        assert all(
            np.array_equal(theirs[name], getattr(ours, name))
            for name in ("inputs", "targets", "position_ids")
        )

    windows = np.concatenate(
        [batch["targets"] for batch in DataLoader(Windows(train, 1000), 16, **options)]
    )
    assert np.array_equal(
        windows.ravel(),
        np.concatenate(shared.documents())[1 : 1 + (train.token_count - 1) // 1000 * 1000],
    )


def test_persistent_workers_repeat_an_evaluation_and_never_a_training_batch(shared):
    from torch.utils.data import DataLoader

    from tokenmill.pytorch import Batches

    train = shared.open()["train"]
    options = {"batch_size": None, "num_workers": 2, "persistent_workers": True}
    evaluation = DataLoader(Batches(train.evaluation(1000, 16)), **options)
    first, second = ([batch["consumed"] for batch in evaluation] for _ in range(2))
    assert first == second == [batch.consumed for batch in train.evaluation(1000, 16)]
    training = DataLoader(Batches(train.loader(32, 4)), **options)
    assert next(iter(training))["consumed"] == 4
    with pytest.raises(tokenmill.UsageError, match="without persistent_workers"):
        next(iter(training))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_model_sees_packed_documents_as_if_each_were_alone(shared, attention):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=400, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = LlamaForCausalLM(config).eval()
    model.set_attn_implementation(attention)
    batch = next(iter(shared.open()["train"].loader(1024, 8, packing=True, boundaries=True)))
    block = {name: torch.from_numpy(array) for name, array in batch.as_hf().items()}
    parts = block["input_ids"].flatten().split(np.diff(batch.cu_seqlens).tolist())
    documents = [part[None] for part in parts if len(part) > 1 and part.any()]  # pad is 0
    assert len(documents) > 8
    counts = [document.numel() - 1 for document in documents]
    with torch.no_grad():
        alone = [model(document, labels=document).loss for document in documents]
        together = model(**block).loss.item()
    assert together == pytest.approx(np.average(alone, weights=counts), rel=1e-5)


def test_devices_and_blocks(shared):
    from tokenmill.pytorch import Batches, Windows

    train = shared.open()["train"]
    batches = Batches(train.loader(32, 4), device="meta")
    assert next(iter(batches))["inputs"].is_meta
    assert [(tensor.is_meta, tensor.shape) for tensor in batches.get_batch(3)] == [
        (True, (3, 32))
    ] * 2
    blocks = Windows(train, 1000, hf=True)
    assert len(blocks) == len(Windows(train, 1000)) + 1
    assert blocks[-1].keys() == {"input_ids", "attention_mask", "labels"}
    assert blocks[-1]["attention_mask"].sum() == (train.token_count - 1) % 1000


def test_two_torchrun_ranks_share_each_global_batch(shared, remote, tmp_path):
    import torch

    torchrun("support.ranks", remote, tmp_path / "steps")
    wanted = [
        batch.inputs
        for batch in itertools.islice(shared.open()["train"].loader(32, 8, start=16), 5)
    ]
    assert np.array_equal(torch.load(tmp_path / "steps"), wanted)


def test_the_example_learns_and_resumes_exactly(remote, tmp_path):
    import torch

    def train(steps, name):
        command = [
            sys.executable,
            ROOT / "examples" / "train_gpt2.py",
            remote,
            "--steps",
            str(steps),
            "--checkpoint",
            tmp_path / name,
        ]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    unbroken = train(40, "unbroken")
    first, last = map(float, re.findall(r"validation loss ([\d.]+), perplexity", unbroken))
    assert unbroken.startswith("386,400 parameters")
    assert last < first - 0.5
    train(15, "resumed")
    assert train(40, "resumed").splitlines()[-1] == unbroken.splitlines()[-1]
    ours, theirs = (torch.load(tmp_path / name)["model"] for name in ("resumed", "unbroken"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_the_documented_install_for_a_training_image(remote, shared, tmp_path):
    packages = re.search(
        r"pip install ([\w ]+)\npip install --no-deps", (ROOT / "docs" / "training.md").read_text()
    )[1]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin" / "python"
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "-q",
        "-c",
        ROOT / "constraints.txt",
    ]
    subprocess.run([*install, *packages.split()], check=True)
    script = "import sys, tokenmill; train = tokenmill.open_dataset(sys.argv[1])['train']"
    script += "; print(next(iter(train.loader(8, 1))).inputs.tolist())"
    done = subprocess.run(
        [python, "-c", script, remote],
        env=os.environ | {"PYTHONPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == str(
        next(iter(shared.open()["train"].loader(8, 1))).inputs.tolist()
    ), done.stderr
