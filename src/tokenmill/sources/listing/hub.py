"""Chooses a Hub dataset's files and their splits: by its card, else by the Hub's naming rules."""

import posixpath
import re
from collections import Counter, defaultdict
from itertools import filterfalse
from typing import Any

from tokenmill.display import listed, quoted
from tokenmill.errors import InputError
from tokenmill.sources import filenames
from tokenmill.sources.filenames import split_keyword_in
from tokenmill.sources.listing.paths import matches
from tokenmill.sources.settings import Hub
from tokenmill.storage import urls
from tokenmill.storage.hub import Repository

_SHARDED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_CONVERTED = "refs/convert/parquet"


def choose_files(hub: Hub, repository: Repository) -> dict[str, str]:
    """Returns each file's split. It lists no more of the repository than the choice needs."""
    configs = repository.card.get("configs")
    if hub.revision == _CONVERTED:
        chosen = _as_converted(hub, repository)
    elif hub.files:
        chosen = _by_names(_matching(repository, hub.files, folders=True))
    elif configs:
        chosen = _by_card(hub, configs if isinstance(configs, list) else [configs], repository)
    else:
        chosen = _by_rules(repository, _config_folder(hub, repository))
    if not hub.files:
        _refuse_loading_script(hub, repository, chosen)
    partial = r"(^|/)partial(-[^/]*)?/" if hub.revision == _CONVERTED else r"/partial-\w+/\d+\.parq"
    if any(re.search(partial, name) for name in chosen):
        raise InputError(
            f"{hub.dataset}: the Hub's conversion to Parquet is partial, and holds only the first "
            "5 GB. Read the dataset's own files instead: remove hub.revision."
        )
    if hub.split:
        if hub.split not in chosen.values():
            known = listed(dict.fromkeys(chosen.values()))
            raise InputError(f"{hub.dataset} has no split {quoted(hub.split)}. It has {known}.")
        chosen = {name: "train" for name, split in chosen.items() if split == hub.split}
    if not chosen:
        raise InputError(f"{hub.dataset} has no data files that match. Name them with hub.files.")
    return chosen


def _names_in(repository: Repository, folder: str, recursive: bool = True) -> list[str]:
    files = repository.folder(folder.rstrip("/"), recursive).files
    metadata = filenames.metadata_files(files)
    return [name for name in files if not (filenames.is_system_file(name) or name in metadata)]


def _matching(repository: Repository, pattern: str, folders: bool) -> list[str]:
    """Returns the files that a glob matches. With `folders`, it may match a folder above them."""
    plain_start = urls.WILDCARD.split(pattern)[0]
    if folders and plain_start == pattern and (names := _names_in(repository, pattern)):
        return names
    folder = posixpath.dirname(plain_start)
    rest = pattern.removeprefix(folder).lstrip("/")
    may_go_deeper = "/" in rest or "**" in rest or (folders and plain_start != pattern)
    names = _names_in(repository, folder, recursive=may_go_deeper)
    return [name for name in names if matches(pattern, name, folders)]


def _refuse_loading_script(hub: Hub, repository: Repository, chosen: dict[str, str]) -> None:
    """Doubts the files beside a loading script, which may be its lists of URLs or its fixtures."""
    script = f"{posixpath.basename(hub.dataset)}.py"
    if script.lower() not in map(str.lower, repository.folder().files):
        return
    if not any(filenames.holds_records(n) and not n.startswith("dummy/") for n in chosen):
        raise InputError(
            f"{hub.dataset} gets its data through the loading script {script}, which tokenmill "
            f"does not run. If the Hub has converted it, set hub.revision to {_CONVERTED}. If "
            "files in the repository are the data, name them with hub.files."
        )
    raise InputError(
        f"{hub.dataset} has the loading script {script}, which tokenmill does not run, so "
        f"{listed(chosen, 3)} may not be its data. Name the data with hub.files, or set "
        f"hub.revision to {_CONVERTED}."
    )


def _as_converted(hub: Hub, repository: Repository) -> dict[str, str]:
    """Chooses from the Hub's conversion, which is laid out as CONFIG/SPLIT/0000.parquet."""
    if hub.files:
        names = _matching(repository, hub.files, folders=True)
    else:
        names = _names_in(repository, _config_folder(hub, repository))
    return {
        name: re.sub(r"-part\d+$", "", posixpath.basename(posixpath.dirname(name)))
        for name in names
        if name.endswith(".parquet") and name.count("/") > 1
    }


