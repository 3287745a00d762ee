"""Defines the manifest, which lists everything that one version of a dataset consists of.

The names of these fields are stored and hashed, so renaming one would change the format.
"""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tokenmill.dataset import details
from tokenmill.dataset.details import index_size
from tokenmill.dataset.hashing import canonical, sha256
from tokenmill.dataset.roles import Framing, SpecialTokens
from tokenmill.display import quoted
from tokenmill.errors import DatasetError

GENERATION_CONFIG = "generation_config.json"
FORMAT = "tokenmill-v1"
# A reader of the first format would train on prompts, so it must refuse a dataset with these.
FORMAT_WITH_CONTROL_TOKENS = "tokenmill-v2"
# A reader of either would give every bucket the same epochs.
FORMAT_WITH_REPEATS = "tokenmill-v3"

Hash = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]
Count = Annotated[int, Meta(ge=0, le=2**60)]
Positive = Annotated[int, Meta(ge=1, le=2**60)]
BucketValue = bool | int | float | str | None

_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class MaskRecord(Struct, frozen=True):
    """A shard's loss mask, which has one bit for each token."""

    path: str
    sha256: Hash
    chunks_path: str
    trained_token_count: Count


class ShardRecord(Struct, frozen=True, cache_hash=True, omit_defaults=True):
    """One shard's files and counts. Its paths start at the dataset's folder."""

    source: str
    path: str
    sha256: Hash
    index_path: str
    index_sha256: Hash
    token_count: Positive
    document_count: Positive
    text_bytes: Count
    first_file: Count
    # These three files are named by their SHA-256, so they need no field for it.
    chunks_path: str
    statistics_path: str
    origins_path: str
    mask: MaskRecord | None = None  # Without one, every token is trained on.
    attributes_path: str | None = None  # Parquet, with a row for each document.
    bucket: Count | None = None  # Its number among the source's buckets.

    @property
    def trained_token_count(self) -> int:
        return self.mask.trained_token_count if self.mask else self.token_count


class SplitRecord(Struct, frozen=True):
    token_count: Positive
    document_count: Positive
    shards: list[ShardRecord]


class InputFile(Struct, frozen=True):
    path: str
    size: Count
    sha256: Hash


class StepRecord(Struct, frozen=True, omit_defaults=True):
    """What went into one of a source's cleaning steps, and what came out."""

    name: str
    sha256: Hash | None  # The hash of its model or its code.
    documents_before: Count
    bytes_before: Count
    documents_after: Count
    bytes_after: Count
    documents_changed: Count
    after_dedup: bool = False
    revision: str | None = None  # The commit, if its model is on the Hub.


class BucketRecord(Struct, frozen=True):
    key: dict[str, BucketValue]  # For each attribute, its value, or its number from the lowest.
    ranges: dict[str, tuple[float, float]]  # The least and the greatest value of the latter.


class SourceRecord(Struct, frozen=True, omit_defaults=True):
    """A source's files and its accounts. Every record read is either published or dropped."""

    name: str
    revision: str | None  # The commit, if the source is on the Hub.
    records_read: Count
    text_bytes_read: Count
    documents_published: Count
    dropped: dict[str, Count]
    counted: dict[str, Count]  # These things were noticed in documents, but dropped none.
    files: list[InputFile]
    steps: list[StepRecord] = []
    buckets: list[BucketRecord] = []
    # These are not in tokenmill-v1.
    control_token_ids: list[Count] = []  # Its documents may hold these inside them.
    framing: Framing | None = None  # A source of chats has this in place of the dataset's.
    trained_token_count: Count | None = None
    stop_token_ids: list[Count] = []  # These end the last reply of its chats.


class Overlap(Struct, frozen=True):
    """How many train documents share a run of words with one evaluation file."""

    source: str
    file: str
    sha256: Hash
    documents: Count
    short_records: Count  # These records had too few words to be looked for.


class StoredObject(Struct, frozen=True):
    """A file that a version needs, with its hash and, where the manifest implies it, its size."""

    path: str
    sha256: str
    size: int | None = None


