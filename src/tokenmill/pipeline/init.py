"""Writes the commented recipe of `tokenmill init`, and says what it gives and what was guessed."""

import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from tokenmill.corpus.store import DEFAULT_STORE
from tokenmill.display import byte_size, counted, printable, quoted
from tokenmill.errors import InputError, UsageError
from tokenmill.recipe.files import name_for, validated
from tokenmill.settings import Name
from tokenmill.sources.listing import Listing, SourceFile, list_source, require_no_doubt
from tokenmill.sources.records import DocumentSettings
from tokenmill.sources.sampling import Suggestion, Survey, suggest_settings, survey_source
from tokenmill.sources.settings import Source
from tokenmill.storage import urls

_TEXT_BYTES_PER_TOKEN = 400  # A vocabulary gets about one token for this much text.
_MAX_SEPARATE_PATHS = 8  # With more, a shell has probably expanded a glob.
_SHOWN_DOCUMENTS = 3
_SHOWN_CHARACTERS = 160


class _InitSettings(DocumentSettings):
    split: Name | None = None


class DraftRecipe(NamedTuple):
    text: str
    report: list[str]  # These lines show each source's guesses and its first documents.


class _DraftSource(NamedTuple):
    name: str
    paths: list[str]
    listing: Listing
    settings: dict[str, Suggestion]
    survey: Survey

    @property
    def stored_bytes(self) -> int:
        return sum(file.info.size or 0 for file in self.listing.files)

    def summary(self) -> str:
        files, formats = counted(len(self.listing.files), "file"), self.survey.notes.formats
        mean = byte_size(self.survey.text_bytes / max(1, len(self.survey.texts)))
        size = byte_size(self.stored_bytes)
        return f"{files} of {' and '.join(formats)}, {size}. A document has about {mean}."

    def warnings(self) -> list[str]:
        names = [file.name for file in self.listing.files]
        found = self.survey.notes.describe(self.survey.source, names.__getitem__, True)
        return [*self.as_written().warnings(), *found]

    def as_written(self) -> Listing:
        return self.listing._replace(source=self.survey.source)


