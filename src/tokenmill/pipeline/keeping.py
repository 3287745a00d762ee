"""Whether a dataset keeps its tokenizer, and what it then gains."""

import functools
from typing import Any

import numpy as np
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.blocks import Hashes
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import CorpusBlock
from tokenmill.corpus.store import Blob, Store, in_dataset
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import key, sha256
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.roles import SpecialTokens
from tokenmill.display import redact
from tokenmill.errors import DatasetError, InputError
from tokenmill.steps.corpus_step import Selection
from tokenmill.storage import urls
from tokenmill.tokenizer.load.files import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    CONFIG,
    FILE,
    MODEL_CONFIG,
    TOOL_TEMPLATE,
    ChatTemplates,
    templates_in,
    tokenizer_files,
)
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.settings import TokenizerSettings, Training
from tokenmill.tokenizer.spec import spec_of

_EXTRA = "extra_special_tokens"
GROWING = (_EXTRA, "extend")  # A kept tokenizer follows these settings as they grow.
_SAMPLED_BLOCKS = 64


_read_tokenizer_file = functools.lru_cache(maxsize=2)(Store.get)


class TokenizerRef(Struct, frozen=True):
    """A tokenizer in the store, as jobs refer to it."""

    file: Blob
    special_tokens: SpecialTokens
    original_sha256: str | None

    @classmethod
    def put(cls, store: Store, tokenizer: Tokenizer) -> "TokenizerRef":
        # It keeps only what a manifest holds, so that a kept tokenizer gives jobs the same keys.
        roles = SpecialTokens(tokenizer.special_tokens.ids, tokenizer.special_tokens.spellings)
        return cls(store.put(tokenizer.file, sha256), roles, tokenizer.original_sha256)

    def open(self, store: Store) -> Tokenizer:
        file = _read_tokenizer_file(store, self.file)
        return Tokenizer(file, self.special_tokens, None, self.original_sha256)


def tokenizer_key(settings: TokenizerSettings) -> str:
    """Hashes the tokenizer's settings, and the files that it is loaded from."""
    return key(settings.settings(), _origin(settings))


def _origin(settings: TokenizerSettings) -> object:
    if not settings.load or settings.hub_model:
        return None
    if not urls.is_local(settings.load):
        return redact(settings.load)
    # Stored keys leave these files out. `require_same_as_folder` notices if they change an id.
    return {
        name: sha256(data)
        for name, data in tokenizer_files(settings).items()
        if name not in (ADDED_TOKENS, MODEL_CONFIG, CHAT_TEMPLATE, TOOL_TEMPLATE)
    }


def kept_settings(settings: TokenizerSettings, current: Manifest) -> TokenizerSettings | None:
    """Returns the settings of the current tokenizer with any new special tokens at their end.

    Returns None if the recipe asks for another tokenizer. A special token that the recipe no
    longer needs stays, since taking it out would move other ids.
    """
    stored = {k: v for k, v in current.recipe["tokenizer"].items() if k != "model_max_length"}
    if _meaning_of(stored) != _meaning_of(settings.settings()):
        return None
    if merges_to_gain(settings, current) < 0:
        return None
    origin = _origin(settings)
    # A dataset that extends its own tokenizer would otherwise do so again in every build.
    is_own = isinstance(origin, dict) and origin.get(FILE) == current.tokenizer_sha256
    # The stored settings are hashed as they were written, so that only the files are compared.
    if key(stored, origin) != current.tokenizer_key and not (is_own and "extend" in stored):
        return None
    extra = list(dict.fromkeys([*stored[_EXTRA], *settings.extra_special_tokens]))
    return settings.model_copy(update={_EXTRA: extra})


def merges_to_gain(settings: TokenizerSettings, current: Manifest) -> int:
    return (settings.extend or 0) - int(current.recipe["tokenizer"].get("extend", 0))


def _meaning_of(settings: dict[str, Any]) -> object:
    """Parses a tokenizer's settings, so that it is all one whether a default is written out."""
    training = Training.model_validate(settings["train"]) if "train" in settings else None
    loaded = settings.get("load", "").removesuffix("@main")
    return training, loaded, settings["special_tokens"], settings.get("added_tokens", [])


