"""Writes a dataset in another trainer's format, whole or not at all."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError
from tokenmill.export import formats
from tokenmill.export.source import Export
from tokenmill.format.manifest import StoredObject
from tokenmill.loader.arguments import require_int
from tokenmill.loader.dataset import tokenizer_file
from tokenmill.loader.files import Files
from tokenmill.storage import urls
from tokenmill.storage.local import draft_path, sync
from tokenmill.storage.retry import with_retries
from tokenmill.store.datasets import locate, read_manifest, read_object

FORMATS: dict[str, Callable[[Export, Path], None]] = {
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
    """With a seed, the documents of each split are shuffled. Returns the files written."""
    if format not in FORMATS:
        raise UsageError(f"{quoted(format)} is not a format. Use one of {listed(FORMATS)}.")
    target = urls.absolute(output)
    if not urls.is_local(target):
        raise UsageError(f"Cannot export to {target}: only a local folder can appear all at once.")
    target = os.path.realpath(target)
    if os.path.exists(target) and not (os.path.isdir(target) and not os.listdir(target)):
        raise UsageError(
            f"{target} exists and is not an empty folder. Remove it, or choose another."
        )
    if target == os.path.realpath(os.curdir):
        raise UsageError("An export replaces its folder, so it cannot be this one. Name a new one.")
    folder, url = locate(dataset)
    manifest = read_manifest(url)
    config = StoredObject(manifest.tokenizer_config_path, manifest.tokenizer_config_sha256)
    tokenizer = {
        "tokenizer.json": tokenizer_file(folder, manifest),
        "tokenizer_config.json": read_object(folder, config),
    }
    shuffle = None if seed is None else require_int("The seed", seed, 0, 2**64 - 1)
    job = Export(Files(folder, manifest, True, None), shuffle, require_int("seq_len", seq_len, 1))

    def write() -> None:
        draft = Path(draft_path(os.path.dirname(target)))
        try:
            (draft / "tokenizer").mkdir(parents=True)
            for name, data in tokenizer.items():
                (draft / "tokenizer" / name).write_bytes(data)
            FORMATS[format](job, draft)
            for path in (*draft.rglob("*"), draft):
                sync(str(path))
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    with_retries("write", target, write)
    return sorted(path for path in Path(target).rglob("*") if path.is_file())
