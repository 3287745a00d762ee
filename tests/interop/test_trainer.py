"""Hugging Face's Trainer, the examples that use it, and what a model learns from masks."""

import itertools
import json
import math
import random
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from support.building import build
from support.chats import build_chats, chat, chats
from support.corpora import jsonl, texts, write
from support.moving import flat, moved, take, tokens_in
from support.processes import torchrun

pytestmark = pytest.mark.interop
EXAMPLES = Path(__file__).parent.parent.parent / "examples"


def test_two_processes_resume_exactly_after_a_new_version_is_published(s3, data, tmp_path):
    write(data, {"web/a.jsonl": jsonl(texts(300)), "chats.jsonl": jsonl(chats(300, 1, 2))})
    sources = [
        {"name": "web", "path": str(data / "web")},
        {"name": "chats", "path": str(data / "chats.jsonl"), "chat": True},
    ]
    mixture = [
        {"tokens": "6.4k", "weights": {"web": 3, "chats": 1}},
        {"tokens": 3210, "weights": {"web": 0.2, "chats": 0.8}},
    ]
    first = build(s3, sources, mixture=mixture)
    torchrun("support.trainer", first.folder, tmp_path, "before")
    write(data, {"web/0.jsonl": jsonl(texts(9, 5))})
    assert build(s3, sources, mixture=mixture).version != first.version
    torchrun("support.trainer", first.folder, tmp_path, "after")

    ranks = [
        json.loads((tmp_path / f"before-{rank}.json").read_text())
        | json.loads((tmp_path / f"after-{rank}.json").read_text())
        for rank in (0, 1)
    ]
    for runs in ranks:
        assert len(runs["stopped"]["seen"]) == 36  # That is past the first phase's 200 samples.
        assert runs["stopped"]["seen"] + runs["resumed"]["seen"] == runs["unbroken"]["seen"]
        assert runs["resumed"]["weights"] == runs["unbroken"]["weights"]
        assert runs["theirs"]["seen"] == runs["unbroken"]["seen"]
    steps = zip(*(runs["unbroken"]["seen"] for runs in ranks), strict=True)
    wanted = first.open().mixture().loader(32, 6, seed=3, long_chats="truncate")
    assert [one + other for one, other in steps] == [
        batch.as_hf()["labels"].tolist() for batch in wanted
    ]


def test_a_run_resumes_with_another_batch_size_and_each_epoch_has_its_own_order(tmp_path):
    from support.trainer import Stop, arguments, record, tiny_llama
    from tokenmill.pytorch import Trainer

    train = build_chats(tmp_path, chats(60, words=2)).open()["train"]

    def run(rows, callbacks=(), resume=False):
        settings = arguments(tmp_path / "run", per_device_train_batch_size=rows, num_train_epochs=2)
        options = {"seq_len": 128, "long_chats": "drop", "callbacks": list(callbacks)}
        trainer = Trainer(
            tiny_llama(400), settings, train_dataset=train, eval_dataset=train, **options
        )
        seen = record(trainer)
        trainer.train(resume_from_checkpoint=resume)
        assert math.isfinite(trainer.evaluate()["eval_loss"])
        return [row for batch in seen for row in batch if max(row) >= 0]

    wanted = train.loader(128, 1, seed=42, epochs=2, long_chats="drop")
    assert run(4, [Stop(3)]) + run(7, resume=True) == [
        batch.as_hf()["labels"][0].tolist() for batch in wanted
    ]


