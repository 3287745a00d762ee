"""Defines the commands that read a dataset: verify, inspect and report."""

import sys
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from tokenmill.cli.options import (
    Dataset,
    GlobalBatchSize,
    Json,
    LongChats,
    Quick,
    State,
    Version,
    open_version,
)
from tokenmill.cli.output import say, say_json, say_summary, warn
from tokenmill.display import counted, printable, record_location, redact
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.loader import Origin, Split
    from tokenmill.dataset.loader.stream import BatchRow
    from tokenmill.dataset.manifest import Manifest
    from tokenmill.manage.trained import TrainingRun
    from tokenmill.tokenizer.model import Tokenizer

_TOKEN_STYLES = ("black on #b9d6ff", "black on #ffe0a6")


class _TokenView(NamedTuple):
    """Some tokens that `inspect` shows, and where they came from."""

    title: str
    origins: list["Origin"]
    ids: list[int]
    mask: list[bool]
    length: int  # This is how many ids there would be without --limit.


def verify(
    dataset: Dataset, version: Version = None, quick: Quick = False, json: Json = False
) -> None:
    """Check a published version, and name every damaged object."""
    from tokenmill.manage.versions import audit

    folder, manifest = open_version(dataset, version)
    found = audit(folder, manifest, quick)
    if json:
        say_json(found)
    elif found.damaged:
        for damage in found.damaged:
            say(f"{damage.path} {damage.problem}")
    else:
        verb, how = ("seems", "are there") if quick else ("is", "passed every check")
        say(f"Version {found.version[:12]} {verb} intact: its {found.objects:,} objects {how}.")
    found.require_intact(folder, named=0)


def inspect(
    dataset: Dataset,
    version: Version = None,
    split: Annotated[
        str | None,
        Option(help="The split to look in. Default: train, or for a loader any mixture."),
    ] = None,
    document: Annotated[int | None, Option(help="Show the document with this number.")] = None,
    token: Annotated[int | None, Option(help="Show the text around this token offset.")] = None,
    sample: Annotated[int | None, Option(help="Show a loader's sample with this number.")] = None,
    step: Annotated[int | None, Option(help="Show a loader's batch at this step, from 0.")] = None,
    state: State = None,
    global_batch_size: GlobalBatchSize = None,
    seq_len: Annotated[int | None, Option(help="The loader's seq_len, without a state.")] = None,
    seed: Annotated[int | None, Option(help="The loader's seed. Default: 0.")] = None,
    packing: Annotated[
        bool | None, Option("--packing/--no-packing", help="The loader's packing.")
    ] = None,
    long_chats: LongChats = None,
    limit: Annotated[int, Option(min=0, help="The most tokens to show of each.")] = 2048,
    json: Json = False,
) -> None:
    """Show a dataset's summary, or some tokens and where they came from."""
    from tokenmill.dataset.loader import open_dataset
    from tokenmill.dataset.loader.loader import spans_of
    from tokenmill.dataset.versions import version_url

    asked = [number for number in (document, token, sample, step) if number is not None]
    if len(asked) > 1:
        raise UsageError("Give only one of --document, --token, --sample and --step.")
    folder, manifest = open_version(dataset, version)
    if state:
        from tokenmill.manage.trained import open_run  # It loads pyarrow.

        if sample is None and step is None:
            raise UsageError("--state needs --step or --sample.")
        given: dict[str, object] = {
            "version": version,
            "split": split,
            "packing": packing,
            "long-chats": long_chats,
        }
        run = open_run(state, [(folder, manifest)], global_batch_size)
        for name, own in (("seq_len", seq_len), ("seed", seed)):
            given[name.replace("_", "-")] = None if own == run.state.settings[name] else own
        if name := next((name for name, own in given.items() if own is not None), ""):
            raise UsageError(f"The state has the job's settings. Leave out --{name}.")
        _say_replay(run, sample, step, limit, json)
        return
    if not asked:
        _say_overview(manifest, json)
        return

    whole = open_dataset(version_url(folder, manifest.version), cache_size=0)
    opened, is_mixed = whole[split or "train"], split is None and "mixture" in manifest.recipe
    samples_of = whole.mixture() if is_mixed else opened
    label = " of the mixture" if is_mixed else ""
    if document is not None:
        views = [_document_view(opened, document, limit)]
    elif token is not None:
        views = [_document_view(opened, opened.document_at(token), limit, around=token)]
    elif seq_len is not None and (step is None or global_batch_size):
        size = 1 if step is None else global_batch_size or 1
        loader = samples_of.loader(
            seq_len, size, seed=seed or 0, packing=packing, long_chats=long_chats
        )
        samples = range(asked[0] * size, (asked[0] + 1) * size)
        if is_mixed:  # Its last batch may be short. Past that, the first sample gives the error.
            samples = samples[: max(1, loader.samples_per_epoch - samples.start)]
        views = [_row_view(f"sample {n:,}{label}", spans_of(loader, n), limit) for n in samples]
    else:
        raise UsageError(
            "Give the job's --state. Without one, --sample needs the loader's --seq-len, and "
            "--step needs its --global-batch-size too."
        )
    _say_views(whole.tokenizer, manifest, views, json)


