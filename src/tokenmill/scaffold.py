"""Writes the commented recipe of `tokenmill init`."""

import json
import os

from tokenmill.display import byte_size, counted, printable
from tokenmill.errors import InputError, UsageError
from tokenmill.recipe.loading import name_for
from tokenmill.sources.listing import list_source
from tokenmill.sources.model import Source
from tokenmill.sources.survey import Survey, suggest_settings
from tokenmill.storage import urls
from tokenmill.store.store import DEFAULT_STORE

_TEXT_BYTES_PER_TOKEN = 400  # A vocabulary gets about one token for this much text.


def recipe_for(paths: list[str], output: str | None) -> str:
    """Returns the recipe's text. Local paths in it start at the folder of `output`."""
    locations = [urls.absolute(path) for path in paths]
    name = name_for(locations[0])
    listing = list_source(Source(name=name, path=locations), urls.absolute(DEFAULT_STORE))
    settings, survey = suggest_settings(listing)
    if survey.failure:
        raise survey.failure
    if not survey.texts:
        raise InputError(
            next(iter(survey.bad_records), f"{paths[0]} holds no documents. Check it.")
        )
    if output:
        _require_not_among_data(output, locations)
        locations = [_relative_to(output, location) for location in locations]

    stored_bytes = sum(file.info.size or 0 for file in listing.files)
    text_bytes = survey.text_bytes if survey.is_complete else max(survey.text_bytes, stored_bytes)
    vocab_size = min(32768, max(512, 1 << (text_bytes // _TEXT_BYTES_PER_TOKEN).bit_length()))
    mean_length = survey.text_bytes / len(survey.texts)
    lines = [
        f"# {counted(len(listing.files), 'file')} of {' and '.join(survey.formats)}, "
        f"{byte_size(stored_bytes)}. A document has about {byte_size(mean_length)}.",
        f"name: {_yaml(name)}",
        "# store: s3://bucket/tokenmill  # default: TOKENMILL_STORE, else ./tokenmill-store",
        "sources:",
        f"  - name: {_yaml(name)}",
        f"    path: {_yaml(locations if len(locations) > 1 else locations[0])}",
        *(f"    {key}: {_yaml(value)}  # {reason}" for key, (value, reason) in settings.items()),
        *(f"    # {_comment(warning)}" for warning in listing.warnings()),
        "tokenizer:",
        "  # To use an existing one, replace train with:  load: openai-community/gpt2",
        "  train:",
        f"    vocab_size: {vocab_size}  # chosen for the size of the data",
        "# holdout: {validation: 0.01}  # the default; {} for none",
        "framing: eos  # or bos, bos+eos, none",
        "dedup: false  # true drops exact copies",
        *_bad_record_lines(survey),
    ]
    return "\n".join(lines) + "\n"


def _bad_record_lines(survey: Survey) -> list[str]:
    """Allows for the bad records that were seen, or for twice their share if more is unread."""
    if not (bad := len(survey.bad_records)):
        return []
    percent = min(100, 1 + 200 * bad // (bad + len(survey.texts)))
    return [
        f"# Some records are bad, and would be skipped: {_comment(survey.bad_records[0])}",
        f"max_bad_records: {bad if survey.is_complete else f'{percent}%'}",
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


def _comment(text: str) -> str:
    return printable(" ".join(text.split()))
