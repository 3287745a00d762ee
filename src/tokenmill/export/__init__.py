"""Writes a dataset in another trainer's format. The output appears whole or not at all."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError
from tokenmill.export import formats
from tokenmill.export.source import ExportSource
from tokenmill.format.manifest import Manifest, StoredObject
from tokenmill.loader.arguments import require_int
from tokenmill.loader.dataset import tokenizer_file
from tokenmill.loader.files import VersionFiles
from tokenmill.storage import urls
from tokenmill.storage.local import draft_path, sync
from tokenmill.storage.retry import with_retries
from tokenmill.store.datasets import locate, read_manifest, read_object

FORMATS: dict[str, Callable[[ExportSource, Path], None]] = {
    "nanogpt": formats.nanogpt,
    "flat": formats.flat,
    "llmc": formats.llmc,
    "datatrove": formats.datatrove,
    "olmo": formats.olmo,
    "hf": formats.hf,
    "megatron": formats.megatron,
}


def export(
    dataset: urls.Location,
    format: str,
    output: urls.Location,
    seed: int | None = None,
    seq_len: int = 2048,
) -> list[Path]:
    """Exports a version into the local folder `output`, and returns the files written.

    With a seed, the documents of each split are shuffled. Only the hf format uses `seq_len`.
    """
    if format not in FORMATS:
        raise UsageError(f"{quoted(format)} is not a format. Use one of {listed(FORMATS)}.")
    target = _require_empty_folder(output)
    folder, url = locate(dataset)
    manifest = read_manifest(url)
    tokenizer = _tokenizer_files(folder, manifest)
    if seed is not None:
        seed = require_int("The seed", seed, 0, 2**64 - 1)
    files = VersionFiles(folder, manifest, check_hashes=True, cache=None)
    seq_len = require_int("seq_len", seq_len, 1)
    source = ExportSource(files, seed, seq_len, os.path.join(target, "tokenizer"))
    with_retries("write", target, lambda: _write_atomically(target, format, source, tokenizer))
    return sorted(path for path in Path(target).rglob("*") if path.is_file())


def _require_empty_folder(output: urls.Location) -> str:
    """Returns the real path of `output`, after checking that an export may replace it."""
    target = urls.absolute(output)
    if not urls.is_local(target):
        raise UsageError(
            f"Cannot export to {target}, because only a local folder can appear all at once. "
            "Export to a local folder, and then copy it."
        )
    target = os.path.realpath(target)
    if os.path.exists(target) and not (os.path.isdir(target) and not os.listdir(target)):
        raise UsageError(
            f"{target} exists and is not an empty folder. Remove it, or choose another."
        )
    if target == os.path.realpath(os.curdir):
        raise UsageError(
            "An export replaces its folder, so that cannot be the working folder. Name a new one."
        )
    return target


def _tokenizer_files(folder: str, manifest: Manifest) -> dict[str, bytes]:
    config = StoredObject(manifest.tokenizer_config_path, manifest.tokenizer_config_sha256)
    return {
        "tokenizer.json": tokenizer_file(folder, manifest),
        "tokenizer_config.json": read_object(folder, config),
    }


def _write_atomically(
    target: str, format: str, source: ExportSource, tokenizer: dict[str, bytes]
) -> None:
    """Writes everything into a draft folder, and then renames that to `target`."""
    draft = Path(draft_path(os.path.dirname(target)))
    try:
        (draft / "tokenizer").mkdir(parents=True)
        for name, data in tokenizer.items():
            (draft / "tokenizer" / name).write_bytes(data)
        FORMATS[format](source, draft)
        for path in (*draft.rglob("*"), draft):
            sync(str(path))
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
