"""Defines the commands for a dataset's history: versions, diff, rollback, pin and gc."""

import json as json_text
import os
import re
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.options import Dataset, Json, Quick, Version, one_version, open_version
from tokenmill.cli.output import say, say_json, say_table, warn
from tokenmill.display import byte_size, counted, listed, quoted, record_location
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.log import LogEntry
    from tokenmill.manage.changes import DocumentChange
    from tokenmill.manage.gc import GcResult
    from tokenmill.manage.versions import Change, VersionDiff

_MAX_LINES = 20
_SHOWN_DOCUMENTS = 3


def _folder(dataset: str) -> str:
    from tokenmill.dataset.versions import locate

    return locate(dataset)[0]


def versions(dataset: Dataset, version: Version = None, json: Json = False) -> None:
    """List a dataset's history, oldest first."""
    from tokenmill.manage.versions import find_version, history, stored_versions

    folder = _folder(dataset)
    entries, stored = history(folder), stored_versions(folder)
    last = entries[-1]
    if version is not None:
        wanted = find_version(entries, version)
        entries = [entry for entry in entries if entry.version == wanted]
    removed = sorted({entry.version for entry in entries} - stored)
    if json:
        state = {"current": last.version, "held": last.held, "pinned": last.pinned}
        say_json(state | {"removed": removed, "log": entries})
    else:
        _say_log(entries, last, removed)


def _say_log(entries: list["LogEntry"], last: "LogEntry", removed: list[str]) -> None:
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
            f"{entry.tokens:,}",
            entry.tokenizer_sha256[:12],
            entry.run or "-",
            ", ".join(mark for mark, applies in marks.items() if applies),
        ]
        rows.append(row)
    say_table(["entry", "time (UTC)", "action", "version", "tokens", "tokenizer", "by", ""], rows)


def diff(
    dataset: Dataset,
    old: Annotated[
        str | None,
        Argument(help="A version or its start, or another dataset. Default: the version before."),
    ] = None,
    new: Annotated[str | None, Argument(help="Default: the current version.")] = None,
    version_option: Version = None,
    json: Json = False,
) -> None:
    """Say what changed between two versions, or from one dataset to another."""
    import msgspec

    from tokenmill.manage.changes import changed_documents
    from tokenmill.manage.query import Version
    from tokenmill.manage.versions import diff, find_version, history, manifest_of
    from tokenmill.manage.work_files import stored_tables

    if are_two := bool(old and _names_a_dataset(old)):
        if new or version_option:
            raise UsageError("To compare versions of two datasets, give their manifests alone.")
        pair = [Version(*open_version(where, None)) for where in (dataset, old or "")]
    else:
        folder = _folder(dataset)
        entries = history(folder)
        names = one_version(old, version_option), new or entries[-1].version
        pair = [Version(folder, manifest_of(folder, find_version(entries, n))) for n in names]
    found, documents = diff(pair[0].manifest, pair[1].manifest), None
    if are_two or all(stored_tables(*version) for version in pair):
        documents = changed_documents(*pair)
    if are_two and documents is None:
        warn(["Their documents cannot be matched without the work files. Build both again."])
    if json:
        say_json(
            msgspec.to_builtins(found) | ({} if documents is None else {"documents": documents})
        )
        return
    _say_diff(found)
    for change in documents or ():
        _say_change(change)
    if documents == []:
        say("documents  the same")


def _names_a_dataset(name: str) -> bool:
    """A version is given by hexadecimal digits, and a dataset by its path."""
    return "/" in name or (os.path.exists(name) and not re.fullmatch("[0-9a-f]{4,}", name))


def _say_change(change: "DocumentChange") -> None:
    reasons = {
        "not_read": "which the other did not read",
        "unknown": "for a reason that only its store's work files have",
        "steps": "by a step",
    }
    usual = {"removed": "now dropped as", "added": "dropped before as", "moved": "from"}
    why = reasons.get(change.reason) or f"{usual[change.change]} {change.reason}"
    say(f"{change.change:<11}{counted(change.count, 'document')}, {why}")
    for found in change.documents[:_SHOWN_DOCUMENTS]:
        with_id = "" if found.id is None else f", id {quoted(found.id)}"
        say(f"  {found.source}: {record_location(found.file, found.member, found.record)}{with_id}")


