"""Whether a dataset keeps its tokenizer, and the tokens that it then gains."""

from typing import Any

import numpy as np

from tokenmill import storage
from tokenmill.display import redact
from tokenmill.errors import DatasetError
from tokenmill.format.hashing import key, sha256
from tokenmill.format.manifest import Manifest
from tokenmill.jobs.runner import Runner
from tokenmill.recipe import TokenizerSettings
from tokenmill.selectors.selector import Selection
from tokenmill.stages.train import TokenizerRef
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store, in_dataset
from tokenmill.tokenizer.files import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    MODEL_CONFIG,
    TOOL_TEMPLATE,
    tokenizer_files,
)

_EXTRA = "extra_special_tokens"
_SAMPLED_BLOCKS = 64


def tokenizer_key(settings: TokenizerSettings) -> str:
    """Hashes the tokenizer's settings, and the files that it is loaded from."""
    return key(settings.settings(), _origin(settings))


def _origin(settings: TokenizerSettings) -> object:
    if not settings.load or settings.hub_model:
        return None
    if not urls.is_local(settings.load):
        return redact(settings.load)
    # The key is part of a version, and tokenmill-v1 left these files out of it.
    # `review_loaded` notices if they change the tokenizer's ids.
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
    if _apart_from_extra(stored) != _apart_from_extra(settings.settings()):
        return None
    if key(stored, _origin(settings)) != current.tokenizer_key:
        return None
    extra = list(dict.fromkeys([*stored[_EXTRA], *settings.extra_special_tokens]))
    return settings.model_copy(update={_EXTRA: extra})


def _apart_from_extra(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {_EXTRA: None, "load": settings.get("load", "").removesuffix("@main")}


def shares_documents(store: Store, selection: Selection, current: Manifest) -> bool:
    """Says whether the corpus has a file of the current version, or one of its documents."""
    files = {file.sha256 for source in current.sources for file in source.files}
    if any(file.blob.sha256 in files for source in selection.sources for file in source.files):
        return True
    if (published := selection.past.published()) is None:
        return False
    sampled = published.blocks[:: 1 + len(published.blocks) // _SAMPLED_BLOCKS]
    old = np.concatenate([selected.block.read_table(store).hashes[:, 0] for selected in sampled])
    tables = (selected.block.read_table(store) for selected in selection.blocks)
    return any(np.isin(table.hashes[:, 0], old).any() for table in tables)


def find_published(
    store: Store, dataset: str, manifest: Manifest
) -> tuple[TokenizerRef, bytes] | None:
    """Reads a version's tokenizer, or its copy among the blobs if the published one is lost."""
    copy = layout.BLOB.path(sha256=manifest.tokenizer_sha256)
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
        runner.store.put(data)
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
