"""The commands that hand a dataset over, or take a document down: export, copy, card and find."""

import signal
import sys
from json import dumps
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.options import Dataset, Json, LongChats, Version, open_version
from tokenmill.cli.output import say, say_json, warn
from tokenmill.display import byte_size, counted, quoted, record_location, redact
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.manage.find import Match


def export(
    dataset: Dataset,
    format: Annotated[str, Option(help="nanogpt, flat, llmc, datatrove, olmo, hf or megatron.")],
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
    dataset: Dataset,
    text: Annotated[str | None, Option(help="Find the documents that hold this text.")] = None,
    id: Annotated[
        str | None, Option("--id", help="Find the documents with this id, or this page's URL.")
    ] = None,
    version: Version = None,
    all_versions: Annotated[
        bool, Option("--all-versions", help="Look in every version that gc has kept.")
    ] = False,
    json: Json = False,
) -> None:
    """List the documents with some text or id. Each line can go into a recipe's `exclude`."""
    import msgspec

    from tokenmill.manage.find import find
    from tokenmill.manage.versions import all_manifests

    if all_versions and version:
        raise UsageError("Give --version or --all-versions, not both.")
    folder, manifest = open_version(dataset, version)
    matches = find(
        folder, all_manifests(folder, manifest) if all_versions else [manifest], text, id
    )
    count = unhashed = 0
    for count, match in enumerate(matches, 1):  # They are printed as they come, however many.
        unhashed += match.sha256 is None
        if json:
            before = '{"matches": [' if count == 1 else ","
            print(f"{before}\n  {dumps(msgspec.to_builtins(match))}", end="")
        else:
            say(_line(match))
    if json:
        print("\n]}" if count else '{"matches": []}')
    if id and not count and not any("id_field" in source for source in manifest.recipe["sources"]):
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
    print(f"Found {counted(count, 'document')}.", file=sys.stderr)


def _line(match: "Match") -> str:
    where = record_location(match.file, match.member, match.record)
    with_id = "" if match.id is None else f", id {quoted(match.id)}"
    return (
        f"{match.sha256 or 'unknown'}  version {match.version[:12]}, {match.split} document "
        f"{match.document}, from {match.source}: {where}{with_id}"
    )