def _say_diff(found: "VersionDiff") -> None:
    say(f"version    {found.version.old[:12]} -> {found.version.new[:12]}")
    if found.tokenizer:
        say(f"tokenizer  {found.tokenizer.old[:12]} -> {found.tokenizer.new[:12]}")
    elif found.tokenizer_config:
        say("tokenizer  the same ids, with another config or chat template")
    else:
        say("tokenizer  unchanged")
    say(f"shards     {found.new_shards:,} new, {found.shared_shards:,} shared")
    for name, change in found.settings.items():
        say(f"setting    {name}: {json_text.dumps(change.old)} -> {json_text.dumps(change.new)}")
    for name, change in found.splits.items():
        say(f"split      {name}: {_token_change(change)}")
    if found.trained_tokens:
        say(f"trained on {_token_change(found.trained_tokens)}")
    for name, source in found.sources.items():
        say(f"source     {name}: {_token_change(source.tokens)}")
        for what, files in (
            ("added", source.added),
            ("removed", source.removed),
            ("changed", source.changed),
        ):
            _say_first_lines([f"  {what:<9}{file}" for file in files])


def _token_change(change: "Change") -> str:
    return f"{change.old:,} -> {change.new:,} tokens ({change.new - change.old:+,})"


def _say_first_lines(lines: list[str]) -> None:
    for line in lines[:_MAX_LINES]:
        say(line)
    if len(lines) > _MAX_LINES:
        say(f"  and {len(lines) - _MAX_LINES:,} more; --json lists all")


def _say_state(entry: "LogEntry", json: bool) -> None:
    if json:
        say_json(entry)
        return
    current = entry.version[:12]
    if entry.held:
        current += ", held"
    pinned = ", ".join(version[:12] for version in entry.pinned) or "none"
    say(f"The current version is {current}. Pinned: {pinned}.")


def rollback(
    dataset: Dataset,
    version: Annotated[
        str | None, Argument(help="A version, or its start. Default: the one before.")
    ] = None,
    version_option: Version = None,
    hold: Annotated[
        bool, Option("--hold", help="Keep builds from publishing until --release.")
    ] = False,
    release: Annotated[bool, Option("--release", help="Only end a hold.")] = False,
    quick: Quick = False,
    allow_restore: Annotated[
        bool, Option("--allow-restore", help="Go back even to a version from before a takedown.")
    ] = False,
    json: Json = False,
) -> None:
    """Check an earlier version, and make it the current one."""
    from tokenmill.dataset import layout
    from tokenmill.dataset.versions import locate, read_manifest
    from tokenmill.manage import versions

    version = one_version(version, version_option)
    if release and (hold or version):
        raise UsageError("--release only ends a hold. Give it no version and no --hold.")
    folder, url = locate(dataset)
    if version is None and url.startswith(f"{folder}/{layout.VERSION_MANIFEST.folder()}/"):
        version = read_manifest(url).version  # DATASET names one version's manifest.
    if release:
        _say_state(versions.set_hold(folder, False), json)
    else:
        _say_state(versions.rollback(folder, version, hold, quick, allow_restore), json)


def pin(
    dataset: Dataset,
    version: Annotated[str | None, Argument(help="A version, or its start.")] = None,
    version_option: Version = None,
    remove: Annotated[bool, Option("--remove", help="Take the pin away.")] = False,
    json: Json = False,
) -> None:
    """Keep a version from gc."""
    from tokenmill.manage import versions

    if (version := one_version(version, version_option)) is None:
        raise UsageError("Name the version to pin. `tokenmill versions` lists them.")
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
    from tokenmill.manage.gc import collect

    result = collect(where, keep, grace_days, delete)
    warn(f"{name} is being written, so it, raw/ and work/ were left alone." for name in result.busy)
    if json:
        say_json(result)
    else:
        _say_gc_result(result)


def _say_gc_result(result: "GcResult") -> None:
    for name, kept in result.kept.items():
        for version, reason in kept.items():
            say(f"Keeps {name} {version[:12]}: {reason}")
    files = counted(len(result.garbage), "file")
    size = byte_size(sum(file.size for file in result.garbage))
    uploads = counted(len(result.uploads), "open upload")
    say(f"{'Removed' if result.removed else 'Would remove'} {files} ({size}) and {uploads}.")
    paths = result.uploads + [file.path for file in result.garbage]
    if paths and not result.removed:
        _say_first_lines([f"  {path}" for path in paths])
        say("To remove them, add --delete.")


def remove(
    dataset: Dataset,
    delete: Annotated[
        bool, Option("--delete", help="Remove the files. Otherwise, only count them.")
    ] = False,
    json: Json = False,
) -> None:
    """Delete a dataset with all of its versions."""
    from tokenmill.manage.remove import remove

    result = remove(dataset, delete)
    if result.foreign:
        warn(
            [f"These files in its folder are not tokenmill's, and stay: {listed(result.foreign)}."]
        )
    if json:
        say_json(result)
        return
    files = f"{counted(len(result.files), 'file')} ({byte_size(sum(f.size for f in result.files))})"
    if result.removed:
        say(f"Removed {result.dataset}: {files}. gc frees the work files that only it needed.")
    else:
        say(f"Would remove {result.dataset}: {files}. To do so, add --delete.")
