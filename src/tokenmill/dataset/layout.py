"""Where everything lies in a store. No other module spells out a path inside one.

Each kind of file is a `PathTemplate`. Writers fill one in, and gc matches stored files against the
same templates, so it removes only names that tokenmill gives.

    >>> LOG_ENTRY.path(number=7)
    'log/7.json'
"""

import re

STAGES = ("fetch", "extract", "select", "train", "shard", "encode", "validate", "publish")

_SHA256 = "[0-9a-f]{64}"
_PLACEHOLDERS = {
    "sha256": _SHA256,
    "key": _SHA256,
    "version": _SHA256,
    "location": _SHA256,
    "digest": f"{_SHA256}|[0-9a-f]{{32}}",  # Or an XXH3-128.
    "config": "[0-9a-f]{16}",
    "token": "[0-9a-f]{32}",
    "number": r"[1-9]\d*",
    "dataset": "[^/]+",
    "stage": "|".join(STAGES[1:]),  # fetch has cache entries of its own kind.
    "detail": r"chunks|(?:statistics|origins|examples)\.json|rejects\.jsonl|attributes\.parquet",
    "tokenizer_file": r"tokenizer\.json|tokenizer_config\.json|generation_config\.json",
}


class PathTemplate:
    """A relative path with placeholders, such as `raw/{sha256}`."""

    def __init__(self, template: str) -> None:
        self._template = template
        groups = {name: f"(?P<{name}>{pattern})" for name, pattern in _PLACEHOLDERS.items()}
        self._pattern = re.compile(template.replace(".", r"\.").format(**groups))

    def path(self, **parts: object) -> str:
        """Fills in every placeholder."""
        return self._template.format(**parts)

    def folder(self, **parts: object) -> str:
        """Returns the deepest folder that holds every such file with these parts."""
        unknown = dict.fromkeys(_PLACEHOLDERS, "\0")
        return self.path(**unknown | parts).partition("\0")[0].rpartition("/")[0]

    def parse(self, path: str) -> dict[str, str] | None:
        """Returns the parts of a path, or None if it is not of this kind."""
        found = self._pattern.fullmatch(path)
        return found.groupdict() if found else None


# These paths start at the store's root.
DATASET = PathTemplate("datasets/{dataset}")
RAW_FILE = PathTemplate("raw/{sha256}")
BLOB = PathTemplate("work/blobs/{digest}")
CACHE_ENTRY = PathTemplate("work/{stage}/{key}.json")
FETCH_ENTRY = PathTemplate("work/fetch/{location}/{key}.json")
RATE_LIMIT = PathTemplate("work/rates/{key}.json")
VERSION_ROOTS = PathTemplate("work/uses/{dataset}/{version}.json")
PRIVATE_EXAMPLES = PathTemplate("work/reports/{dataset}/{version}.json")
PRIVATE_REPORT = PathTemplate("work/reports/{dataset}/{version}.html")
TAKEDOWNS = PathTemplate("takedowns/{dataset}.json")
WRITER_LEASE = PathTemplate("leases/write-{dataset}-{token}.lease")
GC_LEASE = PathTemplate("leases/gc-{token}.lease")

# These paths start at a dataset's folder.
CURRENT_MANIFEST = "manifest.json"
LOG_ENTRY = PathTemplate("log/{number}.json")
VERSION_MANIFEST = PathTemplate("versions/{version}.json")
REPORT = PathTemplate("reports/{version}.html")
REPORT_NOTES = PathTemplate("reports/{version}.notes.json")  # Read, and never written.
SHARD_TOKENS = PathTemplate("shards/{sha256}.bin")
SHARD_INDEX = PathTemplate("shards/{sha256}.idx")
SHARD_MASK = PathTemplate("shards/{sha256}.mask")
DETAIL = PathTemplate("details/{sha256}.{detail}")
TOKENIZER = PathTemplate("tokenizers/{sha256}/{tokenizer_file}")
TOKENIZER_WITH_CONFIG = PathTemplate("tokenizers/{sha256}/{config}/{tokenizer_file}")

# gc may remove these kinds of file once no kept version needs them. The log, the takedowns
# and the current manifest always stay, and leases expire by their age.
ABOUT_A_VERSION = (VERSION_ROOTS, PRIVATE_EXAMPLES, PRIVATE_REPORT)
COLLECTABLE_IN_STORE = (RAW_FILE, BLOB, CACHE_ENTRY, FETCH_ENTRY, RATE_LIMIT, *ABOUT_A_VERSION)
COLLECTABLE_IN_DATASET = (
    VERSION_MANIFEST,
    REPORT,
    REPORT_NOTES,
    SHARD_TOKENS,
    SHARD_INDEX,
    SHARD_MASK,
    DETAIL,
    TOKENIZER,
    TOKENIZER_WITH_CONFIG,
)


def top_folders(*templates: PathTemplate) -> list[str]:
    """Returns the first folder of each template, without repeats."""
    return sorted({template.folder().partition("/")[0] for template in templates})


STORE_FOLDERS = top_folders(*COLLECTABLE_IN_STORE, DATASET, TAKEDOWNS, WRITER_LEASE)
