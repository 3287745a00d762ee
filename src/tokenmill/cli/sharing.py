"""The commands that hand a dataset over, or take a document down: export, copy, card and find."""

import signal
import sys
from collections.abc import Iterator
from json import dumps
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.options import (
    Dataset,
    GlobalBatchSize,
    Json,
    LongChats,
    State,
    Version,
    open_version,
)
from tokenmill.cli.output import plain, say, say_json, warn
from tokenmill.display import byte_size, counted, printable, quoted, record_location, redact
from tokenmill.errors import MissingError, UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.manifest import Manifest
    from tokenmill.manage.find import DroppedMatch, Match

_LISTED_STEPS = 10


def export(
    dataset: Dataset,
    format: Annotated[
        str, Option(help="nanogpt, flat, llmc, datatrove, olmo, hf, megatron or text.")
    ],
    output: Annotated[
        str, Option(help="A folder or an s3:// URL that is empty or does not exist.")
    ],
    version: Version = None,
    shuffle_seed: Annotated[
        int | None, Option(help="Shuffle the documents with this seed.")
    ] = None,
    seq_len: Annotated[int, Option(help="The length of a block, for hf and a mixture.")] = 2048,
    mixture: Annotated[
        bool | None,
        Option(
            "--mixture/--no-mixture",
            help="Write train as the mixture gives it, in order. Default: if it has one phase.",
        ),
    ] = None,
    long_chats: LongChats = None,
    without_masks: Annotated[
        bool, Option("--without-masks", help="Leave out the loss masks, and so train on prompts.")
    ] = False,
    json: Json = False,
) -> None:
    """Write a dataset in another trainer's format."""
    from tokenmill.dataset.versions import version_url
    from tokenmill.manage.export import export

    if version is not None:
        folder, manifest = open_version(dataset, version)
        dataset = version_url(folder, manifest.version)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # The draft then goes.
    found = export(
        dataset, format, output, shuffle_seed, seq_len, without_masks, mixture, long_chats
    )
    if json:
        say_json(found)
    else:
        size = byte_size(sum(found.files.values()))
        say(f"Wrote {counted(len(found.files), 'file')}, {size}, in {redact(output)}")


def copy(
    dataset: Dataset,
    destination: Annotated[
        str, Argument(metavar="DESTINATION", help="The dataset's new folder, or its s3:// URL.")
    ],
    version: Version = None,
    json: Json = False,
) -> None:
    """Copy a version to another folder or bucket, and check it there."""
    from tokenmill.dataset.versions import locate, version_url
    from tokenmill.manage.copy import copy_version

    folder, url = locate(dataset)
    if version is not None:
        url = version_url(folder, open_version(dataset, version)[1].version)
    result = copy_version(folder, url, destination)
    if json:
        say_json(result)
    else:
        amount = f"{counted(result.copied, 'object')}; {result.reused:,} were there already"
        say(f"Version {result.version[:12]} is intact in {redact(destination)}. Copied {amount}.")


def card(dataset: Dataset, version: Version = None, json: Json = False) -> None:
    """Print a dataset card in Markdown."""
    from tokenmill.web.card import card, loading_code

    folder, manifest = open_version(dataset, version)
    text = card(manifest, loading_code(manifest, folder))
    if json:
        say_json({"version": manifest.version, "card": text})
    else:
        print(text, end="")


