"""One function for each format. Each writes all splits into a folder."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.checks.verify import verify
from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.export.source import Export, Run, Tokens, recut
from tokenmill.format.manifest import Manifest
from tokenmill.loader.batch import IGNORED, padding_id
from tokenmill.storage import urls

FILE_TOKENS = 250 * 10**6  # llm.c reads files under 2 GiB
_ROW_GROUP_TOKENS = 4 << 20
_LLMC_HEADERS = {2: (20240520, 1), 4: (20240801, 7)}


def _write(path: Path, parts: Iterable[Tokens]) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("xb") as file:  # two splits must not share a name
        for part in parts:
            file.write(part.data)


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")


def _facts(job: Export) -> dict[str, Any]:
    names = (
        "name",
        "version",
        "dtype",
        "framing",
        "vocab_size",
        "special_token_ids",
        "tokenizer_sha256",
    )
    return {name: getattr(job.files.manifest, name) for name in names} | {"shuffle_seed": job.seed}


def _short(split: str) -> str:
    return "val" if split == "validation" else split


def _names(job: Export, name_of: Callable[[str], str], taken: Iterable[str] = ()) -> dict[str, str]:
    """What each split is called in the export."""
    names: dict[str, str] = {}
    for split in job.files.manifest.splits:
        if (name := name_of(split)) in (*taken, *names.values()):
            raise UsageError(
                f"Split {quoted(split)} would be called {quoted(name)} in this format, and that "
                "name is taken. Rename the split in the recipe, or use --format flat."
            )
        names[split] = name
    return names


def nanogpt(job: Export, folder: Path) -> None:
    manifest = job.files.manifest
    if manifest.dtype != "uint16":
        raise UsageError(
            "nanoGPT reads only uint16, and this dataset is uint32. Use --format flat."
        )
    for split, name in _names(job, _short).items():
        _write(folder / f"{name}.bin", job.tokens(split))
    counts = {_short(name): split.token_count for name, split in manifest.splits.items()}
    _write_json(folder / "meta.json", _facts(job) | {"token_counts": counts})


def flat(job: Export, folder: Path) -> None:
    manifest = job.files.manifest
    for name, split in manifest.splits.items():
        _write(folder / f"{name}.bin", job.tokens(name))
        counts = {
            "split": name,
            "token_count": split.token_count,
            "document_count": split.document_count,
        }
        _write_json(
            folder / f"{name}.json",
            _facts(job) | counts | {"source_files": _sources(manifest, name)},
        )


def _sources(manifest: Manifest, split: str) -> list[dict[str, Any]]:
    """The files of each source that has documents in a split."""
    names = {shard.source for shard in manifest.splits[split].shards}
    return [
        {"source": source.name, "path": file.path, "size": file.size, "sha256": file.sha256}
        for source in manifest.sources
        if source.name in names
        for file in source.files
    ]


def llmc(job: Export, folder: Path) -> None:
    """The files are of even size, since llm.c refuses one that is shorter than a batch."""
    manifest = job.files.manifest
    for name, short in _names(job, _short).items():
        split = manifest.splits[name]
        count = -(-split.token_count // FILE_TOKENS)
        sizes = [(split.token_count + number) // count for number in range(count)]
        for number, pieces in itertools.groupby(recut(job.tokens(name), sizes), itemgetter(0)):
            header = np.zeros(256, "<i4")
            header[:3] = *_LLMC_HEADERS[manifest.token_type.itemsize], sizes[number]
            path = folder / f"{manifest.name}_{short}_{number:06}.bin"
            _write(path, itertools.chain([header], map(itemgetter(1), pieces)))


def _files(runs: Iterator[Run]) -> Iterator[Iterator[Run]]:
    """Groups whole documents into files. Each group must be used up before the next."""

    def file(first: Run) -> Iterator[Run]:
        size = 0
        for run in itertools.chain([first], runs):
            yield run
            if (size := size + len(run.tokens)) >= FILE_TOKENS:
                return

    return map(file, runs)


def datatrove(job: Export, folder: Path) -> None:
    manifest = job.files.manifest
    for split in _names(job, str, ["tokenizer"]):
        (folder / split).mkdir()
        for number, runs in enumerate(_files(job.runs(split))):
            path, count = folder / split / f"{number:05}.ds", 0
            with path.open("xb") as file, open(f"{path}.index", "xb") as index:
                for run in runs:
                    file.write(run.tokens.data)
                    index.write((count + np.cumsum(run.lengths)).astype("<u8").data)
                    count += len(run.tokens)
            power = (len(str(count)) - 1) // 3
            rounded = f"{count / 1000**power:.3g} {['', 'k', 'M', 'G'][power]}T"
            first = f"{manifest.tokenizer_sha256}|{manifest.token_type.itemsize}"
            Path(f"{path}.metadata").write_text(f"{first}\n{count}\n{rounded}")


def olmo(job: Export, folder: Path) -> None:
    """OLMo maps these files as they are: despite their name, they have no NumPy header."""
    for split in _names(job, str, ["tokenizer", "meta.json"]):
        for number, runs in enumerate(_files(job.runs(split))):
            _write(folder / split / f"part-{number:05}.npy", (run.tokens for run in runs))
    _write_json(folder / "meta.json", _facts(job))


def hf(job: Export, folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    manifest, length = job.files.manifest, job.seq_len
    types = {"input_ids": pa.int32(), "attention_mask": pa.int8(), "labels": pa.int64()}
    schema = pa.schema({name: pa.list_(kind) for name, kind in types.items()})
    group = max(1, _ROW_GROUP_TOKENS // length) * length
    groups_in_file = max(1, FILE_TOKENS // group)

    def table(pieces: Iterable[tuple[int, Tokens]]) -> pa.Table:
        tokens = np.concatenate([piece for _, piece in pieces]).astype(np.int64)
        padding = (0, -len(tokens) % length)
        columns = (
            np.pad(tokens, padding, constant_values=padding_id(manifest)),
            np.pad(np.ones_like(tokens), padding),
            np.pad(tokens, padding, constant_values=IGNORED),
        )
        offsets = np.arange(0, len(columns[0]) + 1, length, dtype=np.int32)
        return pa.table([pa.ListArray.from_arrays(offsets, c) for c in columns], list(types)).cast(
            schema
        )

    (folder / "data").mkdir()
    for name, plain in _names(job, lambda name: re.sub(r"\W", "_", name)).items():
        count = -(-manifest.splits[name].token_count // (group * groups_in_file))
        groups = itertools.groupby(recut(job.tokens(name), itertools.repeat(group)), itemgetter(0))
        for number in range(count):
            path = folder / "data" / f"{plain}-{number:05}-of-{count:05}.parquet"
            with pq.ParquetWriter(path, schema, compression="zstd") as writer:
                for _, pieces in itertools.islice(groups, groups_in_file):
                    writer.write_table(table(pieces))


def megatron(job: Export, folder: Path) -> None:
    """Megatron reads the shards where they are. Weighted by their tokens, they mix as stored."""
    manifest, dataset = job.files.manifest, job.files.folder
    if job.seed is not None:
        raise UsageError("The megatron format copies nothing, so it cannot shuffle. Megatron does.")
    if any(map(str.isspace, dataset)):
        raise UsageError(f"Megatron splits its list at spaces, and {dataset} has one. Move it.")
    verify(dataset, manifest, quick=True).require_whole(dataset)
    for name, split in manifest.splits.items():
        pairs = (
            f"{s.token_count} {urls.join(dataset, s.path.removesuffix('.bin'))}\n"
            for s in split.shards
        )
        (folder / f"{name}.txt").write_text("".join(pairs), "utf-8", "surrogateescape")