def shares_documents(store: Store, selection: Selection, current: Manifest) -> bool:
    """Says whether the corpus has a file of the current version, or one of its documents."""
    files = {file.sha256 for source in current.sources for file in source.files}
    if any(file.blob.sha256 in files for source in selection.sources for file in source.files):
        return True
    if (published := selection.past.published()) is None:
        return False
    sampled = published.blocks[:: 1 + len(published.blocks) // _SAMPLED_BLOCKS]

    def hashes_of(selected: CorpusBlock) -> Hashes:
        return selected.block.read_hashes(store).hashes[selected.block.read_kept(store), 0]

    old = np.concatenate(list(map(hashes_of, sampled)))
    return any(np.isin(hashes_of(selected), old).any() for selected in selection.blocks)


def find_published(
    store: Store, dataset: str, manifest: Manifest
) -> tuple[TokenizerRef, bytes] | None:
    """Reads a version's tokenizer, or its copy among the blobs if the published one is lost."""
    copy = layout.BLOB.path(digest=manifest.tokenizer_sha256)
    for path in (in_dataset(dataset, manifest.tokenizer_path), copy):
        data = storage.read_if_present(store.url_of(path))
        if data and sha256(data) == manifest.tokenizer_sha256:
            file = Blob(copy, len(data))
            return TokenizerRef(file, manifest.roles, manifest.tokenizer_original_sha256), data
    return None


def reuse_published(runner: Runner, dataset: str, manifest: Manifest) -> TokenizerRef | None:
    """Makes a version's tokenizer available to jobs. Returns None if it is lost."""
    if (found := find_published(runner.store, dataset, manifest)) is None:
        return None
    ref, data = found
    if not runner.intact([ref.file]):
        runner.store.put(data, sha256)
    runner.record_reuse("train", manifest.tokenizer_key, [ref.file.path])
    return ref


def require_same_ids(folder: str, manifest: Manifest, remade: TokenizerRef) -> None:
    """Refuses to replace a lost tokenizer with one that gives other ids."""
    if remade.file.sha256 != manifest.tokenizer_sha256:
        url = urls.join(folder, manifest.tokenizer_path)
        raise DatasetError(
            f"{url} is missing or damaged, and making it again gives other ids. Restore the file, "
            "or accept new ids with --retrain."
        )


def require_same_as_folder(kept: Tokenizer, loaded: Tokenizer, settings: TokenizerSettings) -> None:
    """Refuses to keep a tokenizer that its local files no longer give."""
    if kept.special_tokens.ids != loaded.special_tokens.ids:
        what = f"the roles {loaded.special_tokens.ids}, not {kept.special_tokens.ids}"
    elif kept.file != loaded.file and (
        _unnumbered(kept, loaded, settings) != _unnumbered(loaded, loaded, settings)
    ):
        what = "other tokens or settings"
    else:
        return
    raise InputError(
        f"The dataset keeps a tokenizer that is not the one at {redact(settings.load or '')}, "
        f"which has {what}. Pass --retrain to take the new ids, or set tokenizer.load to the "
        "dataset to keep the old ones."
    )


def kept_templates(store: Store, settings: TokenizerSettings, manifest: Manifest) -> ChatTemplates:
    """Returns what a version took from a remote tokenizer, so that it outlasts a change there."""
    sources = manifest.recipe["sources"]
    if not settings.load or any("template" in source.get("chat", {}) for source in sources):
        return {}
    url = store.url_of(in_dataset(manifest.name, manifest.tokenizer_config_path))
    config = storage.read_if_present(url)
    if config is None or sha256(config) != manifest.tokenizer_config_sha256:
        return {}
    return templates_in({CONFIG: config}, url)


def _unnumbered(
    tokenizer: Tokenizer, loaded: Tokenizer, settings: TokenizerSettings
) -> dict[str, Any]:
    """Leaves out what `extend` has learned, and the ids that depend on when a token was added."""
    own = {*settings.extra_special_tokens, *settings.added_tokens}
    content = spec_of(tokenizer.file).json
    if settings.extend:
        model, base = content["model"], spec_of(loaded.file).model
        vocabulary = {token: model["vocab"].get(token) for token in base["vocab"]}
        merges = model["merges"][: len(base["merges"])]
        content = content | {"model": model | {"vocab": vocabulary, "merges": merges}}
    added = {
        token["content"]: token | {"id": None} if token["content"] in own else token
        for token in content["added_tokens"]
    }
    return content | {"added_tokens": added}
