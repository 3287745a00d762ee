"""Documents in a row never attend to each other: each set-up is right, or is refused."""

from pathlib import Path

import pytest

import tokenmill
from support.building import build
from support.chats import build_chats, chats
from support.corpora import jsonl, texts, write
from tokenmill import UsageError

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_chats(tmp_path_factory.mktemp("chats"), chats(80, words=2))


@pytest.fixture(scope="module")
def tokenizer(built):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        Path(built.folder, built.manifest["tokenizer_path"]).parent
    )


@pytest.fixture
def model_with(monkeypatch):
    """Gives a model. FlashAttention has `transformers`' own dispatch, and kernels in PyTorch."""
    import torch
    from transformers import modeling_flash_attention_utils as flash

    from support.trainer import tiny_llama

    def dense(q, k, v, causal=False, softmax_scale=None, **_):
        q, k, v = (part.transpose(-2, -3) for part in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, is_causal=causal, scale=softmax_scale).transpose(-2, -3)

    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale=None
    ):
        lengths = cu_seqlens_q.diff().tolist()
        assert cu_seqlens_q.dtype == torch.int32 and cu_seqlens_q.equal(cu_seqlens_k)
        assert q.ndim == 3 and max_seqlen_q == max_seqlen_k >= max(lengths)
        parts = zip(*(part.split(lengths) for part in (q, k, v)), strict=True)
        return torch.cat([dense(*part, causal, softmax_scale) for part in parts])

    def make(attention):
        model = tiny_llama(400, initializer_range=0.5)
        if attention.startswith("flash"):
            kernels = dense, varlen, None, flash._pad_input, flash._unpad_input
            monkeypatch.setattr(flash, "_lazy_imports", lambda *_, **__: kernels)
            monkeypatch.setattr(flash, "_loaded_implementation", None)
        model.config._attn_implementation = attention
        return model

    return make


def moves_another_document(model, inputs):
    """Changes the first document of each row, and looks at the logits of the others."""
    import torch

    is_first = (inputs["position_ids"] == 0).cumsum(1) == 1
    changed = inputs | {"input_ids": torch.where(is_first, 77, inputs["input_ids"])}
    with torch.no_grad():
        before, after = (model(**one).logits for one in (inputs, changed))
    assert len(is_first) > 1 and not is_first.all()
    assert not torch.allclose(before[is_first], after[is_first], atol=1e-3)
    return not torch.allclose(before[~is_first], after[~is_first], atol=1e-3)


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
def test_a_batch_keeps_its_documents_apart(built, model_with, attention):
    import torch

    from tokenmill.pytorch import Batches

    model, loader = model_with(attention), built.open()["train"].loader(256, 4)
    arrays = next(iter(loader)).as_hf()
    converted = {name: torch.from_numpy(array) for name, array in arrays.items()}
    for inputs in (converted, next(iter(Batches(loader, hf=True)))):
        assert not moves_another_document(model, inputs)
    bare = {name: converted[name] for name in ("input_ids", "position_ids")}
    assert moves_another_document(model, bare)


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_our_trainer_keeps_them_apart_with_a_tokenizer(
    built, tokenizer, model_with, attention, tmp_path
):
    from support.trainer import arguments
    from tokenmill.pytorch import Trainer

    model, settings = model_with(attention), arguments(tmp_path, max_steps=1, use_cache=True)
    trainer = Trainer(
        model, settings, train_dataset=built.open(), seq_len=256, processing_class=tokenizer
    )
    assert not moves_another_document(model, next(iter(trainer.get_train_dataloader())))
    assert trainer.train().global_step == 1


