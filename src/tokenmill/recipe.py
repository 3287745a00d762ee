"""The recipe: what to read, how to tokenize it and where to publish it."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import webencodings
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from tokenmill import storage
from tokenmill.dataset.roles import Framing
from tokenmill.dataset.summary import TOKEN_COUNT, token_count
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError, MissingError, UsageError
from tokenmill.settings import PERCENT, Location, Name, Section, Volume, share_of, with_keys_of
from tokenmill.sources.records import Chat
from tokenmill.sources.settings import CorpusSources
from tokenmill.steps.fim import USUAL_FIM_TOKENS
from tokenmill.steps.holdout import Holdout
from tokenmill.steps.registry import STEPS
from tokenmill.steps.step import CorpusStep
from tokenmill.storage import access, urls
from tokenmill.tokenizer.chat.template import CHATML, CHATML_TOKENS
from tokenmill.tokenizer.settings import TokenizerSettings


def _count(value: Any) -> Any:
    if isinstance(count := token_count(value), str):
        raise ValueError(f"{quoted(count)} is not a count. Write one like 500M, 8B or 1.5T")
    return count


_TEXT_OR_NUMBER = [{"type": "string", "pattern": f"^{TOKEN_COUNT}$"}, {"type": "integer"}]


class Phase(Section):
    """One part of a training run."""

    tokens: Annotated[
        int,
        Field(strict=True, gt=0, le=10**16),
        BeforeValidator(_count),
        WithJsonSchema({"anyOf": _TEXT_OR_NUMBER}),
    ]
    """Its budget, such as 8B."""
    weights: Annotated[
        dict[Name, Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)
    ]
    """Each source's share of it. The weights need not add up to one."""


Phases = Annotated[
    list[Phase],
    Field(max_length=1000),
    BeforeValidator(
        lambda value: [value] if isinstance(value, dict | Phase) else value,
        json_schema_input_type=list[Phase] | Phase,
    ),
]


MAX_SPLITS = 100


_CORPUS_STEPS = [step for step in STEPS if issubclass(step, CorpusStep)]


@with_keys_of(_CORPUS_STEPS)
class Recipe(Section):
    """What to read, how to tokenize it, and where to publish it."""

    name: Name
    """The dataset's name. It is published at STORE/datasets/NAME."""
    sources: CorpusSources
    """The corpus. Its documents keep this order."""
    store: Location | None = None
    """A folder or an s3:// URL. Default: TOKENMILL_STORE, else ./tokenmill-store."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    """The tokenizer to train or to load. Default: train one with 32,768 tokens."""
    framing: Framing = "eos"
    """The special tokens around each document."""
    shard_size: Volume = 256 * 10**6
    """The most text in one shard."""
    max_bad_records: (
        Annotated[int, Field(strict=True, ge=0)] | Annotated[str, Field(pattern=PERCENT)]
    ) = 0
    """How many bad records to skip: a count, or a share such as 0.1%."""
    mixture: Phases = Field(default=[])
    """The phases of the training run, each with a budget of tokens and the sources' weights."""

    @field_validator("max_bad_records", mode="before")
    @classmethod
    def _count_or_share(cls, value: Any) -> Any:
        share = share_of(value) if isinstance(value, str) else None
        if not (type(value) is int and value >= 0) and (share is None or share > 1):
            raise ValueError("give a count such as 10, or a share such as 0.1%")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.requested_splits) > MAX_SPLITS:
            raise ValueError(f"a dataset can have at most {MAX_SPLITS} splits")
        for role in ("bos", "eos"):
            may_have_role = self.tokenizer.load or role in self.tokenizer.spellings
            if role in self.framing and not may_have_role:
                raise ValueError(
                    f"framing {quoted(self.framing)} needs the role {role}. "
                    "Add it to tokenizer.special_tokens"
                )
        if len({chat.template for chat in self.chats()} - {None}) > 1:
            raise ValueError("a tokenizer has one chat template, and the sources name several")
        self.tokenizer_settings()
        return self

    @model_validator(mode="after")
    def _mixes_train_sources(self) -> Self:
        splits = {source.label: source.split or "train" for source in self.sources}
        for number, phase in enumerate(self.mixture):
            for name in phase.weights:
                place = f"mixture[{number}] names {quoted(name)}"
                if name not in splits:
                    raise ValueError(f"{place}, and the sources are {listed(splits)}")
                if splits[name] != "train":
                    raise ValueError(f"{place}, all of which is held out. Remove it there")
        return self

    def chats(self) -> list[Chat]:
        """Returns the chat settings of the sources, starting with any that name the template."""
        found = filter(None, (source.chat for source in self.sources))
        return sorted(found, key=lambda chat: chat.template is None)

    def tokenizer_settings(self) -> TokenizerSettings:
        """Returns `tokenizer`, with the special tokens that ChatML and fim need."""
        settings, needed = self.tokenizer, list[str]()
        for chat in self.chats()[:1]:
            if chat.template == CHATML or not (chat.template or settings.load):
                needed += CHATML_TOKENS
        for source in () if settings.load else self.sources:
            if fim := source.fim():
                needed += fim.tokens or USUAL_FIM_TOKENS[0]
        given = {
            *settings.spellings.values(),
            *settings.extra_special_tokens,
            *settings.added_tokens,
        }
        if not (needed := [token for token in dict.fromkeys(needed) if token not in given]):
            return settings
        fields = dict(settings) | {"extra_special_tokens": settings.extra_special_tokens + needed}
        return TokenizerSettings.model_validate(fields)

    @property
    def requested_splits(self) -> set[str]:
        """These splits must not come out empty."""
        named = {source.split for source in self.sources if source.split}
        return {"train", *named, *(Holdout.taken_from(self).holdout or ())}

    def corpus_steps(self) -> list[CorpusStep]:
        return [step.taken_from(self) for step in _CORPUS_STEPS]

    def tolerated(self, records: int) -> int:
        """Returns how many of this many records may be bad."""
        if isinstance(self.max_bad_records, int):
            return self.max_bad_records
        return int(records * (share_of(self.max_bad_records) or 0))

    def settings(self, tokenizer: TokenizerSettings | None = None) -> dict[str, Any]:
        """Returns the recipe as the manifest holds it, with these settings for its tokenizer."""
        unlisted = {"store", *(name for step in _CORPUS_STEPS for name in step.model_fields)}
        unlisted |= set() if self.mixture else {"mixture"}
        settings = self.model_dump(mode="json", exclude=unlisted)
        settings["sources"] = [source.settings() for source in self.sources]
        settings["tokenizer"] = (tokenizer or self.tokenizer_settings()).settings()
        settings["tokenizer"]["model_max_length"] = self.tokenizer.model_max_length
        for step in self.corpus_steps():
            settings |= step.settings()
        return settings