def find(
    dataset: Annotated[
        str, Argument(metavar="DATASET", help="A dataset's folder or manifest, or a whole store.")
    ],
    text: Annotated[str | None, Option(help="Find the documents that hold this text.")] = None,
    id: Annotated[
        str | None, Option("--id", help="Find the documents with this id, or this page's URL.")
    ] = None,
    version: Version = None,
    all_versions: Annotated[
        bool, Option("--all-versions", help="Look in every version that gc has kept.")
    ] = False,
    state: State = None,
    global_batch_size: GlobalBatchSize = None,
    json: Json = False,
) -> None:
    """List the documents with some text or id, and say why any were dropped.

    Each line of the list can go into a recipe's `exclude`. With --state, it says at which steps
    that job has trained on the document.
    """
    import msgspec

    from tokenmill.manage.find import DroppedMatch, find
    from tokenmill.manage.trained import TrainedMatch, find_trained, open_run
    from tokenmill.manage.versions import all_manifests

    if all_versions and version:
        raise UsageError("Give --version or --all-versions, not both.")
    opened, is_store = _versions_at(dataset, version)
    versions = (
        (folder, manifest)
        for folder, first in opened
        for manifest in (all_manifests(folder, first) if all_versions else [first])
    )
    found: Iterator[Match | DroppedMatch] = find(versions, text, id)
    if state:
        found = find_trained(open_run(state, opened, global_batch_size), list(versions), text, id)
    count = unhashed = trained = 0
    dropped = []
    for match in found:  # They are printed as they come, however many.
        if isinstance(match, DroppedMatch):
            dropped.append(match)
            continue
        count, unhashed = count + 1, unhashed + (match.sha256 is None)
        steps = match.steps if isinstance(match, TrainedMatch) else None
        trained += bool(steps)
        if json:
            before = '{"matches": [' if count == 1 else ","
            fields = msgspec.to_builtins(match)
            own = {name: value for name, value in fields.items() if is_store or name != "dataset"}
            print(f"{before}\n  {dumps(own)}", end="")
        else:
            where = f"{_version_of(match, is_store)}, {match.split} document {match.document}"
            say(f"{match.sha256 or 'unknown'}  {where}, {_origin_of(match)}{_when(steps)}")
    if json:  # What was taken down stays out of all output that a script may keep.
        listed = [msgspec.to_builtins(own) for own in dropped if own.dropped != "excluded"]
        gone = f', "dropped": {dumps(plain(listed))}' if listed else ""
        print(f"\n]{gone}}}" if count else f'{{"matches": []{gone}}}')
    for lost in (own for own in dropped if not json or own.dropped == "excluded"):
        print(_why_dropped(lost, is_store), file=sys.stderr)
    has_ids = any("id_field" in own for _, first in opened for own in first.recipe["sources"])
    if id and not (count or dropped or has_ids):
        warn(
            ["No source has an `id_field`, so only pages' URLs and archives' names were searched."]
        )
    if unhashed:
        warn(
            [
                f"The hash of {counted(unhashed, 'document')} is unknown, since the tokens do not "
                "give back the exact text, and the store's work files are gone. Build the dataset "
                "again, and look in that store."
            ]
        )
    verdict = f" The job has trained on {trained:,}." if state else ""
    print(f"Found {counted(count, 'document')}.{verdict}", file=sys.stderr)


def _when(steps: list[int] | None) -> str:
    if not steps:
        return "" if steps is None else "; not trained on"
    more = f" and {len(steps) - _LISTED_STEPS:,} more" if len(steps) > _LISTED_STEPS else ""
    listed = ", ".join(map(str, steps[:_LISTED_STEPS]))
    return f"; trained on at step{'s' * (len(steps) > 1)} {listed}{more}"


def _versions_at(where: str, version: str | None) -> tuple[list[tuple[str, "Manifest"]], bool]:
    """Returns the version that is named or, for a store, the current one of each dataset."""
    from tokenmill.manage.versions import current_versions

    try:
        return [open_version(where, version)], False
    except MissingError:
        if version or not (found := current_versions(where)):
            raise
        return found, True


def _why_dropped(match: "DroppedMatch", is_store: bool) -> str:
    """Gives its attributes too, but of all measures only those of the step that dropped it."""
    step = match.dropped.partition(":")[0]
    attributes = (
        f"{name} {f'{value:.4g}' if isinstance(value, float) else dumps(plain(value))}"
        for name, value in match.attributes.items()
        if "." not in name or name.startswith(f"{step}.")
    )
    line = f"Dropped as {match.dropped} in {_version_of(match, is_store)}, {_origin_of(match)}"
    return printable("; ".join([line, *attributes])).replace("\n", r"\n")


def _version_of(match: "Match | DroppedMatch", is_store: bool) -> str:
    return f"{match.dataset if is_store else 'version'} {match.version[:12]}"


def _origin_of(match: "Match | DroppedMatch") -> str:
    where = record_location(match.file, match.member, match.record)
    with_id = "" if match.id is None else f", id {quoted(match.id)}"
    return f"from {match.source}: {where}{with_id}"