def test_a_model_that_ignores_positions_is_refused(built, tmp_path):
    from transformers import BloomConfig, BloomForCausalLM

    from support.trainer import arguments
    from tokenmill.pytorch import Trainer

    model = BloomForCausalLM(BloomConfig(vocab_size=400, hidden_size=16, n_layer=1, n_head=2))
    options = {
        "args": arguments(tmp_path, max_steps=1),
        "train_dataset": built.open(),
        "seq_len": 256,
    }
    with pytest.raises(UsageError, match=r"BloomForCausalLM does not keep.*boundaries=False"):
        Trainer(model, **options).train()
    assert Trainer(model, boundaries=False, **options).train().global_step == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("tokenizer", "adds an attention_mask"),
        ("collator", "overwrites the labels"),
        ("flash", "With FlashAttention and several rows"),
        ({"use_cache": True}, "With use_cache"),
        ({"train_sampling_strategy": "random"}, "must be read in order"),
        ({"num_train_epochs": 3}, "would repeat"),
        ("endless", "never ends"),
    ],
)
def test_another_trainer_is_refused_where_it_would_go_wrong(
    built, tokenizer, model_with, tmp_path, change, message
):
    from transformers import DataCollatorForLanguageModeling, Trainer

    from support.trainer import arguments
    from tokenmill.pytorch import Samples

    more = change if isinstance(change, dict) else {}
    settings = arguments(tmp_path, **({"train_sampling_strategy": "sequential"} | more))
    loader = built.open()["train"].loader(256, 8, epochs=None if change == "endless" else 1)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(UsageError, match=f"{message}.*tokenmill.pytorch.Trainer"):
        Trainer(
            model_with("flash_attention_2" if change == "flash" else "sdpa"),
            settings,
            data_collator=collator if change == "collator" else None,
            train_dataset=Samples(loader),
            processing_class=tokenizer if change == "tokenizer" else None,
        ).train()


def test_a_data_loader_is_refused_where_it_would_go_wrong(built, tokenizer):
    from torch.utils.data import DataLoader
    from transformers import DataCollatorWithPadding

    from tokenmill.pytorch import Samples, Windows

    train = built.open()["train"]
    with pytest.raises(UsageError, match="must be read in order"):
        next(iter(DataLoader(Samples(train.loader(256, 8)), 8, shuffle=True)))
    padding = DataCollatorWithPadding(tokenizer)
    with pytest.raises(UsageError, match="adds an attention_mask"):
        next(iter(DataLoader(Samples(train.loader(256, 8)), 8, collate_fn=padding)))
    with pytest.raises(UsageError, match="start inside replies"):
        Windows(train, 256)


def test_another_trainer_does_not_resume_in_a_folder_that_has_moved_on(store, data, tmp_path):
    from torch.utils.data import DataLoader
    from transformers import Trainer

    from support.trainer import Stop, arguments, tiny_llama
    from tokenmill.pytorch import Batches, Samples

    def train(folder, **options):
        loader = tokenmill.open_dataset(folder)["train"].loader(16, 8, epochs=1)
        settings = arguments(tmp_path / "run", train_sampling_strategy="sequential")
        trainer = Trainer(
            tiny_llama(400), settings, train_dataset=Samples(loader), callbacks=[Stop(2)]
        )
        trainer.train(**options)

    folder = build(store, write(data, {"a.jsonl": jsonl(texts(20))})).folder
    train(folder)
    build(store, write(data, {"b.jsonl": jsonl(texts(5, 1))}))
    with pytest.raises(UsageError, match="means nothing without its version"):
        train(folder, resume_from_checkpoint=True)

    # A position that the loader's own workers gave out is not in doubt.
    loader = tokenmill.open_dataset(folder)["train"].loader(16, 8, epochs=1)
    for batch in DataLoader(Batches(loader), batch_size=None, num_workers=2):
        loader.start = batch["consumed"]
        assert loader.state_dict() == batch.state


def test_an_hf_export_keeps_them_apart_or_fails(built, tokenizer, model_with, cli, tmp_path):
    from datasets import load_dataset
    from transformers import Trainer

    from support.trainer import arguments

    cli("export", built.folder, "--format", "hf", "--seq-len", 256, "--output", tmp_path / "hf")
    rows = load_dataset(str(tmp_path / "hf"), cache_dir=str(tmp_path / "cache"))["train"]
    model, settings = model_with("sdpa"), arguments(tmp_path / "run", max_steps=1)
    batches = Trainer(model, settings, train_dataset=rows).get_train_dataloader()
    assert not moves_another_document(model, next(iter(batches)))
    with pytest.raises((ValueError, RuntimeError, TypeError)):
        Trainer(model, settings, train_dataset=rows, processing_class=tokenizer).train()
