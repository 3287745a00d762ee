"""Puts a version's manifest together, with the small files that it names."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from tokenmill.corpus.store import Blob, Store, in_dataset
from tokenmill.dataset import layout
from tokenmill.dataset.details import Origins, origins_of
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import (
    FORMAT_WITH_CONTROL_TOKENS,
    FORMAT_WITH_REPEATS,
    BucketRecord,
    Manifest,
    MaskRecord,
    ShardRecord,
    SplitRecord,
    disagreements,
    token_type_for,
    with_version,
)
from tokenmill.errors import DatasetError
from tokenmill.manage.work_files import DocumentTable
from tokenmill.pipeline import accounts
from tokenmill.pipeline.accounts import positions_of, private_examples, rejects_file
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodedShard, ShardFiles
from tokenmill.pipeline.publish import NewVersion
from tokenmill.pipeline.select import empty_split_error, require_mixed_sources
from tokenmill.pipeline.tables import Tables, write_tables
from tokenmill.pipeline.train import BuildTokenizer
from tokenmill.pipeline.validate import ValidateResult
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.exclude.takedowns import TakedownChange
from tokenmill.tokenizer.load import usual_roles
from tokenmill.tokenizer.model import config_file
from tokenmill.tokenizer.rendering import Rendering, renderer_for
from tokenmill.tokenizer.spec import spec_of


def assemble(
    build: Build,
    selection: Selection,
    chosen: BuildTokenizer,
    buckets: list[list[BucketRecord]],
    shards: list[EncodedShard],
    validated: dict[ShardFiles, ValidateResult],
) -> NewVersion:
    """`validated` has the result for each shard that has been written."""
    accounts.require_few_bad_records(build, selection.sources, shards)
    tokenizer, config = chosen.tokenizer, config_file(chosen.tokenizer)
    tokenizer_path = _tokenizer_path(chosen, "tokenizer.json")
    files = {
        tokenizer_path: tokenizer.file,
        _tokenizer_path(chosen, "tokenizer_config.json"): config,
    }
    ledgers = accounts.final_ledgers(build.store, selection, shards)
    examples = private_examples(selection, ledgers)
    positions = msgspec.json.encode(positions_of(examples))
    rejects = rejects_file(accounts.bad_records(build.store, selection.sources, shards))
    tables = write_tables(build, selection, shards)
    manifest = Manifest(
        name=build.recipe.name,
        dtype="uint16" if token_type_for(tokenizer.vocab_size).itemsize == 2 else "uint32",
        framing=build.recipe.framing,
        tokenizer_path=tokenizer_path,
        tokenizer_sha256=tokenizer.sha256,
        tokenizer_config_sha256=sha256(config),
        tokenizer_original_sha256=tokenizer.original_sha256,
        tokenizer_key=chosen.key,
        vocab_size=tokenizer.vocab_size,
        special_token_ids=dict(tokenizer.special_tokens.ids),
        special_tokens=dict(tokenizer.special_tokens.spellings),
        splits=_split_records(build, selection, shards, validated, tables, files),
        sources=accounts.source_records(selection, ledgers, shards, buckets),
        overlaps=selection.overlaps,
        rejects_path=_add_detail(files, "rejects.jsonl", rejects) if rejects else None,
        examples_path=_add_detail(files, "examples.json", positions),
        recipe=build.recipe.settings(chosen.settings),
    )
    if any(chosen.renderings):
        manifest = _with_control_tokens(manifest, chosen)
    if any(phase.repeat for phase in build.recipe.mixture):
        manifest = replace(manifest, format=FORMAT_WITH_REPEATS)
    if generation_config := manifest.generation_config():
        files.update([generation_config])
    if problem := next(disagreements(manifest), None):
        raise DatasetError(
            f"The accounts do not add up: {problem}. Nothing was published. "
            "Delete the store's work/ folder and build again."
        )
    takedowns = TakedownChange(selection.past.takedowns, selection.takedowns, selection.lost_track)
    placed = _placed_tables(selection, shards, tables)
    return NewVersion(with_version(manifest), files, examples, takedowns, placed)


def _placed_tables(
    selection: Selection, shards: list[EncodedShard], tables: Tables
) -> list[DocumentTable]:
    """Says of each shard's table which documents it has."""
    placed, counts = [], Counter[str]()
    for shard, written in zip(shards, tables.of_shards, strict=True):
        split, table = selection.splits[shard.job.plan.split], written.table
        if files := shard.result.files:
            table = replace(table, split=split, first_document=counts[split])
            counts[split] += files.document_count
        placed.append(replace(table, has_dropped=bool(shard.result.drops)))
    return placed + [replace(written.table, has_dropped=True) for written in tables.of_dropped]


