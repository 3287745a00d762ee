"""Looks at the start of some files, and writes a commented recipe that reads them."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tokenmill import storage
from tokenmill.display import byte_size, counted, printable, record_location
from tokenmill.errors import InputError, UsageError
from tokenmill.recipe import Source
from tokenmill.recipe.loading import name_for
from tokenmill.stages.build import DEFAULT_STORE
from tokenmill.stages.extract.corpus import orders_for
from tokenmill.stages.extract.documents import documents
from tokenmill.stages.extract.formats import open_records
from tokenmill.stages.extract.job import leaves_of
from tokenmill.stages.extract.plain import separator_in
from tokenmill.stages.extract.records import USUAL_FIELDS, Bad, NoTextField, Reading, Unreadable
from tokenmill.stages.extract.stream import Stream
from tokenmill.stages.fetch.listing import Listing, doubt_about, list_source
from tokenmill.stages.filenames import hint, holds_records, mostly_code, mostly_records
from tokenmill.storage import urls

_FILES = 20
_BYTES = 16 << 20
_RECORDS = 20_000
_FEW_FILES = 10


@dataclass
class _Look:
    """What the start of the data gives under some settings."""

    formats: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)  # the text in each file or member
    texts: list[bytes] = field(default_factory=list)
    bad: list[str] = field(default_factory=list)
    fields: set[str] = field(default_factory=set)
    size: int = 0
    whole: bool = False
    failure: str | None = None
    present: Sequence[str] = ()  # the fields of a file in which none is clearly the text


@contextmanager
def _opened(entry: storage.FileInfo) -> Iterator[Stream]:
    if urls.is_local(entry.url) and os.access(entry.url, os.R_OK):
        with open(entry.url, "rb") as file:
            yield Stream.of(file)
    else:
        yield Stream(storage.stream(entry))


def _look(listing: Listing, settings: dict[str, Any]) -> _Look:
    source = Source.model_validate({"name": listing.source.name, "path": "-", **settings})
    orders = orders_for(listing._replace(source=source), None, None)
    look, reading = _Look(), Reading(orders.source)
    look.fields = reading.chosen
    for file in listing.files[:: -(-len(listing.files) // _FILES)]:
        member = None
        try:
            with _opened(file.entry) as whole:
                for member, stream in leaves_of(whole, file.name, file.entry.size or 1, orders):
                    if not _read(look, stream, file.name, member, reading):
                        return look
        except Unreadable as error:
            look.failure = f"{record_location(file.name, member, error.line, 'line')}: {error}"
            look.present = error.present if isinstance(error, NoTextField) else ()
            return look
    look.whole = len(listing.files) <= _FILES
    return look


def _read(look: _Look, stream: Stream, name: str, member: str | None, reading: Reading) -> bool:
    """Returns whether there is room for more."""
    look.sizes[member or name] += 0
    kind, unit, records = open_records(stream, member or name, reading)
    look.formats[kind] += 1
    for record, outcome in documents(records, unit, reading):
        if isinstance(outcome, Bad):
            look.bad.append(f"{record_location(name, member, record, unit)}: {outcome.cause}")
        elif isinstance(outcome, bytes):
            look.texts.append(outcome)
            look.size += len(outcome)
            look.sizes[member or name] += len(outcome)
        if look.size > _BYTES or len(look.texts) + len(look.bad) > _RECORDS:
            return False
    return True


def _is_repository(sizes: Mapping[str, int]) -> bool:
    """Whether its JSON and CSV files are part of the code, and not the code a helper to them."""
    code = [size for name, size in sizes.items() if hint(name) == "code"]
    if mostly_code(sizes):
        return not mostly_records(sizes)
    return 0 < sum(map(holds_records, sizes)) <= len(code) and 4 * sum(code) > sum(sizes.values())


def _settle(listing: Listing) -> tuple[dict[str, tuple[Any, str]], _Look]:
    """The settings that the data needs, each with its reason."""
    found: dict[str, tuple[Any, str]] = {}

    def look(**more: Any) -> _Look:
        return _look(listing, {name: value for name, (value, _) in found.items()} | more)

    seen = look()
    files = {file.name: file.entry.size or 0 for file in listing.files}
    if all(hint(name) == "archive" for name in files):
        files = (look(format="code") if seen.failure else seen).sizes
    if _is_repository(files):
        found["format"] = "code", "each file is a document, and binary files are passed over"
        seen = look()
    sizes = {}
    for name in filter(None, seen.present[:50]):
        if (tried := look(text_field=name)).texts and not tried.failure:
            sizes[name] = tried.size / (len(tried.texts) + len(tried.bad))
    if sizes:
        found["text_field"] = max(sizes, key=sizes.__getitem__), "a guess: it holds the most text"
        seen = look()
    if 10 * sum("`encoding`" in cause for cause in seen.bad) > len(seen.texts):
        found["encoding"] = "cp1252", "a guess: the text is not UTF-8, so check this"
        seen = look()
    if len(seen.fields) == 1 and seen.formats.keys().isdisjoint(["text", "code"]):
        doubt = "" if (name := min(seen.fields)).lower() in USUAL_FIELDS else "a guess at "
        found["text_field"] = name, f"{doubt}the field that holds the text"
    if set(seen.formats) == {"text"} and seen.texts:
        found["documents"] = _documents(seen, len(listing.files))
        seen = look()
    return found, seen


def _documents(seen: _Look, files: int) -> tuple[Any, str]:
    options = "file, line, paragraph or {separator: ...}"
    mark, count = Counter(map(separator_in, seen.texts)).most_common(1)[0]
    if mark and 2 * count > len(seen.texts):
        return {"separator": mark.decode()}, "a guess: it is found in the text"
    if max(files, len(seen.sizes)) >= _FEW_FILES:
        return "file", f"a guess: {options}"
    text = seen.texts[0].strip()
    paragraphs = 20 * len(re.findall(rb"\n\s*\n", text)) > text.count(b"\n")
    return "paragraph" if paragraphs else "line", f"a guess: {options}"


def _yaml(value: object) -> str:
    return (
        printable(json.dumps(value, ensure_ascii=False))
        .replace("\u2028", r"\u2028")
        .replace("\u2029", r"\u2029")
    )


def _comment(text: str) -> str:
    return printable(" ".join(text.split()))


def recipe_for(paths: list[str], output: str | None) -> str:
    """The recipe's text. Local paths in it start at the folder of `output`."""
    places = [urls.absolute(path) for path in paths]
    name, store = name_for(places[0]), urls.absolute(DEFAULT_STORE)
    listing = list_source(Source(name=name, path=places), store)
    settings, seen = _settle(listing)
    if seen.failure:
        raise InputError(seen.failure)
    if not seen.texts:
        raise InputError(seen.bad[0] if seen.bad else f"{paths[0]} holds no documents. Check it.")
    if (
        output
        and urls.split(output)[1] != "recipe.yaml"
        and any(output.startswith(f"{p}/") for p in places)
    ):
        raise UsageError(
            f"{output} would be read as data. Name it recipe.yaml, or put it elsewhere."
        )
    if output and urls.is_local(output):
        folder = os.path.dirname(output)
        places = [_relative(p, folder) if urls.is_local(p) else p for p in places]

    stored = sum(file.entry.size or 0 for file in listing.files)
    text_bytes = seen.size if seen.whole else max(seen.size, stored)
    vocab_size = min(32768, max(512, 1 << (text_bytes // 400).bit_length()))
    lines = [
        f"# {counted(len(listing.files), 'file')} of {' and '.join(seen.formats)}, "
        f"{byte_size(stored)}. A document has about {byte_size(seen.size / len(seen.texts))}.",
        f"name: {_yaml(name)}",
        "# store: s3://bucket/tokenmill  # default: TOKENMILL_STORE, else ./tokenmill-store",
        "sources:",
        f"  - name: {_yaml(name)}",
        f"    path: {_yaml(places if places[1:] else places[0])}",
        *(f"    {key}: {_yaml(value)}  # {why}" for key, (value, why) in settings.items()),
        *(f"    # {_comment(doubt)}" for doubt in filter(None, [doubt_about(listing)])),
        "tokenizer:",
        "  # To use an existing one, replace train with:  load: openai-community/gpt2",
        "  train:",
        f"    vocab_size: {vocab_size}  # chosen for the size of the data",
        "# holdout: {validation: 0.01}  # the default; {} for none",
        "framing: eos  # or bos, bos+eos, none",
        "dedup: false  # true drops exact copies",
    ]
    if seen.bad:
        share = min(100, 1 + 200 * len(seen.bad) // (len(seen.bad) + len(seen.texts)))
        lines.append(f"# Some records are bad, and would be skipped: {_comment(seen.bad[0])}")
        lines.append(f"max_bad_records: {len(seen.bad) if seen.whole else f'{share}%'}")
    return "\n".join(lines) + "\n"


def _relative(path: str, folder: str) -> str:
    relative = os.path.relpath(path, folder)
    return path if relative.startswith(("../..", "~")) else relative
