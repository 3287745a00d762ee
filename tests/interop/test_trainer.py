"""Hugging Face's Trainer, the examples that use it, and what a model learns from masks."""

import itertools
import json
import math
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from support.building import contents
from support.chats import build_chats, chat
from support.corpora import write
from support.processes import torchrun

pytestmark = pytest.mark.interop
EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def test_two_processes_see_each_sample_once_and_resume_exactly(mixed, s3, tmp_path):
    torchrun("support.trainer", write(s3, contents(mixed.folder)), tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for runs in ranks:
        assert len(runs["stopped"]["seen"]) == 36  # That is past the first phase's 200 samples.
        assert runs["stopped"]["seen"] + runs["resumed"]["seen"] == runs["unbroken"]["seen"]
        assert runs["resumed"]["weights"] == runs["unbroken"]["weights"]
    steps = zip(*(runs["unbroken"]["seen"] for runs in ranks), strict=True)
    wanted = mixed.open().mixture().loader(32, 6, seed=3)
    assert [first + second for first, second in steps] == [
        batch.as_hf()["labels"].tolist() for batch in wanted
    ]


def test_a_trainer_that_shuffles_is_refused(shared):
    from torch.utils.data import DataLoader

    from tokenmill.pytorch import Samples

    samples = Samples(shared.open()["train"].loader(32, 8, epochs=1))
    with pytest.raises(tokenmill.UsageError, match='train_sampling_strategy="sequential"'):
        list(DataLoader(samples, 8, shuffle=True))


def test_the_examples_train_on_a_mixture_and_give_bits_per_byte(mixed, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    def run(script, *arguments):
        command = [sys.executable, EXAMPLES / script, mixed.folder, *arguments]
        return subprocess.check_output(command, text=True)

    run("train_with_trainer.py", "--output", tmp_path)
    printed = dict(re.findall(r"(\w+): ([\d.]+) bits", run("bits_per_byte.py", tmp_path)))
    assert printed.keys() == {"web", "chats"}

    # The same figure for plain text, with the bytes taken from the documents themselves.
    dataset, model = mixed.open(), AutoModelForCausalLM.from_pretrained(tmp_path)
    web, eos = dataset["validation"].source("web"), dataset.special_tokens.id("eos")
    ids, nats = torch.from_numpy(web.tokens(0, web.token_count).astype(np.int64)), 0.0
    for start in range(0, len(ids) - 1, 128):
        window = ids[start : start + 129]
        logits = model(window[None, :-1]).logits[0]
        nats += torch.nn.functional.cross_entropy(
            logits, window[1:], ignore_index=eos, reduction="sum"
        ).item()
    text = dataset.tokenizer.decode(ids[1:].tolist(), skip_special_tokens=True)
    assert float(printed["web"]) == pytest.approx(nats / math.log(2) / len(text.encode()), abs=1e-3)


def test_a_model_learns_the_replies_and_not_the_prompts(tmp_path):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from tokenmill.pytorch import Batches

    # Each prompt ends as predictably as each reply does, in letters that no reply has.
    draw = random.Random(0).randrange
    records = [chat(f"{draw(10**6)} ABCDEFGHIJ", "klmnopqrst") for _ in range(200)]

    def losses(train_on):
        settings = {"tokenizer": {"train": {"vocab_size": 263}}}  # That leaves room for no merge.
        dataset = build_chats(tmp_path, records, {"train_on": train_on}, **settings).open()
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=263, num_hidden_layers=1, **sizes))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        loader = dataset["train"].loader(128, 4, packing=True, boundaries=True)
        for batch in itertools.islice(Batches(loader, hf=True), 80):
            del batch["consumed"]
            optimizer.zero_grad()
            model(**batch, use_cache=False).loss.backward()
            optimizer.step()
        ids = torch.from_numpy(dataset["train"].document(0).astype(np.int64))
        each = torch.nn.functional.cross_entropy(
            model(ids[None, :-1]).logits[0], ids[1:], reduction="none"
        )
        starts = [ids.tolist().index(dataset.tokenizer.encode(c, framing="none")[0]) for c in "Ak"]
        return [each[start : start + 9].mean().item() for start in starts]

    prompt, reply = losses("assistant")
    assert reply < 0.5 < math.log(263) < prompt
    assert max(losses("all")) < 0.5
