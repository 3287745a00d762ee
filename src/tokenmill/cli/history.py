"""The commands for a dataset's history: versions, diff, rollback, pin and gc."""

import json as json_text
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.options import Dataset, Json, Quick
from tokenmill.cli.output import say, say_json, say_table, warn
from tokenmill.display import byte_size, counted
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.history.diff import Change
    from tokenmill.history.log import LogEntry

_LISTED = 20


def _folder(dataset: str) -> str:
    from tokenmill.store.datasets import locate

    return locate(dataset)[0]


def versions(dataset: Dataset, json: Json = False) -> None:
    """List a dataset's history, oldest first."""
    from tokenmill.history.versions import history, stored_versions

    folder = _folder(dataset)
    entries, stored = history(folder), stored_versions(folder)
    last = entries[-1]
    removed = sorted({entry.version for entry in entries} - stored)
    if json:
        state = {"current": last.version, "held": last.held, "pinned": last.pinned}
        say_json(state | {"removed": removed, "log": entries})
        return
    rows = []
    for entry in entries:
        marks = {
            "current": entry is last,
            "held": entry is last and last.held,
            "pinned": entry.version in last.pinned,
            "removed": entry.version in removed,
        }
        row = [
            str(entry.number),
            entry.time[:19].replace("T", " "),
            entry.action,
            entry.version[:12],
        ]
        row += [f"{entry.tokens:,}", entry.tokenizer_sha256[:12], entry.run or "-"]
        rows.append([*row, ", ".join(mark for mark, applies in marks.items() if applies)])
    say_table(["entry", "time (UTC)", "action", "version", "tokens", "tokenizer", "by", ""], rows)


def diff(
    dataset: Dataset,
    old: Annotated[
        str | None, Argument(help="A version, or its start. Default: the one before.")
    ] = None,
    new: Annotated[str | None, Argument(help="Default: the current version.")] = None,
    json: Json = False,
) -> None:
    """Say what changed between two versions."""
    from tokenmill.history.diff import diff
    from tokenmill.history.versions import find, history, manifest_of

    folder = _folder(dataset)
    entries = history(folder)
    pair = find(entries, old), find(entries, new or entries[-1].version)
    found = diff(*(manifest_of(folder, version) for version in pair))
    if json:
        say_json(found)
        return
    say(f"version    {pair[0][:12]} -> {pair[1][:12]}")
    changed = found.tokenizer
    say("tokenizer  " + (f"{changed.old[:12]} -> {changed.new[:12]}" if changed else "unchanged"))
    say(f"shards     {found.new_shards:,} new, {found.shared_shards:,} shared")
    for name, change in found.settings.items():
        say(f"setting    {name}: {json_text.dumps(change.old)} -> {json_text.dumps(change.new)}")
    for name, change in found.splits.items():
        say(f"split      {name}: {_tokens(change)}")
    for name, source in found.sources.items():
        say(f"source     {name}: {_tokens(source.tokens)}")
        for what, files in (
            ("added", source.added),
            ("removed", source.removed),
            ("changed", source.changed),
        ):
            _say_some([f"  {what:<9}{file}" for file in files])


def _tokens(change: "Change") -> str:
    return f"{change.old:,} -> {change.new:,} tokens ({change.new - change.old:+,})"


def _say_some(lines: list[str]) -> None:
    for line in lines[:_LISTED]:
        say(line)
    if lines[_LISTED:]:
        say(f"  and {len(lines) - _LISTED:,} more; --json lists all")


def _say_state(entry: "LogEntry", json: bool) -> None:
    if json:
        say_json(entry)
    else:
        pinned = ", ".join(version[:12] for version in entry.pinned) or "none"
        say(
            f"The current version is {entry.version[:12]}{', held' * entry.held}. Pinned: {pinned}."
        )


def rollback(
    dataset: Dataset,
    version: Annotated[
        str | None, Argument(help="A version, or its start. Default: the one before.")
    ] = None,
    hold: Annotated[
        bool, Option("--hold", help="Keep builds from publishing until --release.")
    ] = False,
    release: Annotated[bool, Option("--release", help="Only end a hold.")] = False,
    quick: Quick = False,
    json: Json = False,
) -> None:
    """Check an earlier version, and make it the current one."""
    from tokenmill.history import versions
    from tokenmill.store.datasets import locate, read_manifest

    if release and (hold or version):
        raise UsageError("--release only ends a hold. Give it no version and no --hold.")
    folder, url = locate(dataset)
    if version is None and url.startswith(f"{folder}/versions/"):
        version = read_manifest(url).version
    _say_state(
        versions.release(folder) if release else versions.rollback(folder, version, hold, quick),
        json,
    )


def pin(
    dataset: Dataset,
    version: Annotated[str, Argument(help="A version, or its start.")],
    remove: Annotated[bool, Option("--remove", help="Take the pin away.")] = False,
    json: Json = False,
) -> None:
    """Keep a version from gc."""
    from tokenmill.history import versions

    _say_state(versions.pin(_folder(dataset), version, remove), json)


def gc(
    where: Annotated[
        str, Argument(metavar="DATASET", help="A dataset's folder, or a whole store.")
    ],
    keep: Annotated[int, Option(help="How many of the latest versions to keep.")] = 3,
    grace_days: Annotated[float, Option(help="For how long a replaced version stays.")] = 7.0,
    delete: Annotated[
        bool, Option("--delete", help="Remove the files. Otherwise, only show them.")
    ] = False,
    json: Json = False,
) -> None:
    """Remove what no kept version needs."""
    from tokenmill.history.gc import collect

    sweep = collect(where, keep, grace_days, delete)
    warn(f"{name} is being written, so it, raw/ and work/ were left alone." for name in sweep.busy)
    if json:
        say_json(sweep)
        return
    for name, kept in sweep.kept.items():
        for version, reason in kept.items():
            say(f"Keeps {name} {version[:12]}: {reason}")
    amount = (
        f"{counted(len(sweep.garbage), 'file')} ({byte_size(sum(g.size for g in sweep.garbage))})"
    )
    uploads = counted(len(sweep.uploads), "open upload")
    say(f"{'Removed' if delete else 'Would remove'} {amount} and {uploads}.")
    if not delete and (sweep.garbage or sweep.uploads):
        _say_some([f"  {path}" for path in (*sweep.uploads, *(g.path for g in sweep.garbage))])
        say("To remove them, add --delete.")
