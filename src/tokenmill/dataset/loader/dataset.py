"""Opens one version of a dataset."""

import os
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.loader.cache import DEFAULT_SIZE, DiskCache, default_folder
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.interleave import recipe_source
from tokenmill.dataset.loader.mixture import Mixture
from tokenmill.dataset.loader.order import require_int
from tokenmill.dataset.loader.split import Split
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.log import DatasetFolder
from tokenmill.dataset.roles import SpecialTokens, token_byte_counts, with_added_tokens
from tokenmill.dataset.summary import dataset_html
from tokenmill.dataset.versions import locate, read_manifest, version_named_by, version_url
from tokenmill.display import listed, quoted
from tokenmill.errors import DatasetError, UsageError
from tokenmill.storage import S3Login, urls

if TYPE_CHECKING:
    from tokenmill.tokenizer.model import Tokenizer


class NoSuchSplit(UsageError, KeyError):
    """An unknown split's name. It is a KeyError too, so that `in` and `get` work on a dataset."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class Dataset(Mapping[str, Split]):
    """One version of a dataset, which maps the names of its splits to `Split`s.

    Two datasets are equal if they are the same version, since their splits are then equal.

    Attributes:
        name: The dataset's name.
        version: The version's hash.
        url: The location of this version's manifest. It stays valid when the dataset's folder
            moves on to a newer version.
        tokenizer_sha256: The hash of the tokenizer.json that encoded the text.
        vocab_size: The tokenizer's largest id plus one.
        special_tokens: The ids and spellings of the special tokens.
    """

    def __init__(self, files: VersionFiles, special_tokens: SpecialTokens) -> None:
        manifest = files.manifest
        self._files = files
        self.name, self.version = manifest.name, manifest.version
        self.url = version_url(files.folder, manifest.version)
        self.tokenizer_sha256, self.vocab_size = manifest.tokenizer_sha256, manifest.vocab_size
        self.special_tokens = special_tokens

    @property
    def manifest(self) -> dict[str, Any]:
        """A copy of the version's manifest, as plain dicts and lists."""
        fields: dict[str, Any] = msgspec.to_builtins(self._files.manifest)
        return fields

    @property
    def tokenizer(self) -> "Tokenizer":
        """The tokenizer that encoded the text. It needs the package `tokenizers`."""
        return self._files.tokenizer

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """For each id, how many bytes of text its token stands for. A control token has none."""
        files = self._files
        counts = token_byte_counts(files.tokenizer_file(), self.vocab_size)
        counts[[n for source in files.manifest.sources for n in source.control_token_ids]] = 0
        return counts

    @cached_property
    def stop_token_ids(self) -> list[int]:
        """The ids that end a document or a reply, at which a model should stop generating."""
        return stop_token_ids(self._files)

    def mixture(self) -> Mixture:
        """Returns the recipe's mixture of the train split's sources."""
        return Mixture(recipe_source(self._files))

    def _repr_html_(self) -> str:
        return dataset_html(self, self._files.manifest)

    def __getitem__(self, name: str) -> Split:
        if name not in self._files.manifest.splits:
            raise NoSuchSplit(
                f"{self.name} has no split {quoted(str(name))}. It has {listed(self)}."
            )
        return Split(TokenStream(self._files, str(name)))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files.manifest.splits)

    def __len__(self) -> int:
        return len(self._files.manifest.splits)

    def __hash__(self) -> int:
        return hash(self.version)

    def __repr__(self) -> str:
        return f"<Dataset {self.name}, version {self.version[:12]}: {', '.join(self)}>"


def open_dataset(
    where: urls.Location,
    *,
    version: str | None = None,
    tokenizer_sha256: str | None = None,
    vocab_size: int | None = None,
    check_hashes: bool = True,
    cache_dir: urls.Location | None = None,
    cache_size: int = DEFAULT_SIZE,
    anonymous: bool = False,
    requester_pays: bool = False,
) -> Dataset:
    """Opens a dataset for reading, and stays on that version even if a newer one is published.

    Args:
        where: The dataset's folder, for its current version, or one of its manifests. It may be a
            local path or a URL.
        version: The version to open, by its first characters. The default is the current one.
        tokenizer_sha256: The hash of the tokenizer that the model expects. Any other is refused.
        vocab_size: The size of the model's vocabulary. A dataset with more ids is refused.
        check_hashes: Whether tokens are checked against their hashes as they are read.
        cache_dir: Where loaders keep the parts of a remote dataset that they have downloaded.
            They use one subfolder of it. The default is TOKENMILL_CACHE, else ~/.cache/tokenmill.
        cache_size: The most bytes that the cache may hold. A size of 0 turns it off.
        anonymous: Whether to read a public S3 bucket without credentials.
        requester_pays: Whether you agree to pay for reading a requester-pays S3 bucket.
    """
    if anonymous and requester_pays:
        raise UsageError("An anonymous reader cannot pay. Give anonymous or requester_pays.")
    login = S3Login(anonymous=anonymous, requester_pays=requester_pays)
    folder, url = locate(where, login)
    named = version_named_by(url)
    if named and version is not None and not named.startswith(str(version)):
        raise UsageError(f"{url} is not the version {version}. Give the dataset's folder.")
    if version is None or named:
        manifest = read_manifest(url, login)
    else:
        manifest = DatasetFolder(folder, login).manifest(version)
        url = version_url(folder, manifest.version)
    opened = None if version_named_by(url) else datetime.now(UTC)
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
    cache_folder = os.path.abspath(os.path.expanduser(cache_dir or default_folder()))
    cache_size = require_int("cache_size", cache_size, 0)
    cache = DiskCache(cache_folder, cache_size) if cache_size else None
    files = VersionFiles(folder, manifest, check_hashes, cache, login, opened)
    return Dataset(files, with_added_tokens(manifest.roles, files.tokenizer_file()))


_SAMPLED_CHATS = 64


def stop_token_ids(files: VersionFiles) -> list[int]:
    manifest = files.manifest
    found = manifest.stop_token_ids
    in_train = {shard.source for shard in manifest.splits["train"].shards}
    for source in manifest.sources:
        if source.framing and not source.stop_token_ids and source.name in in_train:
            found += _ends_of_chats(
                TokenStream(files, "train", source.name), source.control_token_ids
            )
    return list(dict.fromkeys(found))


def _ends_of_chats(stream: TokenStream, controls: list[int]) -> list[int]:
    """Reads them off some chats, for a version that was published without them."""
    ends = []
    for number in range(min(_SAMPLED_CHATS, stream.document_starts[-1])):
        span = stream.document_span(number)
        trained = stream.tokens(*span)[stream.mask(*span)]
        # Without a mask, a line break may follow the token.
        last = trained[-1 if stream.has_masks else -2 :]
        ends += last[np.isin(last, controls)][-1:].tolist()
    return sorted(ends)
