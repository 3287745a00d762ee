"""Each check can fail, and then nothing is published."""

import os
import shutil

import msgspec
import numpy as np
import pytest

import tokenmill
from support.building import build, contents, flip, one_by_one
from support.corpora import jsonl, texts, write
from tokenmill import DatasetError, storage
from tokenmill.dataset.manifest import encode_manifest, with_version
from tokenmill.dataset.roles import SpecialTokens
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage.verify import verify
from tokenmill.pipeline import accounts, encode
from tokenmill.pipeline.keeping import TokenizerRef
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.engines import GigatokenEngine

EOS = 3


@pytest.fixture
def refused(store, data):
    def check(message, **settings):
        with pytest.raises(DatasetError, match=message):
            build(store, write(data, {"a.jsonl": jsonl(texts(30))}), **settings)
        assert not os.path.exists(f"{store}/datasets/test/log")

    return check


@pytest.mark.parametrize(
    ("place", "token", "message"),
    [
        (-1, 100, "number 29, that does not end with eos"),
        (-2, EOS, 'special token "<.*:eos.>" inside document 29'),
        (0, 100, "number 0, that does not start with bos"),
        (3, 4, 'special token "<.*:mask.>" inside document 0'),
        (3, 1, 'special token "<.*:unk.>" inside document 0'),
        (3, 400, "has id 400, which is not in the vocabulary, in document 0"),
        (3, 100, "document 0, does not have the ids that `tokenizers` gives"),
    ],
    ids=[
        "missing eos",
        "doubled eos",
        "missing bos",
        "special id",
        "unk",
        "past the vocabulary",
        "wrong id",
    ],
)
def test_a_wrong_token_fails(refused, monkeypatch, place, token, message):
    frame = encode.ShardEncoder._frame

    def faulty(*arguments):
        tokens = frame(*arguments)
        tokens[place] = token
        return tokens

    monkeypatch.setattr(encode.ShardEncoder, "_frame", faulty)
    refused(message, framing="bos+eos")


def test_swapped_role_ids_fail(refused, monkeypatch):
    stored = TokenizerRef.put

    def swapped(store, tokenizer):
        roles = tokenizer.special_tokens
        wrong = SpecialTokens({**roles.ids, "bos": 3, "eos": 2}, roles.spellings)
        return msgspec.structs.replace(stored(store, tokenizer), special_tokens=wrong)

    monkeypatch.setattr(TokenizerRef, "put", swapped)
    refused("bos is declared as id 3, but .* is 2; eos is declared as id 2")


def test_two_roles_with_one_id_fail(refused, monkeypatch):
    stored = TokenizerRef.put

    def shared(store, tokenizer):
        roles = tokenizer.special_tokens
        wrong = SpecialTokens(
            {**roles.ids, "pad": 3}, {**roles.spellings, "pad": roles.spelling("eos")}
        )
        return msgspec.structs.replace(stored(store, tokenizer), special_tokens=wrong)

    monkeypatch.setattr(TokenizerRef, "put", shared)
    refused("pad is not spelled")


def test_another_tokenizer_fails(refused, monkeypatch):
    other, engine = tokenmill.train_tokenizer(["other words " * 9], vocab_size=270), engines.engine
    monkeypatch.setattr(engines, "engine", lambda file: engine(other.file))
    refused("does not have the ids that `tokenizers` gives")


@pytest.mark.parametrize(
    ("suffix", "harm", "message"),
    [
        (".bin", lambda url: os.truncate(url, 100), r"\.bin has 100 bytes, not"),
        (".bin", flip, r"\.bin differs from what was written"),
        (".idx", flip, r"\.idx has the SHA-256"),
        (".idx", os.remove, r"\.idx is missing"),
    ],
    ids=["short shard", "flipped bit", "damaged index", "lost index"],
)
def test_a_shard_that_was_stored_wrongly_fails_and_is_encoded_again(
    refused, store, data, suffix, harm, message
):
    def faulty_disk(stage, place, jobs):
        for name, file in storage.walk(f"{store}/datasets").items():
            if stage == "validate" and name.endswith(suffix):
                harm(file.url)
        return one_by_one(stage, place, jobs)

    refused(message, execute=faulty_disk)
    assert build(store, data).texts() == texts(30)


def test_a_shard_that_is_written_again_is_validated_again(store, data):
    def faulty_disk(stage, place, jobs):
        results = one_by_one(stage, place, jobs)
        if stage == "encode":
            flip(shard)
        return results

    built = build(store, write(data, {"a.jsonl": jsonl(texts(30))}))
    os.remove(shard := f"{built.folder}/{built.shards()[0]['path']}")
    with pytest.raises(DatasetError, match=r"\.bin differs from what was written"):
        build(store, data, execute=faulty_disk)


