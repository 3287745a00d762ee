"""Holds one function for each export format, which writes all splits into a folder."""

import gzip
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.export.source import ExportSource, TokenBatch, Tokens, recut
from tokenmill.format.manifest import Manifest
from tokenmill.loader.batch import IGNORED, padding_id
from tokenmill.report.card import card

FILE_TOKENS = 250 * 10**6  # llm.c reads only files under 2 GiB.
_ROW_GROUP_TOKENS = 4 << 20
# llm.c's header starts with a magic number and a version, which depend on the bytes per token.
_LLMC_HEADERS = {2: (20240520, 1), 4: (20240801, 7)}


def _write(path: Path, parts: Iterable[Tokens]) -> None:
    with path.open("xb") as file:  # This fails rather than overwrite another split's file.
        for part in parts:
            file.write(part.data)


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")


def _metadata(source: ExportSource) -> dict[str, Any]:
    """Returns what a trainer needs to know about the tokens, for the JSON file beside them."""
    names = (
        "name",
        "version",
        "dtype",
        "framing",
        "vocab_size",
        "special_token_ids",
        "tokenizer_sha256",
    )
    fields = {name: getattr(source.files.manifest, name) for name in names}
    mixed = (
        {"mixture": source.files.manifest.recipe["mixture"], "seq_len": source.seq_len}
        if source.mixed
        else {}
    )
    return fields | {"shuffle_seed": source.seed} | mixed


def _short_name(split: str) -> str:
    return "val" if split == "validation" else split


def _exported_names(
    source: ExportSource, name_of: Callable[[str], str], taken: Iterable[str] = ()
) -> dict[str, str]:
    """Returns each split's name in the export, and refuses names that clash or are in `taken`."""
    names: dict[str, str] = {}
    for split in source.files.manifest.splits:
        if (name := name_of(split)) in (*taken, *names.values()):
            raise UsageError(
                f"Split {quoted(split)} would be called {quoted(name)} in this format, and that "
                "name is taken. Rename the split in the recipe, or use --format flat."
            )
        names[split] = name
    return names


def nanogpt(source: ExportSource, folder: Path) -> None:
    """Writes one .bin file for each split, and meta.json."""
    manifest = source.files.manifest
    if manifest.dtype != "uint16":
        raise UsageError(
            "nanoGPT reads only uint16, and this dataset is uint32. Use --format flat."
        )
    for split, name in _exported_names(source, _short_name).items():
        _write(folder / f"{name}.bin", source.tokens(split))
    counts = {_short_name(name): source.token_count(name) for name in manifest.splits}
    _write_json(folder / "meta.json", _metadata(source) | {"token_counts": counts})


def flat(source: ExportSource, folder: Path) -> None:
    """Writes one .bin file for each split, with a .json file that describes it."""
    manifest = source.files.manifest
    for name in manifest.splits:
        written = _write_documents(folder / f"{name}.bin", source.batches(name))
        documents = sum(len(offsets) - 1 for offsets in written)
        counts = {
            "split": name,
            "token_count": source.token_count(name),
            "document_count": documents,
        }
        _write_json(
            folder / f"{name}.json",
            _metadata(source) | counts | {"source_files": _source_files(manifest, name)},
        )


def _source_files(manifest: Manifest, split: str) -> list[dict[str, Any]]:
    """Lists the files of each source that has documents in a split."""
    names = {shard.source for shard in manifest.splits[split].shards}
    return [
        {"source": record.name, "path": file.path, "size": file.size, "sha256": file.sha256}
        for record in manifest.sources
        if record.name in names
        for file in record.files
    ]