def draft_recipe(paths: list[str], output: str | None, given: Mapping[str, Any]) -> DraftRecipe:
    """`given` has settings for every source. Local paths start at the folder of `output`."""
    validated(_InitSettings, given, "--set")
    locations = list(dict.fromkeys(map(urls.absolute, paths)))
    held_out = {} if "split" in given else _held_out_urls(_list("all", locations))
    sources: list[_DraftSource] = []
    for group in _source_groups(locations):
        name = name_for(group[0] if len(group) == 1 else urls.split(group[0])[0])
        sources += _draft_sources(name, group, given, held_out, sources)
    with _naming_the_flag():
        for source in sources:
            source.survey.require_readable()
        require_no_doubt([source.as_written() for source in sources])
    if output:
        _require_not_among_data(output, locations)

    name = name_for(locations[0])
    text_bytes = sum(_estimated_text_bytes(source) for source in sources)
    vocab_size = min(32768, max(512, 1 << (text_bytes // _TEXT_BYTES_PER_TOKEN).bit_length()))
    bad_record_lines = _bad_record_lines([source.survey for source in sources])
    lines = [
        f"name: {_yaml(name)}",
        "# store: s3://bucket/tokenmill  # default: TOKENMILL_STORE, else ./tokenmill-store",
        "sources:",
        *(line for source in sources for line in _source_lines(source, output)),
        "tokenizer:",
        "  # To use an existing one, replace train with:  load: openai-community/gpt2",
        "  train:",
        f"    vocab_size: {vocab_size}  # chosen for the size of the data",
        "# holdout: {validation: 0.01}  # the default, unless a source has a split; {} for none",
        "framing: eos  # or bos, bos+eos, none",
        "# dedup: true  # drops exact duplicates; by default, only those of held-out documents go",
        *bad_record_lines,
    ]
    report = [line for source in sources for line in _report_lines(source)]
    return DraftRecipe("\n".join(lines) + "\n", report + [s.lstrip("# ") for s in bad_record_lines])


def _list(name: str, paths: list[str]) -> Listing:
    listing = list_source(Source(name=name, path=paths), urls.absolute(DEFAULT_STORE))
    return listing._replace(files=listing.described(listing.files))


def _source_groups(locations: list[str]) -> list[list[str]]:
    """Gives each path a source of its own. Of many, those with one folder and suffix share one."""
    if len(locations) <= _MAX_SEPARATE_PATHS:
        return [[location] for location in locations]
    groups = defaultdict(list)
    for location in locations:
        folder, name = urls.split(location)
        groups[folder, name.partition(".")[2]].append(location)
    return list(groups.values())


def _held_out_urls(listing: Listing) -> dict[str, str]:
    """Returns the files that are named for a held-out split, unless that leaves none for train."""
    by_name = listing.held_out_by_name()
    found = {file.info.url: by_name[file.name] for file in listing.files if file.name in by_name}
    return found if len(found) < sum(file.split is None for file in listing.files) else {}


def _draft_sources(
    name: str,
    paths: list[str],
    given: Mapping[str, Any],
    held_out: dict[str, str],
    earlier: list[_DraftSource],
) -> list[_DraftSource]:
    """Returns a source for each split that the names of these files show."""
    taken = {source.name for source in earlier}
    listing = _list(_unused_name(name, taken), paths)
    settings, survey = suggest_settings(listing, given)
    by_split: dict[str | None, list[SourceFile]] = defaultdict(list)
    for file in listing.files:
        is_code = survey.source.format == "code"
        by_split[None if is_code else held_out.get(file.info.url)].append(file)

    sources = []
    for split in sorted(by_split, key=lambda split: split or ""):
        part, own = listing._replace(files=by_split[split]), dict(settings)
        if split:
            own["split"] = Suggestion(split, "a guess: its files are named so")
        if len(by_split) == 1:
            survey.source = survey.source.model_copy(update={"split": split or given.get("split")})
            return [_DraftSource(listing.source.label, paths, listing, own, survey)]
        label = _unused_name(f"{name[:80]}-{split}" if split else name, taken)
        part = part._replace(source=part.source.model_copy(update={"name": label}))
        part_survey = survey_source(part, {key: item.value for key, item in own.items()})
        sources.append(_DraftSource(label, _paths_for(part.files, listing), part, own, part_survey))
    return sources


@contextmanager
def _naming_the_flag() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not re.search(r"\b[Ss]et ", str(error)):
            raise
        raise InputError(f"{error} Give init such a setting as --set KEY=VALUE.") from None


def _unused_name(name: str, taken: set[str]) -> str:
    unused, number = name, 1
    while unused in taken:
        number += 1
        unused = f"{name[:90]}-{number}"
    return unused


def _paths_for(files: list[SourceFile], whole: Listing) -> list[str]:
    """Names some of a listing's files: by their folders or a glob where that selects no others."""
    wanted = {file.info.url for file in files}
    others = [file.info.url for file in whole.files if file.info.url not in wanted]
    mixed = {url[: slash.start()] for url in others for slash in re.finditer("/", url)}
    paths: dict[str, None] = {}
    for file in files:
        url = file.info.url
        inside = [url[: len(url) - len(file.name) + s.start()] for s in re.finditer("/", file.name)]
        paths[next((f for f in inside if f not in mixed and not urls.is_web(url)), url)] = None
    prefix = re.sub(r"\d+$", "", posixpath.commonprefix(list(paths)))
    is_plain = not (urls.is_web(prefix) or urls.WILDCARD.search(prefix) or prefix.endswith("/"))
    if len(paths) > 2 and is_plain and not any(url.startswith(prefix) for url in others):
        return [f"{prefix}*"]
    return list(paths)


def _estimated_text_bytes(source: _DraftSource) -> int:
    if source.survey.is_complete:
        return source.survey.text_bytes
    return max(source.survey.text_bytes, source.stored_bytes)


def _source_lines(source: _DraftSource, output: str | None) -> Iterator[str]:
    paths = [_relative_to(output, path) if output else path for path in source.paths]
    yield f"  # {source.summary()}"
    yield f"  - name: {_yaml(source.name)}"
    yield f"    path: {_yaml(paths if len(paths) > 1 else paths[0])}"
    yield from (f"    {line}" for line in _setting_lines(source))
    yield from (f"    # {_one_line(warning)}" for warning in source.warnings())


def _setting_lines(source: _DraftSource) -> list[str]:
    return [
        f"{key}: {_yaml(value)}  # {reason}" for key, (value, reason) in source.settings.items()
    ]


def _report_lines(source: _DraftSource) -> Iterator[str]:
    yield f"Source {quoted(source.name)}: {source.summary()}"
    yield from (f"  {line}" for line in _setting_lines(source))
    yield from (f"  Warning: {_one_line(warning)}" for warning in source.warnings())
    for number, text in enumerate(source.survey.texts[:_SHOWN_DOCUMENTS], 1):
        start = text[: 5 * _SHOWN_CHARACTERS].decode(errors="ignore")
        yield f"  Document {number}: {quoted(start, _SHOWN_CHARACTERS)}"


def _bad_record_lines(surveys: list[Survey]) -> list[str]:
    """Allows for the bad records that were seen, or for twice their share if more is unread."""
    if not (bad := [message for survey in surveys for message in survey.bad_records]):
        return []
    records = len(bad) + sum(len(survey.texts) for survey in surveys)
    allowed = f"{min(100, 1 + 200 * len(bad) // records)}%"
    if all(survey.is_complete for survey in surveys):
        allowed = str(len(bad))
    return [
        f"# Some records are bad, and would be skipped: {_one_line(bad[0])}",
        f"max_bad_records: {allowed}",
    ]


def _require_not_among_data(output: str, locations: list[str]) -> None:
    is_inside = any(output.startswith(f"{location}/") for location in locations)
    if is_inside and urls.split(output)[1] != "recipe.yaml":
        raise UsageError(
            f"{output} would be read as data. Name it recipe.yaml, or put it elsewhere."
        )


def _relative_to(recipe: str, location: str) -> str:
    """Makes a local path relative to a local recipe, unless it lies far away."""
    if not (urls.is_local(recipe) and urls.is_local(location)):
        return location
    relative = os.path.relpath(location, os.path.dirname(recipe))
    return location if relative.startswith(("../..", "~")) else relative


def _yaml(value: object) -> str:
    """Writes a value as JSON, which is YAML too once its line separators are escaped."""
    text = printable(json.dumps(value, ensure_ascii=False))
    return text.replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))