def test_an_index_that_is_lost_after_validation_is_written_again(store, data):
    lost = []

    def losing_disk(stage, place, jobs):
        if stage == "publish" and not lost:
            files = storage.walk(f"{store}/datasets").values()
            lost.append(next(file.url for file in files if file.url.endswith(".idx")))
            os.remove(lost[0])
        return one_by_one(stage, place, jobs)

    built = build(store, write(data, {"a.jsonl": jsonl(texts(30))}), execute=losing_disk)
    assert f"{lost[0]} went missing during the build" in built.result.warnings[0]
    assert built.texts() == texts(30)


def test_the_last_block_of_a_shard_is_compared_with_the_reference(refused, monkeypatch):
    whole = encode.ShardEncoder.encode

    def wrong_at_the_end(self, block, parts):
        for tokens in whole(self, block):
            if block[-1].as_py() == texts(30)[-1].encode():
                tokens[-2] = 100
            yield tokens

    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_BYTES", 1000)
    monkeypatch.setattr("tokenmill.sources.formats.reader.BATCH_RECORDS", 5)
    monkeypatch.setattr(encode.ShardEncoder, "encode", wrong_at_the_end)
    refused("document 29, does not have the ids that `tokenizers` gives")


def test_an_id_that_would_wrap_around_fails(store, data, monkeypatch):
    whole = GigatokenEngine.encode

    def wrapping(self, texts, parallel):
        found = whole(self, texts, parallel)  # One text alone is the engine's own trial.
        return found._replace(ids=found.ids + np.uint32((len(texts) > 1) << 16))

    monkeypatch.setattr(GigatokenEngine, "encode", wrapping)
    with pytest.raises(RuntimeError, match="past the vocabulary"):
        build(store, write(data, {"a.jsonl": jsonl(texts(30))}))


def test_a_lost_document_fails(refused, monkeypatch):
    whole = encode.ShardEncoder.encode
    monkeypatch.setattr(
        encode.ShardEncoder, "encode", lambda self, texts, _: whole(self, texts[:-1])
    )
    refused("does not hold the 30 documents planned")


def test_accounts_that_do_not_add_up_fail(refused, monkeypatch):
    records = accounts.source_records
    monkeypatch.setattr(
        accounts,
        "source_records",
        lambda *args: [msgspec.structs.replace(r, records_read=31) for r in records(*args)],
    )
    refused("read 31 records, but its shards hold 30 and 0 were dropped")


def test_text_that_does_not_decode_back_fails(refused, monkeypatch):
    monkeypatch.setattr(
        "tokenmill.tokenizer.spec.TokenizerSpec.normalize", lambda self, text: text.upper()
    )
    refused("does not decode to its text")


def test_verify_names_every_damaged_object_and_repair_fixes_them(any_store, data):
    write(data, {"a.jsonl": jsonl(texts(200)) + b"bad\n"})
    settings = {"shard_size": "40kB", "max_bad_records": 1}
    built = build(any_store, data, **settings)
    manifest, before = read_manifest(built.result.manifest), contents(built.folder)
    assert verify(built.folder, manifest).damaged == []

    first, second, third, *_ = built.shards()
    flipped = {first["path"], second["index_path"], third["chunks_path"], third["statistics_path"]}
    flipped |= {first["origins_path"], manifest.rejects_path, manifest.tokenizer_config_path}
    for path in flipped:
        flip(f"{built.folder}/{path}", 3)
    storage.remove(f"{built.folder}/{second['path']}")
    assert {item.path for item in verify(built.folder, manifest).damaged} == flipped | {
        second["path"]
    }
    assert [item.path for item in verify(built.folder, manifest, quick=True).damaged] == [
        second["path"]
    ]

    flip(f"{built.folder}/{manifest.tokenizer_path}")
    flip(f"{built.folder}/versions/{built.version}.json", 40)
    assert len(verify(built.folder, manifest).damaged) == len(flipped) + 3
    assert build(any_store, data, repair=True, **settings).version == built.version
    assert contents(built.folder) == before


def test_a_quick_check_finds_an_empty_file_of_unknown_size(shared, tmp_path):
    folder = str(shutil.copytree(shared.folder, tmp_path / "copy"))
    manifest = read_manifest(f"{folder}/manifest.json")
    storage.write(f"{folder}/{manifest.tokenizer_config_path}", b"")
    (damage,) = verify(folder, manifest, quick=True).damaged
    assert (damage.path, damage.problem) == (manifest.tokenizer_config_path, "is empty")


def test_verify_checks_the_roles_against_the_tokenizer(shared, tmp_path):
    folder = str(shutil.copytree(shared.folder, tmp_path / "copy"))
    manifest = read_manifest(f"{folder}/manifest.json")
    ids = manifest.special_token_ids | {"pad": 4, "mask": 0}
    wrong = with_version(msgspec.structs.replace(manifest, special_token_ids=ids))
    storage.write(f"{folder}/versions/{wrong.version}.json", encode_manifest(wrong))
    (damage,) = verify(folder, wrong).damaged
    assert "pad is declared as id 4" in damage.problem
