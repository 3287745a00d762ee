"""Writes each export format."""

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

from tokenmill import progress
from tokenmill.dataset.loader.batch import IGNORED, padding_id, token_mask
from tokenmill.dataset.loader.dataset import stop_token_ids
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.summary import (
    PhaseRecord,
    bucket_shares,
    phase_shares,
    phases_in,
    train_tokens,
)
from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.manage.export.source import (
    ExportSource,
    TokenBatch,
    Tokens,
    in_order,
    recut,
    rows_in_a_batch,
)
from tokenmill.manage.verify import verify
from tokenmill.storage import urls
from tokenmill.web.card import card

FILE_TOKENS = 250 * 10**6  # llm.c reads only files under 2 GiB.
# llm.c's header starts with a magic number and a version, which depend on the bytes per token.
_LLMC_HEADERS = {2: (20240520, 1), 4: (20240801, 7)}


def _write(path: Path, parts: Iterable[Tokens]) -> None:
    with path.open("xb") as file:  # This fails rather than overwrite another split's file.
        for part in parts:
            file.write(part.data)


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")


def metadata(source: ExportSource) -> dict[str, Any]:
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
        if source.is_mixed
        else {}
    )
    fields["stop_token_ids"] = stop_token_ids(source.files)
    return fields | {"shuffle_seed": source.seed} | mixed


def _short_name(split: str) -> str:
    return "val" if split == "validation" else split


