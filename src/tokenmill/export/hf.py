"""Writes Parquet files for `datasets.load_dataset`, with `seq_len` tokens in each row."""

import itertools
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

import numpy as np

from tokenmill import progress
from tokenmill.export import formats
from tokenmill.export.source import ExportSource, TokenBatch, Tokens, recut, rows_in_a_batch
from tokenmill.loader.batch import IGNORED, padding_id, token_mask
from tokenmill.report.card import card

_Rows = dict[str, Tokens]

_LOADING = """\
from datasets import load_dataset
from transformers import Trainer, default_data_collator

dataset = load_dataset("path/of/this/folder")
Trainer(model, args, train_dataset=dataset["train"], data_collator=default_data_collator)"""
_PACKED = """\
# A row holds several documents, which position_ids keep apart. Its attention_mask is null, so that
# a collator which would spoil that fails. With FlashAttention, use one row in a batch.
"""


def hf(source: ExportSource, folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    manifest, seq_len = source.files.manifest, source.seq_len
    is_packed = any(map(source.has_chats, manifest.splits))
    types = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int64()}
    types |= {"position_ids": pa.int32()} if is_packed else {}
    schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
    group_tokens = rows_in_a_batch(seq_len) * seq_len
    groups_in_file = max(1, formats.FILE_TOKENS // group_tokens)

    def row_group(rows: _Rows) -> pa.Table:
        offsets = np.arange(0, rows["labels"].size + 1, seq_len, dtype=np.int32)
        if is_packed and "position_ids" not in rows:  # Every split needs the same columns.
            rows["position_ids"] = np.arange(rows["labels"].size) % seq_len
        columns = {name: pa.ListArray.from_arrays(offsets, rows[name].ravel()) for name in rows}
        if is_packed:
            columns["attention_mask"] = pa.nulls(len(offsets) - 1, pa.list_(pa.int8()))
        return pa.table([columns[name] for name in types], list(types)).cast(schema)

    (folder / "README.md").write_text(card(manifest, _PACKED * is_packed + _LOADING), "utf-8")
    (folder / "data").mkdir()
    names = formats.exported_names(source, lambda split: re.sub(r"\W", "_", split))
    for split, name in names.items():
        file_count = -(-source.token_count(split) // (group_tokens * groups_in_file))
        if is_packed and split in source.loaders:
            groups = _packed_rows(source, split)
        else:
            groups = _blocks(source, split, group_tokens)
        for number in range(file_count):
            path = folder / "data" / f"{name}-{number:05}-of-{file_count:05}.parquet"
            with pq.ParquetWriter(path, schema, compression="zstd") as writer:
                for rows in itertools.islice(groups, groups_in_file):
                    writer.write_table(row_group(rows))


def _packed_rows(source: ExportSource, split: str) -> Iterator[_Rows]:
    for batch in source.loaders[split].share(0, 1):
        arrays, is_row = batch.as_hf(), batch.lengths > 0
        if not source.with_masks:
            is_target = token_mask(batch) & (arrays["position_ids"] > 0)
            arrays["labels"] = np.where(is_target, batch.inputs, IGNORED)
        yield {name: arrays[name][is_row] for name in ("input_ids", "labels", "position_ids")}
        progress.advance(int(batch.lengths.sum()) * source.files.manifest.token_type.itemsize)


def _blocks(source: ExportSource, split: str, group_tokens: int) -> Iterator[_Rows]:
    """Cuts the documents, end to end, into rows."""

    def rows(slices: Iterable[tuple[int, Tokens]]) -> _Rows:
        tokens, labels = np.concatenate([part for _, part in slices]).T
        padding = (0, -len(tokens) % source.seq_len)
        input_ids = np.pad(tokens, padding, constant_values=padding_id(source.files.manifest))
        return {
            "input_ids": input_ids,
            "attention_mask": np.pad(np.ones_like(tokens), padding),
            "labels": np.pad(labels, padding, constant_values=IGNORED),
        }

    numbered = recut(map(_with_labels, source.batches(split)), itertools.repeat(group_tokens))
    return (rows(slices) for _, slices in itertools.groupby(numbered, itemgetter(0)))


def _with_labels(batch: TokenBatch) -> Tokens:
    """Returns each token beside its label."""
    tokens = batch.tokens.astype(np.int64)
    labels = tokens if batch.mask is None else np.where(batch.mask, tokens, IGNORED)
    return np.stack([tokens, labels], axis=1)
