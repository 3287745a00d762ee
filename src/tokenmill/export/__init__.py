"""Writes a dataset in another trainer's format. A folder appears whole or not at all."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from tokenmill import storage
from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError
from tokenmill.export import formats
from tokenmill.export.megatron import megatron
from tokenmill.export.source import BATCH_TOKENS, ExportSource
from tokenmill.export.upload import require_empty_or_unfinished, upload
from tokenmill.format.hashing import canonical
from tokenmill.format.manifest import Manifest
from tokenmill.loader.arguments import require_int
from tokenmill.loader.dataset import open_dataset
from tokenmill.loader.files import VersionFiles
from tokenmill.storage import urls
from tokenmill.storage.local import draft_folder, sync
from tokenmill.storage.retry import with_retries
from tokenmill.store.datasets import locate, read_manifest, version_url

FORMATS: dict[str, Callable[[ExportSource, Path], None]] = {
    "nanogpt": formats.nanogpt,
    "flat": formats.flat,
    "llmc": formats.llmc,
    "datatrove": formats.datatrove,
    "olmo": formats.olmo,
    "hf": formats.hf,
    "megatron": megatron,
}
_WITH_MASKS = ("hf", "olmo")


class ExportResult(Struct, frozen=True):
    """What `tokenmill export --json` prints."""

    version: str
    output: str
    files: dict[str, int]  # Each has its size.
    warnings: list[str]


def export(
    dataset: urls.Location,
    format: str,
    output: urls.Location,
    seed: int | None = None,
    seq_len: int = 2048,
    without_masks: bool = False,
    mixture: bool = False,
) -> ExportResult:
    """Exports a version into a folder or to S3.

    With a seed, the documents of each split are shuffled, or else it seeds the mixture.
    """
    if format not in FORMATS:
        raise UsageError(f"{quoted(format)} is not a format. Use one of {listed(FORMATS)}.")
    target = urls.absolute(output).rstrip("/") or "/"
    storage.require_writable(target)
    target = _require_empty_folder(target) if urls.is_local(target) else target
    folder, url = locate(dataset)
    manifest = read_manifest(url)
    with_masks = manifest.has_masks() and not without_masks
    if with_masks and format not in _WITH_MASKS:
        raise UsageError(
            f"This dataset has loss masks, which the format {format} cannot hold. Use hf or olmo, "
            "or pass --without-masks to train on the prompts too."
        )
    if seed is not None:
        seed = require_int("The seed", seed, 0, 2**64 - 1)
    files = VersionFiles(folder, manifest, check_hashes=True, cache=None)
    seq_len, mixed = require_int("seq_len", seq_len, 1), None
    if mixture:
        whole = open_dataset(version_url(folder, manifest.version)).mixture()
        mixed = whole.loader(seq_len, -(-BATCH_TOKENS // seq_len), seed=seed or 0, boundaries=True)
    source = ExportSource(files, seed, seq_len, urls.join(target, "tokenizer"), with_masks, mixed)
    if urls.is_local(target):
        with_retries("write", target, lambda: _write_atomically(target, format, source))
    else:
        identity = canonical([manifest.version, format, seed, seq_len, with_masks, mixture])
        require_empty_or_unfinished(target, identity)
        with draft_folder(tempfile.gettempdir()) as scratch:
            draft = os.path.join(scratch, "export")
            with_retries("write", draft, lambda: _write_atomically(draft, format, source))
            upload(Path(draft), target, identity)
    sizes = {name: file.size or 0 for name, file in sorted(storage.walk(target).items())}
    return ExportResult(manifest.version, target, sizes, _warnings(manifest, format, mixture))


def _warnings(manifest: Manifest, format: str, mixture: bool) -> list[str]:
    phases = len(manifest.recipe.get("mixture", ()))
    if format == "megatron" and phases > 1:
        return [
            "Megatron has no phases. train.txt blends them all, and each has a list of its own."
        ]
    if phases and not mixture and format != "megatron":
        return ["The export has each train document once. To follow the mixture, pass --mixture."]
    return []


def _require_empty_folder(output: str) -> str:
    """Returns the real path of `output`, after checking that an export may replace it."""
    target = os.path.realpath(output)
    if os.path.exists(target) and not (os.path.isdir(target) and not os.listdir(target)):
        raise UsageError(
            f"{target} exists and is not an empty folder. Remove it, or choose another."
        )
    if target == os.path.realpath(os.curdir):
        raise UsageError(
            "An export replaces its folder, so that cannot be the working folder. Name a new one."
        )
    return target


def _write_atomically(target: str, format: str, source: ExportSource) -> None:
    """Writes everything into a draft folder, and then renames that to `target`."""
    with draft_folder(os.path.dirname(target)) as scratch:
        draft = Path(scratch, "export")
        (draft / "tokenizer").mkdir(parents=True)
        (draft / "tokenizer" / "tokenizer.json").write_bytes(source.files.tokenizer_file())
        (draft / "tokenizer" / "tokenizer_config.json").write_bytes(source.files.tokenizer_config())
        FORMATS[format](source, draft)
        for path in (*draft.rglob("*"), draft):
            sync(str(path))
        draft.rename(target)