class Manifest(Struct, frozen=True, kw_only=True):
    """One version of a dataset. `version` is the hash of all other fields."""

    format: str = FORMAT
    name: str
    version: str = ""
    dtype: Literal["uint16", "uint32"]
    framing: Framing
    tokenizer_path: str
    tokenizer_sha256: Hash
    tokenizer_config_sha256: Hash
    tokenizer_original_sha256: Hash | None
    tokenizer_key: Hash
    vocab_size: Annotated[int, Meta(ge=1, le=2**31)]
    special_token_ids: dict[str, Count]
    special_tokens: dict[str, str]
    splits: dict[str, SplitRecord]
    sources: list[SourceRecord]
    overlaps: list[Overlap]
    rejects_path: str | None
    examples_path: str
    recipe: dict[str, Any]

    @property
    def token_type(self) -> np.dtype[Any]:
        return np.dtype(self.dtype).newbyteorder("<")

    @property
    def roles(self) -> SpecialTokens:
        return SpecialTokens(self.special_token_ids, self.special_tokens)

    @property
    def tokenizer_config_path(self) -> str:
        return self.tokenizer_path.removesuffix(".json") + "_config.json"

    @property
    def stop_token_ids(self) -> list[int]:
        """Returns eos, and the ids that the sources of chats name."""
        eos = [self.special_token_ids["eos"]] if "eos" in self.special_token_ids else []
        return list(dict.fromkeys([*eos, *(n for s in self.sources for n in s.stop_token_ids)]))

    def generation_config(self) -> tuple[str, bytes] | None:
        """Returns the path and content of the file that a version with chats has for them."""
        if not any(source.stop_token_ids for source in self.sources):
            return None
        path = f"{self.tokenizer_path.rpartition('/')[0]}/{GENERATION_CONFIG}"
        return path, generation_config_file(self.special_token_ids, self.stop_token_ids)

    @property
    def excluded(self) -> int:
        """Counts the documents that were taken down."""
        return sum(source.dropped.get("excluded", 0) for source in self.sources)

    def shards(self) -> list[ShardRecord]:
        return [shard for split in self.splits.values() for shard in split.shards]

    def source(self, name: str) -> SourceRecord:
        return next(source for source in self.sources if source.name == name)

    def has_masks(self) -> bool:
        return any(shard.mask for shard in self.shards())

    def framing_of(self, name: str) -> Framing:
        """Returns the framing of a source's documents."""
        return self.source(name).framing or self.framing

    def framing_tokens(self, shard: ShardRecord) -> int:
        """Counts the tokens of a shard that `framing` has put around its documents."""
        return shard.document_count * sum(map(len, self.roles.frame(self.framing_of(shard.source))))

    def objects(self) -> Iterator[StoredObject]:
        """Yields every file that this version needs, apart from the manifest itself."""
        yield StoredObject(self.tokenizer_path, self.tokenizer_sha256)
        yield StoredObject(self.tokenizer_config_path, self.tokenizer_config_sha256)
        if config := self.generation_config():
            yield StoredObject(config[0], sha256(config[1]))
        if self.examples_path:
            yield detail_object(self.examples_path)
        if self.rejects_path:
            yield detail_object(self.rejects_path)
        for shard in self.shards():
            size = shard.token_count * self.token_type.itemsize
            yield StoredObject(shard.path, shard.sha256, size)
            yield StoredObject(
                shard.index_path, shard.index_sha256, index_size(shard.document_count)
            )
            yield chunks_object(shard.chunks_path, size)
            yield detail_object(shard.statistics_path)
            yield detail_object(shard.origins_path)
            if shard.attributes_path:
                yield detail_object(shard.attributes_path)
            if mask := shard.mask:
                yield StoredObject(mask.path, mask.sha256, mask_size(shard.token_count))
                yield chunks_object(mask.chunks_path, mask_size(shard.token_count))


def generation_config_file(role_ids: dict[str, int], stop_token_ids: list[int]) -> bytes:
    """Returns the file from which `transformers` learns where to stop."""
    ids = {f"{role}_token_id": role_ids[role] for role in ("bos", "pad") if role in role_ids}
    return json.dumps(ids | {"eos_token_id": stop_token_ids}, indent=2).encode() + b"\n"


