"""A real corpus, CORPUS=folder/of/parquet, against `tokenizers`; and a plan of 10,000 shards."""

import itertools
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import shapes
from support.building import build, new_build, recipe_of
from support.corpora import jsonl, write
from support.shapes import trained_by_tokenizers
from tokenmill.corpus import texts
from tokenmill.dataset.versions import read_manifest
from tokenmill.flows.build import read_corpus
from tokenmill.manage.verify import verify
from tokenmill.pipeline.select import select
from tokenmill.pipeline.shard import shard
from tokenmill.tokenizer import engines, training
from tokenmill.tokenizer.settings import TokenizerSettings
from tokenmill.tokenizer.spec import spec_of

pytestmark = pytest.mark.soak


@pytest.fixture
def files():
    if not os.environ.get("CORPUS"):
        pytest.skip("set CORPUS to a folder of Parquet files")
    return sorted(Path(os.environ["CORPUS"]).glob("*.parquet"))


def batches(files):
    return (
        batch[0]
        for path in files
        for batch in pq.ParquetFile(path).iter_batches(200, columns=["text"])
    )


@pytest.mark.parametrize("model", [None, "openai-community/gpt2"])
def test_from_s3_to_s3_every_document_has_the_ids_of_tokenizers(s3, files, model):
    source = write(f"{s3}/in", {path.name: path.read_bytes() for path in files})
    built = build(f"{s3}/store", source, tokenizer={"load": model})
    assert verify(built.folder, read_manifest(built.result.manifest)).damaged == []
    train, reference, numbers = built.open()["train"], built.reference(), itertools.count()
    tokens, eos = train.tokens(0, train.token_count), built.manifest["special_token_ids"]["eos"]
    for batch in batches(files):
        for encoding in reference.encode_batch_fast(
            list(filter(str.strip, batch.to_pylist())), add_special_tokens=False
        ):
            assert tokens[slice(*train.document_span(next(numbers)))].tolist() == [
                *encoding.ids,
                eos,
            ]
    assert next(numbers) == train.document_count


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"split_pattern": "gpt4", "normalizer": "nfc", "min_frequency": 10, "max_token_length": 16},
    ],
    ids=["gpt2", "gpt4"],
)
def test_both_trainers_write_the_same_file(files, settings):
    checked = TokenizerSettings(train=settings)
    ours = training.train((batch.cast(pa.large_binary()) for batch in batches(files)), checked)
    documents = (text for batch in batches(files) for text in batch.to_pylist())
    assert ours.file.decode() == trained_by_tokenizers(documents, checked)


def test_each_shape_of_tokenizer_gives_the_ids_of_tokenizers(files):
    """`tokenizers` needs hours for a gigabyte. With EVERY=100, it gets every 100th document."""
    documents = pa.concat_arrays([batch.cast(pa.large_binary()) for batch in batches(files)])
    merges = shapes.merges_learned_from(documents[:5000], 32_768)
    documents = documents.take(np.arange(0, len(documents), int(os.environ.get("EVERY", 1))))
    for shape in shapes.SHAPES:
        file = shapes.shaped(shape, merges[shape in shapes.BYTE_LEVEL])
        assert engines.fallback_reason(file) is None
        for batch in texts.batches(documents, 1 << 20):
            wanted = engines.ReferenceEngine(spec_of(file)).encode(batch, True)
            assert all(map(np.array_equal, engines.engine(file).encode(batch, True), wanted)), shape


def test_ten_thousand_shards_are_planned(store, data):
    write(data, {"a.jsonl": jsonl(f"Document {number:07}" for number in range(10**6))})
    run = new_build(store, recipe_of(data, shard_size=3000))
    plans = shard(run, select(run, read_corpus(run)))
    print(f"{len(plans):,} shards in {run.runner.statistics['shard'].seconds:.1f} s")
    assert len(plans) > 10_000
    assert sum(plan.document_count for plan in plans) == 10**6
