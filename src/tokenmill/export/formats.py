"""Writes the formats that are plain runs of tokens, with a function for each."""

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
from tokenmill.loader.stopping import stop_token_ids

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