def llmc(source: ExportSource, folder: Path) -> None:
    """Writes llm.c's files, in equal sizes because it refuses one that is shorter than a batch."""
    manifest = source.files.manifest
    for name, short in _exported_names(source, _short_name).items():
        count = -(-source.token_count(name) // FILE_TOKENS)
        sizes = [(source.token_count(name) + number) // count for number in range(count)]
        for number, slices in itertools.groupby(recut(source.tokens(name), sizes), itemgetter(0)):
            header = np.zeros(256, "<i4")
            header[:3] = *_LLMC_HEADERS[manifest.token_type.itemsize], sizes[number]
            path = folder / f"{manifest.name}_{short}_{number:06}.bin"
            _write(path, itertools.chain([header], map(itemgetter(1), slices)))


def _group_into_files(batches: Iterator[TokenBatch]) -> Iterator[Iterator[TokenBatch]]:
    """Groups batches into files of about FILE_TOKENS. Use up each group before taking the next."""

    def file(first: TokenBatch) -> Iterator[TokenBatch]:
        size = 0
        for batch in itertools.chain([first], batches):
            yield batch
            size += len(batch.tokens)
            if size >= FILE_TOKENS:
                return

    return map(file, batches)


def _write_documents(path: Path, batches: Iterator[TokenBatch]) -> Iterator[NDArray[np.int64]]:
    """Writes the batches' tokens, and yields the offsets that bound each batch's documents."""
    count = 0
    with path.open("xb") as file:
        for batch in batches:
            file.write(batch.tokens.data)
            yield np.cumsum(np.concatenate([[count], batch.lengths]))
            count += len(batch.tokens)


def datatrove(source: ExportSource, folder: Path) -> None:
    """Writes .ds files, each with an index of where its documents end and a metadata file."""
    if re.search(r"[|\r\n]", source.tokenizer_folder):
        raise UsageError(
            "This format's metadata holds the output's path, and cannot hold one with a bar or a "
            "line break. Choose another --output."
        )
    for split in _exported_names(source, str, ["tokenizer"]):
        (folder / split).mkdir()
        for number, batches in enumerate(_group_into_files(source.batches(split))):
            path = folder / split / f"{number:05}.ds"
            with open(f"{path}.index", "xb") as index:
                for offsets in _write_documents(path, batches):
                    index.write(offsets[1:].astype("<u8").data)
            metadata = _datatrove_metadata(source, token_count=int(offsets[-1]))
            Path(f"{path}.metadata").write_bytes(os.fsencode(metadata))


def _datatrove_metadata(source: ExportSource, token_count: int) -> str:
    """Returns three lines: the tokenizer and its token size, the count, and the count rounded.

    nanotron gives the first field to `AutoTokenizer.from_pretrained`.
    """
    power = (len(str(token_count)) - 1) // 3
    rounded = f"{token_count / 1000**power:.3g} {['', 'k', 'M', 'G'][power]}T"
    token_size = source.files.manifest.token_type.itemsize
    return f"{source.tokenizer_folder}|{token_size}\n{token_count}\n{rounded}"


def olmo(source: ExportSource, folder: Path) -> None:
    """Writes .npy files that have no NumPy header, since OLMo maps them as they are.

    The .csv.gz beside each has a line for each document, with its first offset and its end. A loss
    mask has a byte for each token.
    """
    for split in _exported_names(source, str, ["tokenizer", "meta.json"]):
        (folder / split).mkdir()
        for number, batches in enumerate(_group_into_files(source.batches(split))):
            path = folder / split / f"part-{number:05}.npy"
            if source.with_masks:
                batches = _writing_masks(path.with_name(f"labels_mask-{number:05}.npy"), batches)
            with gzip.GzipFile(path.with_suffix(".csv.gz"), "xb", 1, mtime=0) as table:
                for offsets in _write_documents(path, batches):
                    spans = itertools.pairwise(offsets.tolist())
                    table.write(b"".join(b"%d,%d\n" % span for span in spans))
    _write_json(folder / "meta.json", _metadata(source))


def _writing_masks(path: Path, batches: Iterator[TokenBatch]) -> Iterator[TokenBatch]:
    with path.open("xb") as file:
        for batch in batches:
            assert batch.mask is not None
            file.write(batch.mask.data)
            yield batch


def _with_labels(batch: TokenBatch) -> Tokens:
    """Returns each token beside its label."""
    tokens = batch.tokens.astype(np.int64)
    labels = tokens if batch.mask is None else np.where(batch.mask, tokens, IGNORED)
    return np.stack([tokens, labels], axis=1)


def hf(source: ExportSource, folder: Path) -> None:
    """Writes Parquet files for `datasets.load_dataset`, with `seq_len` tokens in each row."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    manifest, seq_len = source.files.manifest, source.seq_len
    types = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int64()}
    schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
    group_tokens = max(1, _ROW_GROUP_TOKENS // seq_len) * seq_len
    groups_in_file = max(1, FILE_TOKENS // group_tokens)

    def row_group(slices: Iterable[tuple[int, Tokens]]) -> pa.Table:
        tokens, labels = np.concatenate([part for _, part in slices]).T
        padding = (0, -len(tokens) % seq_len)
        input_ids = np.pad(tokens, padding, constant_values=padding_id(manifest))
        attention_mask = np.pad(np.ones_like(tokens), padding)
        labels = np.pad(labels, padding, constant_values=IGNORED)
        offsets = np.arange(0, len(input_ids) + 1, seq_len, dtype=np.int32)
        columns = [
            pa.ListArray.from_arrays(offsets, values)
            for values in (input_ids, attention_mask, labels)
        ]
        return pa.table(columns, list(types)).cast(schema)

    loading = 'from datasets import load_dataset\n\ndataset = load_dataset("path/of/this/folder")'
    (folder / "README.md").write_text(card(manifest, loading), "utf-8")
    (folder / "data").mkdir()
    for split, name in _exported_names(source, lambda split: re.sub(r"\W", "_", split)).items():
        file_count = -(-source.token_count(split) // (group_tokens * groups_in_file))
        numbered = recut(map(_with_labels, source.batches(split)), itertools.repeat(group_tokens))
        groups = itertools.groupby(numbered, itemgetter(0))
        for number in range(file_count):
            path = folder / "data" / f"{name}-{number:05}-of-{file_count:05}.parquet"
            with pq.ParquetWriter(path, schema, compression="zstd") as writer:
                for _, slices in itertools.islice(groups, groups_in_file):
                    writer.write_table(row_group(slices))