def _with_control_tokens(manifest: Manifest, chosen: BuildTokenizer) -> Manifest:
    """Adds what tokenmill-v2 says of each source."""
    trained: Counter[str] = Counter()
    for shard in manifest.shards():
        trained[shard.source] += shard.trained_token_count
    sources = [
        replace(
            source,
            control_token_ids=renderer_for(chosen.tokenizer, rendering).control_ids
            if rendering
            else [],
            framing="none" if rendering and rendering.chat_templates else None,
            trained_token_count=trained[source.name],
            stop_token_ids=_stop_token_ids(chosen, rendering),
        )
        for source, rendering in zip(manifest.sources, chosen.renderings, strict=True)
    ]
    return replace(manifest, format=FORMAT_WITH_CONTROL_TOKENS, sources=sources)


def _stop_token_ids(chosen: BuildTokenizer, rendering: Rendering | None) -> list[int]:
    return renderer_for(chosen.tokenizer, rendering).stop_ids if rendering else []


def _add_detail(files: dict[str, bytes], kind: str, data: bytes) -> str:
    path = layout.DETAIL.path(sha256=sha256(data), detail=kind)
    files[path] = data
    return path


def _split_records(
    build: Build,
    selection: Selection,
    shards: list[EncodedShard],
    validated: dict[ShardFiles, ValidateResult],
    tables: Tables,
    files: dict[str, bytes],
) -> dict[str, SplitRecord]:
    def relative(blob: Blob) -> str:
        return blob.path.removeprefix(in_dataset(build.recipe.name, ""))

    by_split: dict[str, list[ShardRecord]] = {split: [] for split in selection.splits}
    for shard, table in zip(shards, tables.of_shards, strict=True):
        plan, written = shard.job.plan, shard.result.files
        if written is None:
            continue
        origins_path = relative(plan.origins)
        if shard.result.drops:
            origins_path = _add_detail(files, "origins.json", _origins_of_kept(build.store, shard))
        mask = None
        if (bits := written.mask) and (chunks := validated[written].mask_chunks):
            mask = MaskRecord(
                relative(bits.blob), bits.sha256, relative(chunks), bits.trained_token_count
            )
        record = ShardRecord(
            source=selection.sources[plan.source].name,
            path=relative(written.tokens),
            sha256=written.sha256,
            index_path=relative(written.index),
            index_sha256=written.index_sha256,
            token_count=written.token_count,
            document_count=written.document_count,
            text_bytes=written.text_bytes,
            first_file=plan.first_file,
            chunks_path=relative(validated[written].chunks),
            statistics_path=relative(validated[written].statistics),
            origins_path=origins_path,
            mask=mask,
            attributes_path=relative(table.attributes) if table.attributes else None,
            bucket=plan.bucket,
        )
        by_split[selection.splits[plan.split]].append(record)
    for split in build.recipe.requested_splits:
        if not by_split[split]:
            raise empty_split_error(split, "the tokenizer gave none of its documents usable tokens")
    require_mixed_sources(build.recipe, {shard.source for shard in by_split["train"]})
    return {split: _split_record(records) for split, records in by_split.items() if records}


def _split_record(shards: list[ShardRecord]) -> SplitRecord:
    tokens = sum(shard.token_count for shard in shards)
    return SplitRecord(tokens, sum(shard.document_count for shard in shards), shards)


def _tokenizer_path(chosen: BuildTokenizer, name: str) -> str:
    """Uses a subfolder for a config that the file does not imply: published files never change."""
    tokenizer = chosen.tokenizer
    parts = {"sha256": tokenizer.sha256, "tokenizer_file": name}
    has_usual_roles = tokenizer.special_tokens.spellings == usual_roles(spec_of(tokenizer.file))
    if has_usual_roles and not (tokenizer.model_max_length or tokenizer.chat_templates):
        return layout.TOKENIZER.path(**parts)
    stops = b"".join(b" %d" % n for r in chosen.renderings for n in _stop_token_ids(chosen, r))
    config = sha256(config_file(tokenizer) + stops)[:16]
    return layout.TOKENIZER_WITH_CONFIG.path(config=config, **parts)


def _origins_of_kept(store: Store, shard: EncodedShard) -> bytes:
    planned = store.get_record(shard.job.plan.origins, Origins)
    dropped = shard.dropped_documents()
    columns: Any = planned.columns()
    files, members, records = (np.delete(column, dropped) for column in columns)
    ids = np.delete(np.array(planned.ids, object), dropped).tolist() if planned.ids else []
    return msgspec.json.encode(origins_of(files, members, records, ids))
