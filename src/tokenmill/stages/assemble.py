"""Puts a version's manifest together, with the small files that it names."""

import json
from typing import NamedTuple

import msgspec
import numpy as np

from tokenmill.errors import DatasetError
from tokenmill.format import manifest as format
from tokenmill.format.details import Origins, origins_of
from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest, SplitRecord
from tokenmill.stages import accounts, blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.build import Build, timed
from tokenmill.stages.encode import Shard
from tokenmill.stages.select import Selected
from tokenmill.stages.select.stage import empty_split
from tokenmill.stages.train import Trained
from tokenmill.stages.validate import Validated
from tokenmill.tokenizer.loading import usual_roles
from tokenmill.tokenizer.model import Tokenizer, config_file
from tokenmill.tokenizer.spec import spec_of


class Version(NamedTuple):
    manifest: Manifest
    files: dict[str, bytes]  # still to be written, by their path in the dataset


@timed("publish")
def assemble(
    build: Build,
    selected: Selected,
    trained: Trained,
    shards: list[Shard],
    validated: dict[Blob, Validated],
) -> Version:
    accounts.require_few_bad(build, selected.sources, shards)
    files: dict[str, bytes] = {}

    def detail(kind: str, data: bytes) -> str:
        files[path := f"details/{sha256(data)}.{kind}"] = data
        return path

    def inside(blob: Blob) -> str:
        return blob.path.removeprefix(f"{build.dataset_path}/")

    records: dict[str, list[format.ShardRecord]] = {split: [] for split in selected.splits}
    for shard in shards:
        if made := shard.encoded.files:
            origins = inside(shard.plan.origins)
            if shard.encoded.drops:
                origins = detail("origins.json", _origins_of_kept(build.store, shard))
            record = format.ShardRecord(
                source=selected.sources[shard.plan.source].listing.source.label,
                path=inside(made.tokens),
                sha256=made.sha256,
                index_path=inside(made.index),
                index_sha256=made.index_sha256,
                token_count=made.token_count,
                document_count=made.document_count,
                text_bytes=made.text_bytes,
                first_file=shard.plan.first_file,
                chunks_path=inside(validated[made.tokens].chunks),
                statistics_path=inside(validated[made.tokens].statistics),
                origins_path=origins,
            )
            records[selected.splits[shard.plan.split]].append(record)
    for split in build.recipe.requested_splits:
        if not records[split]:
            raise empty_split(split, "the tokenizer gave none of its documents usable tokens")

    tokenizer, config = trained.tokenizer, config_file(trained.tokenizer)
    folder = _tokenizer_folder(tokenizer)
    files |= {f"{folder}/tokenizer.json": tokenizer.file, f"{folder}/tokenizer_config.json": config}
    rejects = _rejects_file(build.store, selected, shards)
    examples = msgspec.json.encode(accounts.examples(build.store, selected, shards))
    manifest = Manifest(
        name=build.recipe.name,
        dtype="uint16" if format.token_type_for(tokenizer.vocab_size).itemsize == 2 else "uint32",
        framing=build.recipe.framing,
        tokenizer_path=f"{folder}/tokenizer.json",
        tokenizer_sha256=tokenizer.sha256,
        tokenizer_config_sha256=sha256(config),
        tokenizer_original_sha256=tokenizer.original_sha256,
        tokenizer_key=trained.key,
        vocab_size=tokenizer.vocab_size,
        special_token_ids=dict(tokenizer.special_tokens.ids),
        special_tokens=dict(tokenizer.special_tokens.spellings),
        splits={name: _split(listed) for name, listed in records.items() if listed},
        sources=accounts.source_records(selected, shards),
        overlaps=selected.overlaps,
        rejects_path=detail("rejects.jsonl", rejects) if rejects else None,
        examples_path=detail("examples.json", examples),
        recipe=build.recipe.settings(),
    )
    if problem := next(format.disagreements(manifest), None):
        raise DatasetError(
            f"The accounts do not add up: {problem}. Nothing was published. "
            "Delete the store's work/ folder and build again."
        )
    return Version(format.with_version(manifest), files)


def _split(shards: list[format.ShardRecord]) -> SplitRecord:
    tokens = sum(shard.token_count for shard in shards)
    return SplitRecord(tokens, sum(shard.document_count for shard in shards), shards)


def _tokenizer_folder(tokenizer: Tokenizer) -> str:
    """Published files never change, so a config that the file does not imply gets a subfolder."""
    folder = f"tokenizers/{tokenizer.sha256}"
    implied = tokenizer.special_tokens.spellings == usual_roles(spec_of(tokenizer.file))
    if implied and not tokenizer.model_max_length:
        return folder
    return f"{folder}/{sha256(config_file(tokenizer))[:16]}"


def _origins_of_kept(store: str, shard: Shard) -> bytes:
    planned = blobs.get_record(store, shard.plan.origins, Origins)
    counts = np.array(planned.count)
    columns = (
        np.repeat(planned.file, counts),
        np.repeat(np.array(planned.member, object), counts),
        np.repeat(planned.record - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()),
    )
    dropped = [drop.document for drop in shard.encoded.drops]
    return msgspec.json.encode(origins_of(*(np.delete(column, dropped) for column in columns)))


def _rejects_file(store: str, selected: Selected, shards: list[Shard]) -> bytes:
    rows = (
        {"source": e.source, "file": e.file, "member": e.member, "line": e.record, "cause": e.text}
        for e, _ in accounts.rejects(store, selected.sources, shards)
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
