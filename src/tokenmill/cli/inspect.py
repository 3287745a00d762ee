"""The commands that read a dataset: verify, inspect, report and export."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tokenmill.cli.options import Dataset, Json, Quick
from tokenmill.cli.output import say, say_json, say_summary, warn
from tokenmill.display import byte_size, counted, place, printable
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.format.manifest import Manifest
    from tokenmill.loader import Origin
    from tokenmill.tokenizer.model import Tokenizer

_STYLES = ("black on #b9d6ff", "black on #ffe0a6")


def _open(dataset: str) -> tuple[str, "Manifest"]:
    from tokenmill.store.datasets import locate, read_manifest

    folder, url = locate(dataset)
    return folder, read_manifest(url)


def verify(dataset: Dataset, quick: Quick = False, json: Json = False) -> None:
    """Check a published version, and name every damaged object."""
    from tokenmill.history.versions import audit

    folder, manifest = _open(dataset)
    found = audit(folder, manifest, quick)
    if json:
        say_json(found)
    elif not found.damaged:
        verdict, how = ("seems", "are there") if quick else ("is", "passed every check")
        say(f"Version {found.version[:12]} {verdict} whole: its {found.objects:,} objects {how}.")
    for item in () if json else found.damaged:
        say(f"{item.path} {item.problem}")
    found.require_whole(folder, named=0)


def inspect(
    dataset: Dataset,
    split: Annotated[str, Option(help="The split to look in.")] = "train",
    document: Annotated[int | None, Option(help="Show the document with this number.")] = None,
    token: Annotated[int | None, Option(help="Show the text around this token offset.")] = None,
    sample: Annotated[int | None, Option(help="Show a loader's sample with this number.")] = None,
    step: Annotated[int | None, Option(help="Show a loader's batch at this step, from 0.")] = None,
    seq_len: Annotated[int | None, Option(help="The loader's seq_len.")] = None,
    global_batch_size: Annotated[int | None, Option(help="The loader's, for --step.")] = None,
    seed: Annotated[int, Option(help="The loader's seed.")] = 0,
    packing: Annotated[bool, Option("--packing", help="The loader packs documents.")] = False,
    limit: Annotated[int, Option(min=0, help="The most tokens to show of each.")] = 2048,
    json: Json = False,
) -> None:
    """Show a dataset's summary, or some tokens and where they came from."""
    from tokenmill.loader import open_dataset
    from tokenmill.loader.dataset import tokenizer_file
    from tokenmill.report.warnings import warnings_of
    from tokenmill.store.datasets import version_url
    from tokenmill.tokenizer.model import Tokenizer

    asked = [number for number in (document, token, sample, step) if number is not None]
    if len(asked) > 1:
        raise UsageError("Give only one of --document, --token, --sample and --step.")
    folder, manifest = _open(dataset)
    if not asked and json:
        say_json(manifest)
    elif not asked:
        warn(warnings_of(manifest))
        say(f"{manifest.name}, version {manifest.version}")
        say_summary(manifest)
    if not asked:
        return

    part = open_dataset(version_url(folder, manifest.version), cache_size=0)[split]
    views: list[tuple[str, list[Origin], list[int], int]] = []
    if sample is None and step is None:
        number = part.document_at(token) if token is not None else asked[0]
        start, stop = part.document_span(number)
        first = start if token is None else max(start, token - limit // 2)
        title = f"{split}, document {number:,}: tokens {start:,} to {stop:,}"
        ids = part.tokens(first, min(stop, first + limit)).tolist()
        views.append(
            (
                title + f", shown from {first:,}" * (first > start),
                [part.origin(number)],
                ids,
                stop - first,
            )
        )
    elif seq_len is None or (step is not None and global_batch_size is None):
        raise UsageError(
            "--sample needs the loader's --seq-len, and --step its --global-batch-size too."
        )
    else:
        size = 1 if step is None else global_batch_size or 0
        loader = part.loader(seq_len, size, seed=seed, packing=packing)
        for number in range(asked[0] * size, (asked[0] + 1) * size):
            batch = loader.sample(number)
            ids = batch.inputs[0, : batch.lengths[0]].tolist()
            views.append((f"sample {number:,}", loader.origins(number), ids[:limit], len(ids)))
    tokenizer = Tokenizer(tokenizer_file(folder, manifest), manifest.roles)
    if json:
        shown = [
            {
                "title": title,
                "origins": [o._asdict() for o in origins],
                "ids": ids,
                "text": tokenizer.decode(ids),
            }
            for title, origins, ids, _ in views
        ]
        say_json({"version": manifest.version, "shown": shown})
    for view in () if json else views:
        _show(tokenizer, *view)


def _show(
    tokenizer: "Tokenizer", title: str, origins: list["Origin"], ids: list[int], length: int
) -> None:
    from rich.console import Console
    from rich.text import Text

    from tokenmill.report.tokens import pieces

    say(title)
    for origin in origins:
        where = place(origin.file, origin.member, origin.record)
        say(f"  from {origin.source}: {where} (document {origin.document:,})")
    text = Text()
    for number, piece in enumerate(pieces(tokenizer, ids)):
        if piece.special:
            text.append(f"⟦{printable(piece.text)}⟧", "bold reverse")
        else:
            text.append(printable(piece.text), _STYLES[number % 2])
    console = Console(soft_wrap=True)
    if console.is_terminal:
        console.print(text)
    else:
        print(text.plain)
    if length > len(ids):
        print(f"[{counted(length - len(ids), 'more token')}: raise --limit]", file=sys.stderr)


def report(
    dataset: Dataset, output: Annotated[str, Option(help="The HTML file to write.")]
) -> None:
    """Draw a version's report, as one self-contained HTML page."""
    from tokenmill import storage
    from tokenmill.report.page import render
    from tokenmill.storage import urls

    storage.write(urls.absolute(output), render(*_open(dataset)).encode())
    say(f"Wrote {output}")


def export(
    dataset: Dataset,
    format: Annotated[str, Option(help="nanogpt, flat, llmc, datatrove, olmo, hf or megatron.")],
    output: Annotated[str, Option(help="A local folder that is empty or does not exist.")],
    shuffle_seed: Annotated[
        int | None, Option(help="Shuffle the documents with this seed.")
    ] = None,
    seq_len: Annotated[int, Option(help="The length of a block, for hf.")] = 2048,
) -> None:
    """Write a dataset in another trainer's format."""
    from tokenmill.export import export

    files = export(dataset, format, output, shuffle_seed, seq_len)
    size = byte_size(sum(file.stat().st_size for file in files))
    say(f"Wrote {counted(len(files), 'file')}, {size}, in {output}")
