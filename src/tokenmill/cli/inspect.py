"""Defines the commands that read a dataset: verify, inspect, report and export."""

import sys
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from tokenmill.cli.options import Dataset, Json, Quick, Version, one_version
from tokenmill.cli.output import say, say_json, say_summary, warn
from tokenmill.display import byte_size, counted, printable, record_location
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.format.manifest import Manifest
    from tokenmill.loader import Loader, Origin, Split
    from tokenmill.tokenizer.model import Tokenizer

_TOKEN_STYLES = ("black on #b9d6ff", "black on #ffe0a6")


class _TokenView(NamedTuple):
    """Some tokens that `inspect` shows, and where they came from."""

    title: str
    origins: list["Origin"]
    ids: list[int]
    length: int  # This is how many ids there would be without --limit.


def _open(dataset: str, version: str | None) -> tuple[str, "Manifest"]:
    from tokenmill.store.datasets import locate, read_manifest, version_named_by

    folder, url = locate(dataset)
    if version is None:
        return folder, read_manifest(url)
    from tokenmill.history.versions import find_manifest

    one_version(version_named_by(url), version)
    return folder, find_manifest(folder, version)


def verify(
    dataset: Dataset, version: Version = None, quick: Quick = False, json: Json = False
) -> None:
    """Check a published version, and name every damaged object."""
    from tokenmill.history.versions import audit

    folder, manifest = _open(dataset, version)
    found = audit(folder, manifest, quick)
    if json:
        say_json(found)
    elif found.damaged:
        for damage in found.damaged:
            say(f"{damage.path} {damage.problem}")
    else:
        verdict, how = ("seems", "are there") if quick else ("is", "passed every check")
        say(f"Version {found.version[:12]} {verdict} whole: its {found.objects:,} objects {how}.")
    found.require_whole(folder, named=0)


def inspect(
    dataset: Dataset,
    version: Version = None,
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
    from tokenmill.store.datasets import version_url

    asked = [number for number in (document, token, sample, step) if number is not None]
    if len(asked) > 1:
        raise UsageError("Give only one of --document, --token, --sample and --step.")
    folder, manifest = _open(dataset, version)
    if not asked:
        _say_overview(manifest, json)
        return

    opened = open_dataset(version_url(folder, manifest.version), cache_size=0)[split]
    if document is not None:
        views = [_document_view(opened, document, limit)]
    elif token is not None:
        views = [_document_view(opened, opened.document_at(token), limit, around=token)]
    elif sample is not None and seq_len is not None:
        loader = opened.loader(seq_len, 1, seed=seed, packing=packing)
        views = [_sample_view(loader, sample, limit)]
    elif step is not None and seq_len is not None and global_batch_size is not None:
        loader = opened.loader(seq_len, global_batch_size, seed=seed, packing=packing)
        samples = range(step * global_batch_size, (step + 1) * global_batch_size)
        views = [_sample_view(loader, number, limit) for number in samples]
    else:
        raise UsageError(
            "--sample needs the loader's --seq-len, and --step needs its --global-batch-size too."
        )
    _say_views(folder, manifest, views, json)


def _say_overview(manifest: "Manifest", json: bool) -> None:
    from tokenmill.report.warnings import warnings_of

    if json:
        say_json(manifest)
        return
    warn(warnings_of(manifest))
    say(f"{manifest.name}, version {manifest.version}")
    say_summary(manifest)


def _document_view(
    split: "Split", document: int, limit: int, around: int | None = None
) -> _TokenView:
    """Returns up to `limit` tokens of a document, from its start or around a token's offset."""
    start, stop = split.document_span(document)
    first = start if around is None else max(start, around - limit // 2)
    title = f"{split.name}, document {document:,}: tokens {start:,} to {stop:,}"
    if first > start:
        title += f", shown from {first:,}"
    ids = split.tokens(first, min(stop, first + limit)).tolist()
    return _TokenView(title, [split.origin(document)], ids, stop - first)


def _sample_view(loader: "Loader", number: int, limit: int) -> _TokenView:
    batch = loader.sample(number)
    ids = batch.inputs[0, : batch.lengths[0]].tolist()
    return _TokenView(f"sample {number:,}", loader.origins(number), ids[:limit], len(ids))


def _say_views(folder: str, manifest: "Manifest", views: list[_TokenView], json: bool) -> None:
    from tokenmill.loader.dataset import tokenizer_file
    from tokenmill.tokenizer.model import Tokenizer

    tokenizer = Tokenizer(tokenizer_file(folder, manifest), manifest.roles)
    if not json:
        for view in views:
            _say_view(view, tokenizer)
        return
    shown = [
        {
            "title": view.title,
            "origins": [_origin_fields(origin) for origin in view.origins],
            "ids": view.ids,
            "text": tokenizer.decode(view.ids),
        }
        for view in views
    ]
    say_json({"version": manifest.version, "shown": shown})


def _say_view(view: _TokenView, tokenizer: "Tokenizer") -> None:
    say(view.title)
    for origin in view.origins:
        where = record_location(origin.file, origin.member, origin.record)
        say(f"  from {origin.source}: {where} (document {origin.document:,})")
        if origin.id is not None:
            say(f"  id {origin.id}")
    _say_tokens(view.ids, tokenizer)
    if hidden := view.length - len(view.ids):
        print(f"[{counted(hidden, 'more token')}: raise --limit]", file=sys.stderr)


def _say_tokens(ids: list[int], tokenizer: "Tokenizer") -> None:
    """Prints the text of some ids. On a terminal, the tokens have alternating colours."""
    from rich.console import Console
    from rich.text import Text

    from tokenmill.report.tokens import decode_tokens

    text = Text()
    for number, token in enumerate(decode_tokens(tokenizer, ids)):
        if token.special:
            text.append(f"⟦{printable(token.text)}⟧", "bold reverse")
        else:
            text.append(printable(token.text), _TOKEN_STYLES[number % 2])
    console = Console(soft_wrap=True)
    if console.is_terminal:
        console.print(text)
    else:
        print(text.plain)


def report(
    dataset: Dataset,
    output: Annotated[str, Option(help="The HTML file to write.")],
    version: Version = None,
) -> None:
    """Draw a version's report, as one self-contained HTML page."""
    from tokenmill import storage
    from tokenmill.report.page import render
    from tokenmill.storage import urls

    storage.write(urls.absolute(output), render(*_open(dataset, version)).encode())
    say(f"Wrote {output}")


def export(
    dataset: Dataset,
    format: Annotated[str, Option(help="nanogpt, flat, llmc, datatrove, olmo, hf or megatron.")],
    output: Annotated[str, Option(help="A local folder that is empty or does not exist.")],
    version: Version = None,
    shuffle_seed: Annotated[
        int | None, Option(help="Shuffle the documents with this seed.")
    ] = None,
    seq_len: Annotated[int, Option(help="The length of a block, for hf.")] = 2048,
) -> None:
    """Write a dataset in another trainer's format."""
    from tokenmill.export import export
    from tokenmill.store.datasets import version_url

    if version is not None:
        folder, manifest = _open(dataset, version)
        dataset = version_url(folder, manifest.version)
    files = export(dataset, format, output, shuffle_seed, seq_len)
    size = byte_size(sum(file.stat().st_size for file in files))
    say(f"Wrote {counted(len(files), 'file')}, {size}, in {output}")


def _origin_fields(origin: "Origin") -> dict[str, object]:
    return origin._asdict() | ({} if origin.id is None else {"id": origin.id})
