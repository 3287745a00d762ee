"""Chooses a Hub dataset's files and their splits: by its card, else by the Hub's naming rules."""

import posixpath
import re
from collections import Counter, defaultdict
from typing import Any

from tokenmill.detect import filenames
from tokenmill.detect.splits import split_keyword_in
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError
from tokenmill.sources.model import Hub
from tokenmill.sources.paths import matches
from tokenmill.storage.hub import Repository

_SHARDED = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")
_CONVERTED = "refs/convert/parquet"


def splits_of_files(hub: Hub, repository: Repository) -> dict[str, str]:
    """Maps each chosen file to the split that it goes to."""
    paperwork = filenames.paperwork(repository.files)
    names = [n for n in repository.files if not (filenames.is_litter(n) or n in paperwork)]
    configs = repository.card.get("configs")
    if hub.revision == _CONVERTED:
        chosen = _as_converted(hub, names)
    elif hub.files:
        chosen = _by_names([name for name in names if matches(hub.files, name)])
    elif configs:
        chosen = _by_card(hub, configs if isinstance(configs, list) else [configs], names)
    else:
        chosen = _by_rules(names, _config_folder(hub, names))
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
        raise InputError(
            f"{hub.dataset} has no data files that match. Name them with hub.files. "
            "tokenmill does not run loading scripts."
        )
    return chosen


def _as_converted(hub: Hub, names: list[str]) -> dict[str, str]:
    """Chooses from the Hub's conversion, which is laid out as CONFIG/SPLIT/0000.parquet."""
    folder = "" if hub.files else _config_folder(hub, names)
    inside = [name for name in names if name.startswith(folder) and name.count("/") > 1]
    return {
        name: re.sub(r"-part\d+$", "", posixpath.basename(posixpath.dirname(name)))
        for name in inside
        if name.endswith(".parquet") and matches(hub.files or "**", name)
    }


def _config_folder(hub: Hub, names: list[str]) -> str:
    """Returns the folder of the wanted config, with a final slash, or "" for the root."""
    folders = sorted({name.partition("/")[0] for name in names if "/" in name})
    for folder in (hub.config, f"data/{hub.config}"):
        if hub.config and any(name.startswith(f"{folder}/") for name in names):
            return f"{folder}/"
    if hub.config not in (None, "default") or (hub.revision == _CONVERTED and len(folders) > 1):
        raise _which_config(hub, folders)
    return ""


def _which_config(hub: Hub, known: list[str]) -> InputError:
    problem = f"has no config {quoted(hub.config)}" if hub.config else "has several configs"
    return InputError(f"{hub.dataset} {problem}. Set hub.config to one of {listed(known)}.")


def _by_card(hub: Hub, configs: list[Any], names: list[str]) -> dict[str, str]:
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
            return _by_rules(names, posixpath.join(folder, "").removeprefix("./"))
        chosen: dict[str, str] = {}
        for split, pattern in patterns:
            if not re.fullmatch(r"\w[\w.]{0,99}", split, re.ASCII):
                raise InputError(f"{hub.dataset}: {quoted(split)} cannot be the name of a split.")
            if hub.split not in (None, split) and hub.split in dict(patterns):
                continue  # Splits may share files, so the others must not claim them.
            full_pattern = posixpath.normpath(posixpath.join(folder, pattern))
            found = [name for name in names if matches(full_pattern, name, folders=False)]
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


def _by_rules(names: list[str], folder: str) -> dict[str, str]:
    """Follows the first rule that fits any file. Files that it does not fit are not read."""
    data = [name for name in names if name.startswith(folder) and _is_data(name)]
    verdicts = zip(*(_named_splits(name.removeprefix(folder)) for name in data), strict=True)
    splits = next(filter(any, verdicts), ["train"] * len(data))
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