def mask_size(token_count: int) -> int:
    return -(-token_count // 8)


def chunks_object(path: str, file_size: int) -> StoredObject:
    """Describes the file that has the chunk hashes of a shard or a mask of this size."""
    chunks = -(-file_size // details.chunk_size(file_size))
    return detail_object(path, chunks * details.CHUNK_HASH_SIZE)


def token_type_for(vocab_size: int) -> np.dtype[Any]:
    """Returns the narrowest type that the format has for this many ids."""
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


def detail_object(path: str, size: int | None = None) -> StoredObject:
    """Describes a detail file, whose name begins with its SHA-256."""
    return StoredObject(path, path.rpartition("/")[2].partition(".")[0], size)


def _hash_fields(fields: dict[str, Any]) -> str:
    return sha256(canonical({name: value for name, value in fields.items() if name != "version"}))


def with_version(manifest: Manifest) -> Manifest:
    """Returns a copy of the manifest whose `version` is the hash of its other fields."""
    return msgspec.structs.replace(manifest, version=_hash_fields(msgspec.to_builtins(manifest)))


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(json.dumps(msgspec.to_builtins(manifest)).encode()) + b"\n"


def decode_manifest(data: bytes, where: str) -> Manifest:
    """Parses a manifest, and raises a DatasetError that names `where` if it cannot be trusted."""
    fields = details.decode(data, dict[str, Any], where)
    _require_known_format(fields.get("format"), where)
    try:
        manifest = msgspec.convert(fields, Manifest)
        version = _hash_fields(fields)  # This covers any fields that a later release has added.
    except (msgspec.ValidationError, RecursionError) as error:
        raise DatasetError(f"{where} is damaged: {error}.") from None
    _require_relative_paths(manifest, where)
    if manifest.version != version:
        raise DatasetError(
            f"{where} was changed after it was published: its content does not hash to its "
            "version. Open one of the manifests in versions/, or build again."
        )
    if problem := next(disagreements(manifest), None):
        raise DatasetError(f"{where} is damaged: {problem}.")
    return manifest


def _require_known_format(found: object, where: str) -> None:
    if found in (FORMAT, FORMAT_WITH_CONTROL_TOKENS, FORMAT_WITH_REPEATS):
        return
    if isinstance(found, str) and re.fullmatch(r"tokenmill-v\d+", found):
        raise DatasetError(
            f"{where} has the format {found}, which is newer than this tokenmill's "
            f"{FORMAT_WITH_REPEATS}. Upgrade tokenmill."
        )
    raise DatasetError(f'{where} is not a tokenmill manifest: its "format" is not {FORMAT}.')


def _require_relative_paths(manifest: Manifest, where: str) -> None:
    """Refuses a manifest that would lead its reader to files outside the dataset's folder."""
    for stored in manifest.objects():
        if not _RELATIVE_PATH.fullmatch(stored.path):
            raise DatasetError(
                f"{where} names {quoted(stored.path)}, which is not a path inside the dataset's "
                "folder. tokenmill did not write this manifest; do not use it."
            )


def disagreements(manifest: Manifest) -> Iterator[str]:
    """Yields a clause for each way in which a manifest's figures contradict each other."""
    published = dict.fromkeys((source.name for source in manifest.sources), 0)
    for name, split in manifest.splits.items():
        tokens = sum(shard.token_count for shard in split.shards)
        documents = sum(shard.document_count for shard in split.shards)
        if (tokens, documents) != (split.token_count, split.document_count):
            yield f"the counts of split {quoted(name)} are not the sums of its shards"
        for shard in split.shards:
            if shard.source in published:
                published[shard.source] += shard.document_count
            else:
                yield f"{shard.path} belongs to no source"
    for source in manifest.sources:
        kept, dropped = published[source.name], sum(source.dropped.values())
        if source.documents_published != kept or source.records_read != kept + dropped:
            yield (
                f"source {quoted(source.name)} read {source.records_read:,} records, but its "
                f"shards hold {kept:,} and {dropped:,} were dropped"
            )
    counts = {source.name: len(source.buckets) for source in manifest.sources}
    for shard in manifest.shards():
        count = counts.get(shard.source, 0)
        if shard.bucket not in (range(count) if count else [None]):
            yield f"{shard.path} belongs to no bucket of its source"
    if manifest.format == FORMAT and (
        manifest.has_masks() or any(s.control_token_ids for s in manifest.sources)
    ):
        yield f"it has masks or control tokens, which {FORMAT} cannot have"
    if any(n >= manifest.vocab_size for s in manifest.sources for n in s.control_token_ids):
        yield "a control token's id is past the vocabulary"
    if manifest.token_type != token_type_for(manifest.vocab_size):
        yield f"{manifest.dtype} is not the type for {manifest.vocab_size:,} ids"
    if manifest.special_token_ids.keys() != manifest.special_tokens.keys():
        yield "special_token_ids and special_tokens name different roles"
