"""No reply reaches a model without its prompt, unless the user asks for that."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from support.chats import build_chats, chats
from tokenmill import UsageError

SEQ_LEN = 150


def pieces(loader):
    """Each run of tokens that attends to itself, apart from padding."""
    for batch in loader:
        is_token = (np.arange(loader.seq_len) < batch.lengths[:, None]).ravel()
        for start, stop in zip(batch.cu_seqlens, batch.cu_seqlens[1:], strict=False):
            if is_token[start]:
                yield tuple(batch.inputs.ravel()[start:stop].tolist())


def documents(split):
    return [tuple(split.document(n).tolist()) for n in range(split.document_count)]


@pytest.mark.parametrize("long_chats", ["truncate", "drop", "split"])
@pytest.mark.parametrize("kind", ["loader", "evaluation"])
def test_chats_are_packed_and_long_ones_go_as_asked(mixed, kind, long_chats):
    train = mixed.open()["train"]
    options = {"epochs": 1} if kind == "loader" else {}
    with pytest.raises(UsageError, match=f'{train.count_long_chats(SEQ_LEN)} chats.*"truncate"'):
        getattr(train, kind)(SEQ_LEN, 8, **options)

    def cut(document):
        return [document[at : at + SEQ_LEN] for at in range(0, len(document), SEQ_LEN)]

    wanted = Counter(piece for text in documents(train.source("web")) for piece in cut(text))
    for parts in map(cut, documents(train.source("chats"))):
        kept = {"split": parts, "truncate": parts[:1], "drop": parts * (len(parts) == 1)}
        wanted.update(kept[long_chats])
    loader = getattr(train, kind)(SEQ_LEN, 8, long_chats=long_chats, **options)
    assert Counter(pieces(loader)) == wanted


def test_a_mixture_packs_its_chats_and_leaves_its_text_in_windows(mixed):
    dataset = mixed.open()
    loader = dataset.mixture().loader(SEQ_LEN, 4, long_chats="drop")
    whole = set(documents(dataset["train"].source("chats")))
    start = dataset.special_tokens.id("<|im_start|>")
    found = [piece for piece in pieces(loader) if start in piece]
    assert found and whole.issuperset(found)
    web = [n for n in range(loader.samples_per_epoch) if loader.origins(n)[0].source == "web"]
    assert {loader.sample(n).lengths[0] for n in web} == {SEQ_LEN}


def test_a_state_keeps_its_choices(mixed):
    train = mixed.open()["train"]
    state = next(iter(train.loader(SEQ_LEN, 4, long_chats="drop"))).state
    with pytest.raises(UsageError, match="saved with long_chats 'drop'"):
        train.loader(SEQ_LEN, 4, long_chats="split").load_state_dict(state)
    windows, default = train.loader(1024, 4, packing=False), train.loader(1024, 4)
    default.load_state_dict(next(iter(windows)).state)
    assert np.array_equal(next(iter(default)).inputs, next(iter(windows)).inputs)


def test_dropping_every_chat_is_refused(mixed):
    with pytest.raises(UsageError, match=r"No chat of .* fits"):
        mixed.open()["train"].source("chats").loader(4, 4, long_chats="drop")


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_the_stop_tokens_are_published_and_copied(tmp_path, cli, train_on):
    built = build_chats(tmp_path, chats(20), {"train_on": train_on})
    wanted = [built.open().special_tokens.id(name) for name in ("eos", "<|im_end|>")]
    cli("copy", built.folder, tmp_path / "copy")
    config = Path(tmp_path, "copy", built.manifest["tokenizer_path"]).with_name(
        "generation_config.json"
    )
    assert json.loads(config.read_text())["eos_token_id"] == wanted == built.open().stop_token_ids


def test_a_released_version_has_stop_tokens_too(shared):
    released = tokenmill.open_dataset(Path(__file__).parents[2] / "compat" / "format-v2")
    assert released.stop_token_ids == [released.special_tokens.id(n) for n in ("eos", "<|im_end|>")]
    assert shared.open().stop_token_ids == [shared.open().special_tokens.id("eos")]
