"""The recipe: what to read, how to tokenize it and where to publish it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from msgspec import structs
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from tokenmill import storage as storage
from tokenmill.dataset.buckets import entries_in, value_name
from tokenmill.dataset.hashing import concealed
from tokenmill.dataset.roles import Framing
from tokenmill.dataset.summary import TOKEN_COUNT, token_count
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError as InputError
from tokenmill.errors import MissingError as MissingError
from tokenmill.errors import UsageError as UsageError
from tokenmill.settings import PERCENT, Location, Name, Section, Volume, share_of, with_keys_of
from tokenmill.sources.records import Chat
from tokenmill.sources.settings import CorpusSources, Source, require_rules_for_the_language
from tokenmill.steps.buckets import count_of
from tokenmill.steps.dedup import Dedup
from tokenmill.steps.fim import USUAL_FIM_TOKENS
from tokenmill.steps.holdout import Holdout
from tokenmill.steps.listed import SourceSteps, check_attributes
from tokenmill.steps.registry import STEPS, StepList, step_in
from tokenmill.steps.running import for_source, make_ready
from tokenmill.steps.step import CorpusStep, FetchFile
from tokenmill.steps.step import Step as Step
from tokenmill.storage import access as access
from tokenmill.storage import urls as urls
from tokenmill.tokenizer.chat.template import CHATML, CHATML_TOKENS
from tokenmill.tokenizer.settings import TokenizerSettings


def _count(value: Any) -> Any:
    if isinstance(count := token_count(value), str):
        raise ValueError(f"{quoted(count)} is not a count. Write one like 500M, 8B or 1.5T")
    return count


_TEXT_OR_NUMBER = [{"type": "string", "pattern": f"^{TOKEN_COUNT}$"}, {"type": "integer"}]


def _curve(curve: Any) -> dict[str, Any]:
    """Checks the form of a curve, and spells the values that it names as text."""

    def entry(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _curve(value)
        if type(value) not in (int, float) or not (math.isfinite(value) and 0 <= value <= 1e9):
            raise ValueError(f"a bucket's repeats must be a number, at least 0, and not {value!r}")
        return value

    checked: dict[str, Any] = {}
    for name, entries in curve.items():
        if isinstance(entries, Mapping):
            checked[str(name)] = {value_name(key): entry(value) for key, value in entries.items()}
        elif isinstance(entries, list | tuple):
            checked[str(name)] = list(map(entry, entries))
        else:
            raise ValueError(f"give {name} a list, as in [0, 1, 2], or a mapping from its values")
    return checked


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
    repeat: dict[Name, Annotated[dict[str, Any], AfterValidator(_curve)]] = Field(default={})
    """For a source with buckets, their relative epochs, as in {web: {quality: [0, 1, 2]}}."""

    def check_repeat(self, source: Source) -> None:
        divisions = source.buckets_step().buckets
        for name, entries in entries_in(self.repeat.get(source.label, {})):
            place = f"the mixture repeats source {quoted(source.label)} by {quoted(name)}"
            if name not in divisions:
                has = f"by {listed(divisions)}" if divisions else "none"
                raise ValueError(f"{place}, but its buckets are {has}. List it under `buckets`")
            count = count_of(divisions[name])
            if count is None and isinstance(entries, list):
                raise ValueError(f"{place}. Give a mapping from its values, as in {{news: 2}}")
            if count and not (isinstance(entries, list) and len(entries) == count):
                raise ValueError(f"{place}. Give a list of {count} numbers, one for each bucket")


Phases = Annotated[
    list[Phase],
    Field(max_length=1000),
    BeforeValidator(
        lambda value: [value] if isinstance(value, dict | Phase) else value,
        json_schema_input_type=list[Phase] | Phase,
    ),
]


MAX_SPLITS = 100


_CORPUS_STEPS = [step for step in STEPS if issubclass(step, CorpusStep) and step.place == "recipe"]


@with_keys_of(_CORPUS_STEPS)
class Recipe(Section):
    """What to read, how to tokenize it, and where to publish it."""

    name: Name
    """The dataset's name. It is published at STORE/datasets/NAME."""
    sources: CorpusSources
    """The corpus. Its documents keep this order."""
    extends: Location | None = None
    """A recipe file to start from. Mappings merge, sources merge by name, lists are replaced."""
    store: Location | None = None
    """A folder or an s3:// URL. Default: TOKENMILL_STORE, else ./tokenmill-store."""
    steps: StepList = Field(default=[])
    """Steps for every source, which run after dedup. This is the place for costly ones."""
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
        references = [source.label for source in self.sources if source.reference]
        if len(references) == len(self.sources):
            raise ValueError("every source is a reference, so nothing would be published")
        for number, phase in enumerate(self.mixture):
            for name in phase.weights:
                place = f"mixture[{number}] names {quoted(name)}"
                if name not in splits:
                    raise ValueError(f"{place}, and the sources are {listed(splits)}")
                if name in references:
                    raise ValueError(f"{place}, which is a reference. Remove it there")
                if splits[name] != "train":
                    raise ValueError(f"{place}, all of which is held out. Remove it there")
            for name in phase.repeat.keys() - phase.weights.keys():
                raise ValueError(f"mixture[{number}] repeats {quoted(name)}. Give it a weight too")
            for source in self.sources:
                phase.check_repeat(source)
        return self

    @model_validator(mode="after")
    def _steps_suit_the_sources(self) -> Self:
        names, own = [source.label for source in self.sources], list(map(step_in, self.steps))
        if any(step.name == "fim" for step in own):
            raise ValueError("fim is carried out as a source is encoded. List it in that source")
        for step in (*own, *(step for source in self.sources for step in source.listed_steps())):
            step.check_source_names(names)
        dedup = Dedup.taken_from(self)
        dedup.check_attributes([[*s.keyed_steps(), *s.listed_steps()] for s in self.sources])
        for source in self.sources:
            first, later = (
                [found for step in some if (found := step.for_source(source.label))]
                for some in (source.listed_steps(), [] if source.reference else own)
            )
            steps = [*first, dedup, *later]
            for step in (step for step in steps if source.chat and not step.suits_chats):
                raise ValueError(
                    f"{step.name} does not apply to chats. Give it "
                    f"`unless: [{{field: source, value: {source.label}}}]`"
                )
            require_rules_for_the_language(steps)
            check_attributes(source.label, [*source.keyed_steps(), *steps, source.buckets_step()])
        return self

    def ready_steps(self, fetch: FetchFile) -> list[SourceSteps]:
        """Returns all steps of each source, with their models and code."""
        found = make_ready("The recipe", list(map(step_in, self.steps)), fetch)
        own = [structs.replace(ready, after_dedup=True) for ready in found]
        return [
            SourceSteps.of(
                [
                    *s.ready_steps(fetch),
                    *for_source([] if s.reference else own, s.label, bool(s.chat)),
                ]
            )
            for s in self.sources
        ]

    def chats(self) -> list[Chat]:
        """Returns the chat settings of the sources, starting with any that name the template."""
        found = filter(None, (source.chat for source in self.sources))
        return sorted(found, key=lambda chat: chat.template is None)

    def tokenizer_settings(self) -> TokenizerSettings:
        """Returns `tokenizer`, with the special tokens that ChatML, fim and `group` need."""
        settings, needed = self.tokenizer, list[str]()
        for chat in self.chats()[:1]:
            if chat.template == CHATML or not (chat.template or settings.load):
                needed += CHATML_TOKENS
        for source in () if settings.load else self.sources:
            if fim := source.fim():
                needed += fim.tokens or USUAL_FIM_TOKENS[0]
            if grouping := source.grouping():
                needed += grouping.spelled_tokens()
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
        unlisted = {"store", "extends", "steps"}
        unlisted |= {name for step in _CORPUS_STEPS for name in step.lent_keys()}
        unlisted |= set() if self.mixture else {"mixture"}
        settings = self.model_dump(mode="json", exclude=unlisted)
        for phase in (phase for phase in settings.get("mixture", ()) if not phase["repeat"]):
            del phase["repeat"]
        if steps := [{step.name: step.settings()} for step in map(step_in, self.steps)]:
            settings |= concealed({"steps": steps})
        settings["sources"] = [source.settings() for source in self.sources]
        settings["tokenizer"] = (tokenizer or self.tokenizer_settings()).settings()
        settings["tokenizer"]["model_max_length"] = self.tokenizer.model_max_length
        for step in self.corpus_steps():
            settings |= step.settings()
        return settings
