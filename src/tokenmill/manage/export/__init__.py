"""Writes a dataset in another trainer's format. A folder appears whole or not at all."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset.hashing import canonical
from tokenmill.dataset.loader.dataset import open_dataset, stop_token_ids
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.order import require_int
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.dataset.manifest import GENERATION_CONFIG, generation_config_file
from tokenmill.dataset.versions import locate, read_manifest, version_url
from tokenmill.display import listed, quoted
from tokenmill.errors import StorageError, UsageError
from tokenmill.manage.export import formats
from tokenmill.manage.export.formats import hf, megatron, olmo
from tokenmill.manage.export.source import ExportOptions, ExportSource, plan_rows
from tokenmill.manage.export.text import text
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.storage.faults import with_retries
from tokenmill.storage.local import draft_folder, sync
from tokenmill.storage.objects import copy_file, stored_sha256

FORMATS: dict[str, Callable[[ExportSource, Path], None]] = {
    "nanogpt": formats.nanogpt,
    "flat": formats.flat,
    "llmc": formats.llmc,
    "datatrove": formats.datatrove,
    "olmo": olmo,
    "hf": hf,
    "megatron": megatron,
    "text": text,
}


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
    mixture: bool | None = None,
    long_chats: LongChats | None = None,
) -> ExportResult:
    """Exports a version into a folder or to S3.

    With a seed, the documents of each split are shuffled, or else it seeds the order of rows.
    """
    if format not in FORMATS:
        raise UsageError(f"{quoted(format)} is not a format. Use one of {listed(FORMATS)}.")
    target = urls.absolute(output).rstrip("/") or "/"
    storage.require_writable(target)
    target = _require_empty_folder(target) if urls.is_local(target) else target
    folder, url = locate(dataset)
    manifest = read_manifest(url)
    with_masks = manifest.has_masks() and not without_masks
    if seed is not None:
        seed = require_int("The seed", seed, 0, 2**64 - 1)
    seq_len = require_int("seq_len", seq_len, 1)
    asked = ExportOptions(format, seed, seq_len, without_masks, mixture, long_chats)
    files = VersionFiles(folder, manifest, check_hashes=True, cache=None)
    is_mixed, loaders = plan_rows(
        open_dataset(version_url(folder, manifest.version)), manifest, asked
    )
    tokenizer_folder = urls.join(target, "tokenizer")
    source = ExportSource(files, seed, seq_len, tokenizer_folder, with_masks, is_mixed, loaders)
    if urls.is_local(target):
        with_retries("write", target, lambda: _write_atomically(target, format, source))
    else:
        identity = canonical([manifest.version, asked])
        require_empty_or_unfinished(target, identity)
        with draft_folder(tempfile.gettempdir()) as scratch:
            draft = os.path.join(scratch, "unlocked", "export")  # It locks its own parent.
            with_retries("write", draft, lambda: _write_atomically(draft, format, source))
            upload(Path(draft), target, identity)
    sizes = {name: file.size or 0 for name, file in sorted(storage.walk(target).items())}
    return ExportResult(manifest.version, target, sizes, [])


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
        if stops := stop_token_ids(source.files):
            config = generation_config_file(source.files.manifest.special_token_ids, stops)
            (draft / "tokenizer" / GENERATION_CONFIG).write_bytes(config)
        FORMATS[format](source, draft)
        for path in (*draft.rglob("*"), draft):
            sync(str(path))
        draft.rename(target)


# Puts a finished export on S3, which cannot make a folder appear at once. The files of tokens go
# first, then the small files that describe them, and last `_SUCCESS`.

SUCCESS = "_SUCCESS"
_CLAIM = "_UNFINISHED"  # It says which export the files belong to, so that only that one resumes.
_TOKEN_SUFFIXES = (".bin", ".ds", ".npy", ".parquet")
_FILES_AT_ONCE = 4


def require_empty_or_unfinished(target: str, identity: bytes) -> None:
    found = storage.walk(target)
    if found and storage.read_if_present(urls.join(target, _CLAIM)) != identity:
        raise UsageError(
            f"{target} is not empty, and is not this export left unfinished. Remove its files, or "
            "choose another."
        )


def upload(folder: Path, target: str, identity: bytes) -> None:
    storage.write(urls.join(target, _CLAIM), identity)

    def upload_file(path: Path) -> str:
        name = path.relative_to(folder).as_posix()
        url, wanted = urls.join(target, name), stored_sha256(str(path)) or ""
        if stored_sha256(url) != wanted:
            copy_file(str(path), url, wanted)
            if stored_sha256(url) != wanted:
                raise StorageError(f"{url} does not read back as it was written. Export again.")
        return f"{wanted}  {name}\n"

    files = sorted(path for path in folder.rglob("*") if path.is_file())
    lines: list[str] = []
    for are_tokens in (True, False):
        some = [path for path in files if (path.suffix in _TOKEN_SUFFIXES) == are_tokens]
        lines += prefetch_map(upload_file, some, _FILES_AT_ONCE)
    storage.write(urls.join(target, SUCCESS), "".join(lines).encode())
    storage.remove(urls.join(target, _CLAIM))