def _say_overview(manifest: "Manifest", json: bool) -> None:
    from tokenmill.web.warnings import warnings_of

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
    mask = split.loss_mask(document)[first - start :][:limit].tolist()
    return _TokenView(title, [split.origin(document)], ids, mask, stop - first)


def _row_view(title: str, row: "BatchRow", limit: int) -> _TokenView:
    from tokenmill.dataset.loader.stream import origins_in

    ids = [n for stream, start, stop, _ in row for n in stream.tokens(start, stop).tolist()]
    mask = [bit for stream, start, stop, _ in row for bit in stream.mask(start, stop).tolist()]
    return _TokenView(title, origins_in(row), ids[:limit], mask[:limit], len(ids))


def _say_replay(
    run: "TrainingRun", sample: int | None, step: int | None, limit: int, json: bool
) -> None:
    samples, views = run.samples_at(sample, step), []
    for number in samples:
        row = run.course.row(number)
        where = f"version {row[0][0].manifest.version[:12]}" if row else "another dataset"
        views.append(_row_view(f"sample {number:,}, of {where}", row, limit))
    files = (run.course.up_to(samples[-1]).versions() or run.course.versions())[-1]
    _say_views(files.tokenizer, files.manifest, views, json)


def _say_views(
    tokenizer: "Tokenizer", manifest: "Manifest", views: list[_TokenView], json: bool
) -> None:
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
        | ({"loss_mask": view.mask} if manifest.has_masks() else {})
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
    if not all(view.mask):
        say(f"  trained on the {sum(view.mask):,} tokens between « and »")
    _say_tokens(view, tokenizer)
    if hidden := view.length - len(view.ids):
        print(f"[{counted(hidden, 'more token')}: raise --limit]", file=sys.stderr)


def _say_tokens(view: _TokenView, tokenizer: "Tokenizer") -> None:
    """Prints the text of some ids. On a terminal, the tokens have alternating colours."""
    from rich.console import Console
    from rich.text import Text

    from tokenmill.web.figures import decode_masked

    text = Text()
    for trained, run in groupby(decode_masked(tokenizer, view.ids, view.mask), lambda t: t.trained):
        opening, closing = "«»" if trained and not all(view.mask) else ("", "")
        text.append(opening)
        for number, token in enumerate(run):
            if token.special:
                text.append(f"⟦{printable(token.text)}⟧", "bold reverse" if trained else "dim")
            else:
                text.append(printable(token.text), _TOKEN_STYLES[number % 2] if trained else "dim")
        text.append(closing)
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
    from tokenmill.manage.work_files import read_examples
    from tokenmill.storage import urls
    from tokenmill.web.report import report_renderer

    folder, manifest = open_version(dataset, version)
    page = report_renderer(folder, manifest)(read_examples(folder, manifest))
    storage.write(urls.absolute(output), page.encode())
    say(f"Wrote {redact(output)}")


def _origin_fields(origin: "Origin") -> dict[str, object]:
    return origin._asdict() | ({} if origin.id is None else {"id": origin.id})