def _config_folder(hub: Hub, repository: Repository) -> str:
    """Returns the folder of the wanted config, with a final slash, or "" for the root."""
    for folder in (hub.config, f"data/{hub.config}"):
        if hub.config and _names_in(repository, f"{folder}/"):
            return f"{folder}/"
    folders = sorted(filterfalse(filenames.is_system_folder, repository.folder().folders))
    if hub.config not in (None, "default") or (hub.revision == _CONVERTED and len(folders) > 1):
        raise _which_config(hub, folders)
    return ""


def _which_config(hub: Hub, known: list[str]) -> InputError:
    problem = f"has no config {quoted(hub.config)}" if hub.config else "has several configs"
    return InputError(f"{hub.dataset} {problem}. Set hub.config to one of {listed(known)}.")


def _by_card(hub: Hub, configs: list[Any], repository: Repository) -> dict[str, str]:
    try:
        known = {str(config.get("config_name", "default")): config for config in configs}
        defaults = [n for n, c in known.items() if c.get("default") or n == "default"]
        if len(known) == 1:
            defaults = list(known)
        wanted = hub.config or next(iter(defaults), None)
        if wanted not in known:
            raise _which_config(hub, list(known))
        folder = known[wanted].get("data_dir") or ""
        patterns = _patterns(known[wanted].get("data_files"))
        if not patterns:
            return _by_rules(repository, posixpath.join(folder, "").removeprefix("./"))
        chosen: dict[str, str] = {}
        for split, pattern in patterns:
            if not re.fullmatch(r"\w[\w.]{0,99}", split, re.ASCII):
                raise InputError(f"{hub.dataset}: {quoted(split)} cannot be the name of a split.")
            if hub.split not in (None, split) and hub.split in dict(patterns):
                continue  # Splits may share files, so the others must not claim them.
            full_pattern = posixpath.normpath(posixpath.join(folder, pattern))
            found = _matching(repository, full_pattern, folders=False)
            found = list(filter(_is_data, found)) or found
            if not found or any(chosen.get(name, split) != split for name in found):
                problem = "files that another split has too" if found else "no files"
                raise InputError(
                    f"{hub.dataset}: its card gives split {quoted(split)} {problem}, as "
                    f"{quoted(full_pattern)}. Set hub.split or hub.files."
                )
            chosen |= dict.fromkeys(found, split)
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{hub.dataset}: its card's configs are malformed. Set hub.files."
        ) from None
    return chosen


def _patterns(files: Any, split: str = "train") -> list[tuple[str, str]]:
    """Turns a card's data_files, in any of its forms, into pairs of a split and a glob."""
    if isinstance(files, str):
        return [(split, files)]
    if isinstance(files, dict) and "path" in files:
        return _patterns(files["path"], files.get("split", split))
    if isinstance(files, dict):
        return [pair for name, item in files.items() for pair in _patterns(item, name)]
    return [pair for item in files or () for pair in _patterns(item, split)]


def _is_data(name: str) -> bool:
    return name != "config.json" and (filenames.holds_records(name) or name.endswith(".txt"))


def _named_splits(name: str) -> list[str | None]:
    """Returns the split that each of the Hub's rules gives a file, in the Hub's own order."""
    sharded = _SHARDED.fullmatch(name)
    return [sharded[1] if sharded else None, *map(split_keyword_in, posixpath.split(name))]


def _by_rules(repository: Repository, folder: str) -> dict[str, str]:
    """Follows the first rule that fits any file. Files that it does not fit are not read."""
    data = list(filter(_is_data, _names_in(repository, folder)))
    by_rule = zip(*(_named_splits(name.removeprefix(folder)) for name in data), strict=True)
    splits = next(filter(any, by_rule), ["train"] * len(data))
    files = defaultdict(list)
    for name, split in zip(data, splits, strict=True):
        if split:
            files[split].append(name)
    return {name: split for split in files for name in _in_one_format(files[split])}


def _in_one_format(names: list[str]) -> list[str]:
    """Keeps the files of the commonest format, so that data in two formats is read once."""
    kinds = [filenames.hint(name).replace("packed", "") for name in names]
    counts = Counter(kinds)
    best = max(counts, key=lambda kind: (counts[kind], kind == "table", kind))
    return [name for name, kind in zip(names, kinds, strict=True) if kind == best]


def _by_names(names: list[str]) -> dict[str, str]:
    """Gives a split to every file that hub.files matches. Their common folder is the last clue."""
    shared = posixpath.commonpath(list(map(posixpath.dirname, names))) if names else ""

    def split_of(name: str) -> str:
        sharded, *whole = _named_splits(name)
        below = _named_splits(name.removeprefix(f"{shared}/"))
        return next(filter(None, [sharded, *below, *whole]), "train")

    return {name: split_of(name) for name in names}
