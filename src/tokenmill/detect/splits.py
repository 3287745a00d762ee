"""Finds the files whose names say that they are held out, such as test.jsonl or dev/0.txt."""

import re
from collections.abc import Collection

from tokenmill.detect import filenames

# In doubt a file stays out of train, so that comes last.
_KEYWORDS = {
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|dev|val",
    "train": "train|training",
}
_ANYWHERE = {
    split: re.compile(rf"(?<![^-._ 0-9/])({words})(?![^-._ 0-9/])")
    for split, words in _KEYWORDS.items()
}
_ANY_KEYWORD = re.compile("|".join(_KEYWORDS.values()), re.I)
_SHARD_NUMBER = r"([-_]?\d+(-of-\d+)?)?"
_ALONE = {
    split: re.compile(rf"(^|/)(split=)?({words}){_SHARD_NUMBER}(\.[^/]*)?(/|$)")
    for split, words in _KEYWORDS.items()
    if split != "train"
}


def split_keyword_in(name: str) -> str | None:
    """Returns the split that any word of a name stands for, by the rule of the Hugging Face Hub."""
    return next((split for split, pattern in _ANYWHERE.items() if pattern.search(name)), None)


def named_split(name: str) -> str | None:
    """Returns the held-out split that a file or a folder above it is named for, and no more."""
    return next((split for split, pattern in _ALONE.items() if pattern.search(name.lower())), None)


def may_name_a_split(name: str) -> bool:
    return bool(_ANY_KEYWORD.search(name))


def held_out_by_name(names: Collection[str]) -> dict[str, str]:
    """Maps each name that looks held out to its split.

    A keyword among other words counts in a file of records, and in one that has a twin for train,
    as wiki.test.raw has. So an article such as test-cricket.txt is left alone, and so is a
    manual's testing.md, unless there is a folder train/ too.
    """
    keywords = {name: split_keyword_in(name.lower()) for name in names if may_name_a_split(name)}
    twins = {_without_split(name) for name, split in keywords.items() if split == "train"}
    has_train_folder = any("/train/" in f"/{name.lower()}" for name in keywords)
    found = {}
    for name, keyword in keywords.items():
        if filenames.is_markup(name) and not has_train_folder:
            continue
        if split := named_split(name):
            found[name] = split
        elif keyword not in (None, "train") and (
            filenames.holds_records(name) or _without_split(name) in twins
        ):
            found[name] = str(keyword)
    return found


def _without_split(name: str) -> str:
    name = name.lower()
    for pattern in _ANYWHERE.values():
        name = pattern.sub("", name)
    return re.sub(r"\d+", "", name)
