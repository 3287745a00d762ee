"""Opens one version of a dataset."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tokenmill.display import listed, quoted
from tokenmill.errors import DatasetError, UsageError
from tokenmill.format.manifest import Manifest, StoredObject
from tokenmill.format.roles import SpecialTokens, with_added_tokens
from tokenmill.loader.arguments import require_int
from tokenmill.loader.cache import DEFAULT_SIZE, Cache, default_folder
from tokenmill.loader.files import Files
from tokenmill.loader.split import Split
from tokenmill.loader.stream import TokenStream
from tokenmill.storage import urls
from tokenmill.store.datasets import locate, read_manifest, read_object, version_url


class NoSuchSplit(UsageError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


class Dataset(Mapping[str, Split]):
    """A version's splits, by name."""

    def __init__(self, files: Files, special_tokens: SpecialTokens) -> None:
        manifest = files.manifest
        self._files = files
        self.name, self.version = manifest.name, manifest.version
        self.url = version_url(files.folder, manifest.version)
        self.tokenizer_sha256, self.vocab_size = manifest.tokenizer_sha256, manifest.vocab_size
        self.special_tokens = special_tokens

    @property
    def manifest(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self._files.manifest)
        return fields

    def __getitem__(self, name: str) -> Split:
        if name not in self._files.manifest.splits:
            raise NoSuchSplit(
                f"{self.name} has no split {quoted(str(name))}. It has {listed(self)}."
            )
        return Split(TokenStream(self._files, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files.manifest.splits)

    def __len__(self) -> int:
        return len(self._files.manifest.splits)

    def __repr__(self) -> str:
        return f"<Dataset {self.name}, version {self.version[:12]}: {', '.join(self)}>"


def open_dataset(
    where: urls.Location,
    *,
    tokenizer_sha256: str | None = None,
    vocab_size: int | None = None,
    check_hashes: bool = True,
    cache_dir: urls.Location | None = None,
    cache_size: int = DEFAULT_SIZE,
) -> Dataset:
    """Opens a dataset's folder, or one of its manifests, and stays on that version.

    `tokenizer_sha256` and `vocab_size` are what the model expects. The cache serves loaders of a
    remote dataset; its size is in bytes, and 0 turns it off.
    """
    folder, url = locate(where)
    manifest = read_manifest(url)
    if tokenizer_sha256 is not None and tokenizer_sha256.lower() != manifest.tokenizer_sha256:
        raise DatasetError(
            f"{url} was encoded with the tokenizer {manifest.tokenizer_sha256}, not "
            f"{tokenizer_sha256}. Open a version that has it: `tokenmill versions` lists them."
        )
    if vocab_size is not None and require_int("vocab_size", vocab_size, 1) < manifest.vocab_size:
        raise DatasetError(
            f"{url} has ids up to {manifest.vocab_size - 1:,}, but the model's vocabulary has "
            f"{vocab_size:,}. Give the model at least {manifest.vocab_size:,}."
        )
    special_tokens = with_added_tokens(manifest.roles, tokenizer_file(folder, manifest))
    place = os.path.abspath(os.path.expanduser(cache_dir or default_folder()))
    cache = Cache(place, cache_size) if require_int("cache_size", cache_size, 0) else None
    return Dataset(Files(folder, manifest, check_hashes, cache), special_tokens)


def tokenizer_file(folder: str, manifest: Manifest) -> bytes:
    return read_object(folder, StoredObject(manifest.tokenizer_path, manifest.tokenizer_sha256))