def exported_names(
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
    for split, name in exported_names(source, _short_name).items():
        _write(folder / f"{name}.bin", source.tokens(split))
    counts = {_short_name(name): source.token_count(name) for name in manifest.splits}
    write_json(folder / "meta.json", metadata(source) | {"token_counts": counts})


def flat(source: ExportSource, folder: Path) -> None:
    """Writes one .bin file for each split, with a .json file that describes it."""
    manifest = source.files.manifest
    for name in manifest.splits:
        written = write_documents(folder / f"{name}.bin", source.batches(name))
        documents = sum(len(offsets) - 1 for offsets in written)
        counts = {
            "split": name,
            "token_count": source.token_count(name),
            "document_count": documents,
        }
        write_json(
            folder / f"{name}.json",
            metadata(source) | counts | {"source_files": _source_files(manifest, name)},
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
    for name, short in exported_names(source, _short_name).items():
        count = -(-source.token_count(name) // FILE_TOKENS)
        sizes = [(source.token_count(name) + number) // count for number in range(count)]
        for number, slices in itertools.groupby(recut(source.tokens(name), sizes), itemgetter(0)):
            header = np.zeros(256, "<i4")
            header[:3] = *_LLMC_HEADERS[manifest.token_type.itemsize], sizes[number]
            path = folder / f"{manifest.name}_{short}_{number:06}.bin"
            _write(path, itertools.chain([header], map(itemgetter(1), slices)))


def group_into_files(batches: Iterator[TokenBatch]) -> Iterator[Iterator[TokenBatch]]:
    """Groups batches into files of about FILE_TOKENS. Use up each group before taking the next."""

    def file(first: TokenBatch) -> Iterator[TokenBatch]:
        size = 0
        for batch in itertools.chain([first], batches):
            yield batch
            size += len(batch.tokens)
            if size >= FILE_TOKENS:
                return

    return map(file, batches)


def write_documents(path: Path, batches: Iterator[TokenBatch]) -> Iterator[NDArray[np.int64]]:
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
    for split in exported_names(source, str, ["tokenizer"]):
        (folder / split).mkdir()
        for number, batches in enumerate(group_into_files(source.batches(split))):
            path = folder / split / f"{number:05}.ds"
            with open(f"{path}.index", "xb") as index:
                for offsets in write_documents(path, batches):
                    index.write(offsets[1:].astype("<u8").data)
            lines = _datatrove_metadata(source, token_count=int(offsets[-1]))
            Path(f"{path}.metadata").write_bytes(os.fsencode(lines))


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
    for split in exported_names(source, str, ["tokenizer", "meta.json"]):
        (folder / split).mkdir()
        for number, batches in enumerate(group_into_files(_documents(source, split))):
            path = folder / split / f"part-{number:05}.npy"
            if source.with_masks:
                batches = _writing_masks(path.with_name(f"labels_mask-{number:05}.npy"), batches)
            with gzip.GzipFile(path.with_suffix(".csv.gz"), "xb", 1, mtime=0) as table:
                for offsets in write_documents(path, batches):
                    spans = itertools.pairwise(offsets.tolist())
                    table.write(b"".join(b"%d,%d\n" % span for span in spans))
    write_json(folder / "meta.json", metadata(source))


def _writing_masks(path: Path, batches: Iterator[TokenBatch]) -> Iterator[TokenBatch]:
    with path.open("xb") as file:
        for batch in batches:
            assert batch.mask is not None
            file.write(batch.mask.data)
            yield batch


def _documents(source: ExportSource, split: str) -> Iterator[TokenBatch]:
    """OLMo-core finds the documents of a local file by their eos, and ignores the table."""
    manifest, has_chats = source.files.manifest, source.has_chats(split)
    if "eos" in manifest.framing and not has_chats:
        return source.batches(split)
    if (eos := manifest.special_token_ids.get("eos")) is None:
        raise UsageError(
            "OLMo-core ends a document at eos, which this tokenizer lacks. Name one under "
            "tokenizer.special_tokens, and build again."
        )
    if has_chats:
        _require_no_eos_inside_chats(source, split, eos)
    return (_ending_in(batch, eos) for batch in source.batches(split))


def _require_no_eos_inside_chats(source: ExportSource, split: str, eos: int) -> None:
    manifest = source.files.manifest
    present = {shard.source for shard in manifest.splits[split].shards}
    for record in manifest.sources:
        if record.name not in present or not record.framing or eos not in record.control_token_ids:
            continue
        for batch in in_order(TokenStream(source.files, split, record.name), with_masks=False):
            is_last = np.zeros(len(batch.tokens), bool)
            is_last[np.cumsum(batch.lengths) - 1] = True
            if (batch.tokens[~is_last] == eos).any():
                raise UsageError(
                    f"The chats of {quoted(record.name)} have eos inside them, where OLMo-core "
                    "would cut them, and part replies from their prompts. Use --format hf, or set "
                    "tokenizer.special_tokens.eos to a token that the template does not write."
                )


def _ending_in(batch: TokenBatch, eos: int) -> TokenBatch:
    """Puts an eos, which is not trained on, after each document that lacks one."""
    ends = np.cumsum(batch.lengths)
    lacks = batch.tokens[ends - 1] != eos
    mask = None if batch.mask is None else np.insert(batch.mask, ends[lacks], False)
    return TokenBatch(np.insert(batch.tokens, ends[lacks], eos), batch.lengths + lacks, mask)


_VALIDATION_NAMES = ("validation", "valid", "val", "dev")


def megatron(source: ExportSource, folder: Path) -> None:
    """Megatron reads the shards where they are.

    Each is weighted by its tokens, or by the tokens that the mixture takes from it.
    """
    manifest, dataset = source.files.manifest, source.files.folder
    if source.seed is not None:
        raise UsageError(
            "The megatron format copies nothing, so it cannot shuffle. Leave out --shuffle-seed, "
            "since Megatron shuffles as it reads."
        )
    if any(map(str.isspace, dataset)):
        raise UsageError(
            f"Megatron splits its list of paths at spaces, and {dataset} has one. "
            "Move the dataset to a path without spaces."
        )
    verify(dataset, manifest, quick=True).require_intact(dataset)
    phases = phases_in(manifest.recipe) if source.is_mixed else []
    epochs = _epochs_by_phase(manifest, phases)

    def write_blend(name: str, split: str, phase_numbers: Iterable[int] = ()) -> list[str]:
        lines, numbers = [], list(phase_numbers)
        for shard in manifest.splits[split].shards:
            weight: float = shard.token_count
            if numbers:
                own = epochs.get((shard.source, shard.bucket), [0] * len(phases))
                weight *= sum(own[number] for number in numbers)
            if weight:
                lines.append(f"{weight} {urls.join(dataset, shard.path.removesuffix('.bin'))}\n")
        (folder / f"{name}.txt").write_text("".join(lines), "utf-8", "surrogateescape")
        return "".join(lines).split()

    blends = {
        name: write_blend(name, name, range(len(phases)) if name == "train" else ())
        for name in manifest.splits
    }
    for number in range(len(phases)) if len(phases) > 1 else ():
        write_blend(f"train+phase-{number + 1}", "train", [number])  # No split's name has a plus.
    # Megatron wants all three keys, and takes null for a split that there is not.
    valid = next((blends[name] for name in _VALIDATION_NAMES if name in blends), None)
    per_split = {"train": blends["train"], "valid": valid, "test": blends.get("test")}
    (folder / "per_split_data_args.json").write_text(json.dumps(per_split, indent=2) + "\n")


def _epochs_by_phase(
    manifest: Manifest, phases: list[PhaseRecord]
) -> dict[tuple[str, int | None], list[float]]:
    """Returns the epochs of each source, and of each bucket by its source and its number."""
    epochs: dict[tuple[str, int | None], list[float]] = {}
    for share in phase_shares(phases, train_tokens(manifest)):
        own = epochs.setdefault((share.source, None), [0] * len(phases))
        own[share.phase - 1] = share.epochs or 0
    for name, buckets in itertools.groupby(bucket_shares(manifest, phases), lambda b: b.source):
        epochs |= {(name, number): bucket.epochs for number, bucket in enumerate(buckets)}
    return epochs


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
    groups_in_file = max(1, FILE_TOKENS // group_tokens)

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
    names = exported_names(source, lambda split: re.sub(r"\W", "_", split))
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
