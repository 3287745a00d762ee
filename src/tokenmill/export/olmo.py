"""Writes the files that OLMo-core reads."""

import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.export.formats import (
    exported_names,
    group_into_files,
    metadata,
    write_documents,
    write_json,
)
from tokenmill.export.source import ExportSource, TokenBatch, in_order
from tokenmill.loader.stream import TokenStream


def olmo(source: ExportSource, folder: Path) -> None:
    """Writes .npy files that have no NumPy header, since OLMo maps them as they are.

    The .csv.gz beside each has a line for each document, with its first offset and its end. A loss
    mask has a byte for each token.
    """
    for split in exported_names(source, str, ["tokenizer", "meta.json"]):
        (folder / split).mkdir()
        for number, batches in enumerate(group_into_files(_documents(source, split))):
            path = folder / split / f"part-{number:05}.npy"
            if source.with_masks:
                batches = _writing_masks(path.with_name(f"labels_mask-{number:05}.npy"), batches)
            with gzip.GzipFile(path.with_suffix(".csv.gz"), "xb", 1, mtime=0) as table:
                for offsets in write_documents(path, batches):
                    spans = itertools.pairwise(offsets.tolist())
                    table.write(b"".join(b"%d,%d\n" % span for span in spans))
    write_json(folder / "meta.json", metadata(source))


def _writing_masks(path: Path, batches: Iterator[TokenBatch]) -> Iterator[TokenBatch]:
    with path.open("xb") as file:
        for batch in batches:
            assert batch.mask is not None
            file.write(batch.mask.data)
            yield batch


def _documents(source: ExportSource, split: str) -> Iterator[TokenBatch]:
    """OLMo-core finds the documents of a local file by their eos, and ignores the table."""
    manifest, has_chats = source.files.manifest, source.has_chats(split)
    if "eos" in manifest.framing and not has_chats:
        return source.batches(split)
    if (eos := manifest.special_token_ids.get("eos")) is None:
        raise UsageError(
            "OLMo-core ends a document at eos, which this tokenizer lacks. Name one under "
            "tokenizer.special_tokens, and build again."
        )
    if has_chats:
        _require_no_eos_inside_chats(source, split, eos)
    return (_ending_in(batch, eos) for batch in source.batches(split))


def _require_no_eos_inside_chats(source: ExportSource, split: str, eos: int) -> None:
    manifest = source.files.manifest
    present = {shard.source for shard in manifest.splits[split].shards}
    for record in manifest.sources:
        if record.name not in present or not record.framing or eos not in record.control_token_ids:
            continue
        for batch in in_order(TokenStream(source.files, split, record.name), with_masks=False):
            is_last = np.zeros(len(batch.tokens), bool)
            is_last[np.cumsum(batch.lengths) - 1] = True
            if (batch.tokens[~is_last] == eos).any():
                raise UsageError(
                    f"The chats of {quoted(record.name)} have eos inside them, where OLMo-core "
                    "would cut them, and part replies from their prompts. Use --format hf, or set "
                    "tokenizer.special_tokens.eos to a token that the template does not write."
                )


def _ending_in(batch: TokenBatch, eos: int) -> TokenBatch:
    """Puts an eos, which is not trained on, after each document that lacks one."""
    ends = np.cumsum(batch.lengths)
    lacks = batch.tokens[ends - 1] != eos
    mask = None if batch.mask is None else np.insert(batch.mask, ends[lacks], False)
    return TokenBatch(np.insert(batch.tokens, ends[lacks], eos), batch.lengths + lacks, mask)
