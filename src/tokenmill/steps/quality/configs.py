"""FineWeb-2's configs, each of which has one language's thresholds and stop words."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import webencodings
import yaml
from msgspec import Meta, Struct, structs

from tokenmill import storage
from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.parallel import prefetch_map
from tokenmill.steps.step import StepFile
from tokenmill.storage import access, urls

SUFFIXES = (".yml", ".yaml")
_MAX_FILES, _MAX_BYTES = 10_000, 1 << 20
# fastText's lid.176 follows Wikipedia in these.
_LABELS = {"no": "nb", "als": "gsw"}
_SCRIPTS = {"Hans": "Hani", "Hant": "Hani", "Kore": "Hang"}

Limits = dict[str, float | None]  # By a step's settings.
_Number = Annotated[float, Meta(ge=0)]


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    """A threshold of 0 is off. One that a file lacks is left to the step."""

    stopwords: list[str] | None = None
    language_score: _Number | None = None
    dup_line_frac: _Number | None = None
    top_n_grams: list[tuple[Annotated[int, Meta(ge=2, le=4)], _Number]] = []
    dup_n_grams: list[tuple[Annotated[int, Meta(ge=5, le=10)], _Number]] = []
    line_punct_thr: _Number | None = None
    new_line_ratio: _Number | None = None
    min_avg_word_length: _Number | None = None
    max_avg_word_length: _Number | None = None
    max_non_alpha_words_ratio: _Number | None = None  # It is the least share *with* a letter.


def config_file(
    location: str, limits_of: Callable[[Config], Limits], has_stop_words: bool = False
) -> StepFile:
    """Reads a config or a folder of them, and keeps what one step needs."""
    configs = _read(location)
    words = {name: own.stopwords if has_stop_words else None for name, own in configs.items()}
    limits = {
        name: {key: limit or None for key, limit in limits_of(own).items() if limit is not None}
        for name, own in configs.items()
    }
    file = StepFile.of(msgspec.msgpack.encode(words))
    return structs.replace(file, limits=msgspec.msgpack.encode(limits))


def _read(location: str) -> dict[str, Config]:
    access.require("SOURCES", location)
    if location.endswith(SUFFIXES):
        found = {urls.split(location)[1]: storage.stat(location)}
    else:
        found = dict(storage.walk(location, enter=lambda folder: False))
    files = {
        name.rpartition(".")[0]: info
        for name, info in sorted(found.items())
        if info and name.endswith(SUFFIXES) and not name.startswith(".")
    }
    if not files:
        raise UsageError(f"there is no .yml file at {location}. Check the path.")
    if len(files) > _MAX_FILES or any((own.size or 0) > _MAX_BYTES for own in files.values()):
        raise UsageError(f"{location} has over {_MAX_FILES:,} files, or one of over 1 MiB.")
    where = [info.url for info in files.values()]
    access.require("SOURCES", *where)
    contents = prefetch_map(storage.read, where, storage.io_concurrency(location))
    return dict(zip(files, map(_parsed, contents, where), strict=True))


@functools.lru_cache(_MAX_FILES)
def _parsed(data: bytes, where: str) -> Config:
    try:  # This loader takes no stop word for a boolean, and is ten times as fast as ruamel's.
        fields = yaml.load(webencodings.decode(data, "utf-8", "strict")[0], yaml.CBaseLoader)
        return msgspec.convert(fields, Config, strict=False)
    except (yaml.YAMLError, UnicodeError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{where} is not a FineWeb-2 config: {cause}. Correct it.") from None


@functools.lru_cache(8)
def by_config(packed: bytes) -> dict[str, Any]:
    """Unpacks a file's `content`, which has the stop words, or its `limits`."""
    return dict(msgspec.msgpack.decode(packed))


@functools.lru_cache(8)
def chooser(packed: bytes) -> Callable[[str | None], str | None]:
    """Returns a function that names the config for a language such as de, deu or deu_Latn."""
    names, by_language = list(by_config(packed)), defaultdict(list)
    for name in names:
        by_language[_language_and_script(name)[0]].append(name)

    @functools.cache
    def choose(label: str | None) -> str | None:
        if label in names:
            return label
        if len(names) == 1 and (not label or "" in by_language):
            return names[0]
        language, script = _language_and_script(_LABELS.get(label or "", label or ""))
        found = by_language.get(language, []) if language else []
        if len(found) > 1 or "_" in (label or ""):
            found = [name for name in found if _language_and_script(name)[1] == script]
        return found[0] if found else None

    return choose


@functools.cache
def _language_and_script(label: str) -> tuple[str, str]:
    """Gives the shortest code of a language, and the script that it names or usually has."""
    import langcodes

    try:
        found = langcodes.Language.get(label.partition(",")[0]).prefer_macrolanguage()
    except ValueError:
        return "", ""
    if not found.language or len(found.language) > 3:
        return "", ""
    script = found.script or found.maximize().script or ""
    return found.language, _SCRIPTS.get(script, script)


def is_english(label: str) -> bool:
    return label.lower() == "english" or _language_and_script(label)[0] == "en"


def lacking_config(label: str | None) -> str:
    if not label:
        return "the document has no `language` to choose a config by. Put a language step first."
    return (
        f"`config` has no file for the language {quoted(label)}. Add one, drop that language "
        "with `language.keep`, or spare it with `unless`."
    )