M = TypeVar("M", bound=BaseModel)

MAX_RECIPE_BYTES = 16 * 10**6


class _DatesAsText(SafeConstructor):
    """Leaves dates as strings, since a name or a filter's value may look like one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def load_recipe(recipe: Recipe | Mapping[str, Any] | urls.Location) -> Recipe:
    """Returns a checked recipe in which every path is absolute."""
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump(exclude_defaults=True)
    if not isinstance(recipe, str | os.PathLike):
        return validated(Recipe, recipe, "The recipe")
    url = urls.absolute(recipe)
    access.require("SOURCES", url)
    try:
        data = storage.read_small(url, MAX_RECIPE_BYTES, "recipe")
    except (MissingError, InputError) as error:
        raise UsageError(str(error)) from None
    return validated(Recipe, parse(data, url), url, urls.split(url)[0])


def is_recipe_file(location: str) -> bool:
    """Tells a recipe from data. Both can be JSON."""
    url = urls.absolute(location)
    suffix = urls.split(url)[1].lower().rpartition(".")[2]
    if suffix != "json" or not (entry := storage.stat(url)) or (entry.size or 0) > MAX_RECIPE_BYTES:
        return suffix in ("yaml", "yml")
    start = next(storage.stream(entry), b"")
    text = webencodings.decode(start, "utf-8")[0].lstrip()
    has_lines = re.match(r"[^\n]*\}\s*\n\s*\{", text)
    return text.startswith("{") and not has_lines and bool(re.search(r'"sources"\s*:', text))


def name_for(path: str) -> str:
    """Makes a dataset's name from the last part of a path before any wildcard."""
    parts = urls.WILDCARD.split(urls.absolute(path))[0].rstrip("/").split("/")
    plain = re.sub(r"[^\w-]+", "-", parts[-1].partition(".")[0], flags=re.ASCII)
    return plain.strip("-")[:100] or "dataset"


def parse(data: bytes, where: str) -> Any:
    """Parses YAML or JSON. `where` names the file in errors."""
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{where}, line {line}: not UTF-8. Save the recipe as UTF-8.") from None
    try:
        try:  # JSON comes first, since YAML forbids the tabs that JSON may be indented with.
            return json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            yaml = YAML(typ="safe", pure=True)
            yaml.Constructor = _DatesAsText
            return yaml.load(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r" with value .*", "", error.problem or "", flags=re.DOTALL)
        message = f"{where}, line {line}: not valid YAML: {problem}."
        raise UsageError(message + _odd_spaces(text)) from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, RecursionError) as error:
        raise UsageError(f"{where}: not valid YAML or JSON: {error}.") from None


def _odd_spaces(text: str) -> str:
    """Names what looks like a space in an editor, and is none to YAML."""
    odd = re.search(r"^ *(\t)|\xa0", text, re.MULTILINE)
    if not odd:
        return ""
    line, kind = text.count("\n", 0, odd.start()) + 1, "tab" if odd[1] else "no-break space"
    return f" Line {line} has a {kind}; use plain spaces."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"found duplicate key {quoted(name)}")
        fields[name] = value
    return fields


def validated(model: type[M], fields: Any, where: str, folder: str | None = None) -> M:
    """Checks `fields` against `model`. Relative paths start at `folder`, or the current one."""
    if not isinstance(fields, Mapping):
        raise UsageError(f"{where} is not a recipe. It should be a mapping with name and sources.")
    try:
        return model.model_validate(dict(fields), context={"folder": folder})
    except ValidationError as error:
        problems: dict[str, str] = {}
        # Each alternative of a union complains. The one that got furthest says the most.
        for found in sorted(error.errors(), key=lambda found: found["type"].endswith("_type")):
            path = _path(found)
            if not any(known == path or known.startswith(f"{path}.") for known in problems):
                problems[path] = _sentence(path, found)
        raise UsageError(f"{where}: " + " ".join(list(problems.values())[:5])) from None


def _path(error: ErrorDetails) -> str:
    """Returns an error's place, such as sources[0].path, without the names of union members."""
    alternative = r"[A-Z]\w*|.*\[.*|constrained-\w+|str|int|float|bool"
    parts = [part for part in error["loc"] if not re.fullmatch(alternative, str(part))]
    return "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in parts).lstrip(".")


def _sentence(path: str, error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = re.sub(r"a valid dictionary( or instance of \w+)?", "a mapping of keys", message)
    if error["type"] == "missing":
        message = "this key is required"
    if not message.endswith("?"):
        message += "."
    return f"{path}: {message}" if path else message