def test_a_model_that_is_trained_on_chats_stops_at_the_end_of_its_reply(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    from support.trainer import arguments, tiny_llama
    from tokenmill.pytorch import Trainer

    built = build_chats(tmp_path, [chat(f"Question {n}?", "Yes, it is.") for n in range(100)])
    dataset, folder = built.open(), Path(built.folder, built.manifest["tokenizer_path"]).parent
    assert GenerationConfig.from_pretrained(folder).eos_token_id == dataset.stop_token_ids
    tokenizer = AutoTokenizer.from_pretrained(folder)
    settings = arguments(tmp_path / "run", max_steps=60, learning_rate=3e-2)
    model = tiny_llama(dataset.vocab_size, hidden_size=32)
    trainer = Trainer(
        model, settings, train_dataset=dataset, seq_len=64, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    prompt = tokenizer.apply_chat_template(
        chat("Question 7?")["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    written = saved.generate(**prompt, max_new_tokens=40)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "Yes, it is.<|im_end|>"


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
            model(**batch).loss.backward()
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


def test_a_run_moves_on_twice_and_its_checkpoint_says_what_it_trained_on(corpus, cli, tmp_path):
    from support.trainer import Stop, arguments, record, tiny_llama
    from tokenmill.pytorch import Trainer

    def run(rows, stop=None, resume=True, vocab_size=None):
        dataset = tokenmill.open_dataset(corpus.publish({"id_field": "id"}).url)
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 2}
        trainer = Trainer(
            tiny_llama(vocab_size or dataset.vocab_size, hidden_size=4),
            arguments(tmp_path / "run", **sizes),
            train_dataset=dataset,
            seq_len=64,
            callbacks=[Stop(stop)],
        )
        seen = record(trainer)
        trainer.train(resume_from_checkpoint=resume, move_on=True)
        trainer.save_model()
        return [set(flat(flat(seen[at : at + 2]))) - {-100} for at in range(0, len(seen), 2)]

    for records in corpus.files.values():
        del records[60:]
    steps = run(2, stop=3, resume=False)
    del corpus.files[min(corpus.files)][:20]
    with pytest.raises(tokenmill.UsageError, match="Resize the model"):
        run(3, vocab_size=100)
    steps += run(3, stop=5)
    corpus.add_file("a", 30)
    steps += run(4)
    train = corpus.built.open()["train"]
    assert sum(map(len, steps)) == len(set().union(*steps))
    # A label is masked where a row has pieces of several runs of text.
    assert len(set(tokens_in(train)).difference(*steps)) < 30
    found = cli("find", corpus.built.folder, "--id", "k3", "--state", tmp_path / "run", "--json")
    for match in found.json["matches"]:
        version = tokenmill.open_dataset(corpus.built.folder, version=match["version"])
        tokens = version["train"].document(match["document"]).tolist()
        assert match["steps"] == [n for n, own in enumerate(steps) if not own.isdisjoint(tokens)]
    assert any(match["trained"] for match in found.json["matches"])


def test_a_moved_state_comes_whole_through_pytorchs_distributed_checkpoint(corpus, tmp_path):
    from torch.distributed import checkpoint

    first = corpus.publish()["train"].loader(32, 4)
    take(first, 20)
    corpus.add_file("a", 30)
    train = corpus.publish()["train"]
    loader, resumed = moved(train, first.state_dict(), 32, 4), train.loader(32, 4)
    take(loader, 20)
    with pytest.warns(UserWarning, match="single process"):
        checkpoint.save({"loader": loader}, checkpoint_id=tmp_path / "saved")
        checkpoint.load({"loader": resumed}, checkpoint_id=tmp_path / "saved")
    assert take(resumed, 50) == take(loader, 50)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_an_extended_tokenizer_loads_with_its_template_and_the_example_resizes_a_model(
    name, pretrained, store, data, tmp_path, monkeypatch
):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from support.trainer import tiny_llama

    model = shutil.copytree(pretrained(name, common="gpt2" in name), tmp_path / "model")
    write(data, {"a.jsonl": jsonl(texts(300))})
    built = build(store, data, tokenizer={"load": str(model), "extend": 200})
    old = AutoTokenizer.from_pretrained(model)
    tiny_llama(len(old)).save_pretrained(model)
    monkeypatch.setattr(sys, "argv", ["", str(model), built.folder, "--output", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/resize_model.py"), run_name="__main__")

    published = Path(built.folder, built.manifest["tokenizer_path"]).parent
    for new in map(AutoTokenizer.from_pretrained, (published, tmp_path)):
        assert (len(new), new.chat_template) == (len(old) + 200, old.chat_template)
        assert (new.eos_token, new.eos_token_id) == (old.eos_token, old.eos_token_id)
        ids = new(texts(300), split_special_tokens=True)["input_ids"]
        assert ids == [document[:-1] for document in built.documents()]
    assert "slower" not in " ".join(built.result.warnings)
    resized, last = AutoModelForCausalLM.from_pretrained(tmp_path), len(new) - 1
    parts = [
        own.id for own in old.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(last))
    ]
    for rows in (resized.get_input_embeddings().weight, resized.get_output_embeddings().weight):
        assert torch.allclose(rows[last], rows[parts].mean(dim=0))
