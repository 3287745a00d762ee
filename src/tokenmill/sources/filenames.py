"""What a file's name suggests: its format, its split, or that it is not data.

System files are what tools leave behind, such as hidden files and checksums. Metadata files
describe data, such as a README or a licence.
"""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Literal
from urllib.parse import unquote

Hint = Literal["json", "csv", "table", "code", "packed", "archive", ""]

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_COMPRESSED = re.compile(f"({'|'.join(map(re.escape, _COMPRESSED_SUFFIXES))})+$")
_SUFFIXES: dict[Hint, str] = {
    "json": "json jsonl ndjson jl ldjson",
    "csv": "csv tsv tab psv",
    "table": "parquet pq arrow feather ipc",
    "archive": "tar tgz tbz2 txz tzst zip wacz",
    "code": "asm bash c cc cjs clj cmake cpp cs css cu cxx dart el erl ex f90 go h hpp hs java "
    "js jsx kt lua m mjs ml php pl pm proto py pyi pyx r rb rs s scala sh sql swift ts tsx vue zig",
}
_HINTS = {suffix: hint for hint, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_DATA_KINDS: tuple[Hint, ...] = ("json", "csv", "table", "archive")
_DATA_SUFFIXES = re.compile(
    r"(\.(warc|wet|arc|gz|gzip|zst|zstd|bz2|xz|snappy|{}))+$".format(
        "|".join(suffix for kind in _DATA_KINDS for suffix in _SUFFIXES[kind].split())
    ),
    re.I,
)
_LANGUAGE_CODES = ("cs", "el", "ml", "pl", "sh", "ts")
# tokenmill does not undo these, and they may have no signature to be known by.
COMPRESSIONS_BY_SUFFIX = {"br": "Brotli", "snappy": "Snappy", "lz4": "LZ4", "deflate": "DEFLATE"}
_PROJECT_FILES = {"package", "package-lock", "tsconfig", "jsconfig", "composer"}
_SYSTEM_FOLDER = re.compile(
    r"\.[^.].*|__MACOSX|__pycache__|_temporary|_delta_log|tokenmill-store", re.S
)
_SYSTEM_FILE = re.compile(
    r"\..*|_SUCCESS|_(common_)?metadata|_(started|committed)_\d+|thumbs\.db|desktop\.ini|~\$.*|.*~"
    r"|.*\.(crc|(md5|sha\d+)(sums?)?)|((md5|sha\d+)sums?|checksums?)(\.txt)?|.*_\$folder\$"
    r"|.*\.(bak|orig)|#.*#|recipe\.ya?ml|.*\.cdxj?(\.gz|\.idx)?",
    re.I | re.S,
)
_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([.-](md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.I,
)


def _uncompressed(name: str) -> str:
    return _COMPRESSED.sub("", name) if name.endswith(_COMPRESSED_SUFFIXES) else name


@functools.lru_cache(1 << 17)  # Each name of a crawl is asked about many times.
def hint(name: str) -> Hint:
    """Returns the kind of file that a name suggests. "packed" is compressed, of unknown kind."""
    plain = _uncompressed(name.lower())
    stem, dot, suffix = plain.rpartition("/")[2].rpartition(".")
    if suffix == "json" and stem in _PROJECT_FILES:
        return "code"
    if dot and stem and suffix in _HINTS:
        return _HINTS[suffix]
    return "" if plain == name.lower() else "packed"


def is_web_page(name: str) -> bool:
    return _uncompressed(name.lower()).endswith((".html", ".htm", ".xhtml"))


def is_web_archive(name: str) -> bool:
    return _uncompressed(name.lower()).endswith((".warc", ".wet", ".arc"))


def holds_pages(name: str) -> bool:
    return _uncompressed(name.lower()).endswith((".warc", ".arc", ".wacz"))


def path_fields(name: str, member: str | None, depth: int) -> dict[str, str]:
    """Divides a file's name into its repository and its path. An archive is a repository."""
    if member:
        return {"repository": _DATA_SUFFIXES.sub("", name), "path": member}
    *folders, path = name.split("/", depth)
    return {"repository": "/".join(folders), "path": path}


def is_markup(name: str) -> bool:
    """Says whether a file is a written document, whose name is then its subject."""
    return is_web_page(name) or name.lower().endswith((".md", ".rst", ".pdf"))


def partitions(name: str) -> dict[str, str | None]:
    """Returns the columns that folders such as lang=en give the files below them."""
    if "=" not in name:
        return {}
    pairs = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(column): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for column, equals, value in pairs
        if equals
    }


def stored_twice(names: Collection[str]) -> list[str]:
    """Returns two files whose names differ only in their format or their packing, if any do."""
    seen: dict[str, str] = {}
    archives: dict[str, str] = {}
    for name in names:
        if holds_records(name) or is_web_archive(name):
            stem = _DATA_SUFFIXES.sub("", name)
            if seen.setdefault(stem, name) != name:
                return [seen[stem], name]
            if hint(name) == "archive":
                archives[stem] = name
    for name in names if seen else ():
        if seen.get(name, name) != name:  # a.txt beside a.txt.gz
            return [name, seen[name]]
        for slash in re.finditer("/", name) if archives else ():
            if archive := archives.get(name[: slash.start()]):  # a.tar beside its folder a/
                return [name, archive]
    return []


def data_among_code(sizes: Mapping[str, int]) -> list[str]:
    """Returns the files that may be what a folder of code is really about.

    Those are records with over a quarter of its bytes, and pages beside only scripts and styles.
    """
    records = [name for name in sizes if hint(name) in _DATA_KINDS]
    if 4 * sum(sizes[name] for name in records) > sum(sizes.values()):
        return records
    is_site = all(name.lower().endswith((".js", ".css")) for name in sizes if hint(name) == "code")
    return list(filter(is_web_page, sizes)) if is_site else []


def may_be_translations(names: Collection[str]) -> bool:
    """Says whether suffixes such as .pl and .cs may stand for Polish and Czech, and not code."""
    parts = [name.rpartition(".") for name in names if hint(name) == "code"]
    if not all(suffix in _LANGUAGE_CODES for _, _, suffix in parts):
        return False
    return len({stem for stem, _, _ in parts}) < len(parts)


def what_it_suggests(name: str) -> object:
    """Returns all that reading a file takes from its name."""
    suffix = name.rpartition(".")[2].lower()
    compression = suffix if suffix in COMPRESSIONS_BY_SUFFIX else None
    web = is_web_page(name), is_web_archive(name)
    return hint(name), promises_binary(name), partitions(name), compression, web


def promises_binary(name: str) -> bool:
    """Says whether a file with this name can be empty only if it was cut off."""
    return name.lower().endswith(_COMPRESSED_SUFFIXES) or hint(name) in ("table", "archive")


def is_system_folder(name: str) -> bool:
    return any(map(_SYSTEM_FOLDER.fullmatch, name.split("/")))


def is_system_file(name: str) -> bool:
    folder, _, last = name.rpartition("/")
    return is_system_folder(folder) or bool(_SYSTEM_FILE.fullmatch(last))


def may_be_metadata(name: str) -> bool:
    return bool(_METADATA_FILE.fullmatch(name.rpartition("/")[2]))


def metadata_files(names: Collection[str]) -> set[str]:
    """Returns the names of metadata files. A state.json is one only if `datasets` saved it."""
    found = set(filter(may_be_metadata, names))
    return {
        name
        for name in found
        if not name.lower().endswith("state.json")
        or name.removesuffix("state.json") + "dataset_info.json" in found
    }


def holds_records(name: str) -> bool:
    return hint(name) not in ("", "code")


def mostly_records(sizes: Mapping[str, int | None]) -> bool:
    """Says whether files of records hold over three quarters of the bytes, metadata aside."""
    rest = {name: sizes[name] or 1 for name in sizes.keys() - metadata_files(sizes)}
    return 4 * sum(rest[name] for name in rest if holds_records(name)) > 3 * sum(rest.values())


def mostly_code(names: Collection[str]) -> bool:
    return 2 * sum(hint(name) == "code" for name in names) > len(names)


def is_repository(sizes: Mapping[str, int]) -> bool:
    """Says whether any JSON and CSV files are part of the code, rather than data with scripts."""
    if mostly_code(sizes):
        return not mostly_records(sizes)
    code = [size for name, size in sizes.items() if hint(name) == "code"]
    return 0 < sum(map(holds_records, sizes)) <= len(code) and 4 * sum(code) > sum(sizes.values())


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
        if is_markup(name) and not has_train_folder:
            continue
        if split := named_split(name):
            found[name] = split
        elif keyword not in (None, "train") and (
            holds_records(name) or _without_split(name) in twins
        ):
            found[name] = str(keyword)
    return found


def _without_split(name: str) -> str:
    name = name.lower()
    for pattern in _ANYWHERE.values():
        name = pattern.sub("", name)
    return re.sub(r"\d+", "", name)
