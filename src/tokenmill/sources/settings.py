"""A source in a recipe: where its files are, and how documents are read out of them."""

import os
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tokenmill.dataset.hashing import concealed
from tokenmill.display import listed, quoted
from tokenmill.settings import Location, Name, Section, Sha256, Size, Text, Volume, with_keys_of
from tokenmill.sources.records import DocumentSettings
from tokenmill.steps.buckets import Buckets
from tokenmill.steps.decontaminate import Decontaminate
from tokenmill.steps.fim import Fim
from tokenmill.steps.group import Group, Grouping
from tokenmill.steps.length import LengthLimits
from tokenmill.steps.models.language import Language
from tokenmill.steps.quality import GopherQuality
from tokenmill.steps.registry import STEPS, StepList, step_in
from tokenmill.steps.running import ReadyStep, for_source, make_ready
from tokenmill.steps.step import CorpusStep, FetchFile, Step
from tokenmill.steps.urls import BlockUrls
from tokenmill.steps.where import Where

_CHAT_FORMATS = ("auto", "json", "parquet", "arrow")


_LOCATION_KEYS = {
    *("path", "url_list", "base_url"),
    *("profile", "endpoint", "anonymous", "requester_pays"),
}


class Hub(Section):
    """A dataset on the Hugging Face Hub."""

    dataset: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")]
    """Its name, such as Salesforce/wikitext."""
    config: Text | None = None
    """Which of its configs to read. Default: its default or only one."""
    split: Text | None = None
    """One upstream split to read, as train data. Default: all, each kept as a split."""
    revision: Text | None = None
    """A branch, tag or commit. Default: main."""
    files: Text | None = None
    """A path or glob inside the repository, in place of a config."""

    @model_validator(mode="after")
    def _config_or_files(self) -> Self:
        if self.config and self.files:
            raise ValueError("give config or files, not both")
        return self


class SourceLocation(Section):
    """The keys of a source that say where its files are."""

    name: Name | None = None  # This is declared here too, so that it comes first in the form.
    path: Location | Annotated[list[Location], Field(min_length=1)] | None = None
    """A file, folder or glob, or a list of these: local, s3://, https:// or any fsspec URL."""
    url_list: Location | None = None
    """A text file with one URL a line, each optionally followed by its SHA-256."""
    base_url: Location | None = None
    """Where the relative paths in that list start. Default: the list's own folder."""
    hub: Hub | None = None
    """A dataset on the Hugging Face Hub."""
    sha256: Sha256 | dict[str, Sha256] | None = None
    """The SHA-256 that the file must have, or one for each file name."""
    profile: Text | None = None
    """The AWS profile, set up on the worker, with which to read this source."""
    endpoint: Annotated[str, Field(pattern=r"^https?://[^\s@?]+$")] | None = None
    """The S3 server that holds this source, if it is not the store's."""
    anonymous: bool = False
    """Read a public S3 bucket without credentials."""
    requester_pays: bool = False
    """Agree to pay for reading a requester-pays S3 bucket."""


@with_keys_of([step for step in STEPS if step.place == "source"])
class Source(DocumentSettings, SourceLocation):
    """A set of files that are read the same way."""

    steps: StepList = Field(default=[])
    """Filters and changes, which run in this order on each document."""
    parse_special_tokens: list[Text] = Field(default=[])
    """The special tokens whose spellings become their ids in this source. Others stay text."""
    min_length: Size | None = None
    """Drop documents with fewer bytes of text than this."""
    max_length: Size | None = None
    """Drop documents with more bytes of text than this."""
    max_bytes: Volume | None = None
    """Stop reading at the last document that fits in this much text, in each of its splits."""
    split: Name | None = None
    """Send the whole source to this split. Default: train, less the holdout."""
    reference: bool = False
    """Publish nothing of this source, and drop its copies from the others."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(place is not None for place in (self.path, self.url_list, self.hub)) != 1:
            raise ValueError("give exactly one of path, url_list and hub")
        if self.documents and (self.text_field or self.format not in ("auto", "text")):
            raise ValueError("documents is for plain text. Remove it, or text_field and format")
        if self.text_field and self.format in ("text", "code"):
            raise ValueError(f"the format {self.format} has no fields. Remove text_field or format")
        if self.template and (self.text_field or self.documents):
            raise ValueError("template makes the text. Remove it, or text_field and documents")
        if self.base_url and not self.url_list:
            raise ValueError("base_url is for the lines of a url_list. Remove it, or give a list")
        if self.anonymous and (self.profile or self.requester_pays):
            raise ValueError(
                "anonymous uses no AWS account. Remove it, or profile and requester_pays"
            )
        if self.reference and (self.split or self.buckets_step().buckets or self.grouping()):
            raise ValueError("a reference is not published. Remove its split, buckets or group")
        if self.min_length and self.max_length and self.min_length > self.max_length:
            raise ValueError("min_length is greater than max_length")
        return self

    @model_validator(mode="after")
    def _suits_chat_and_fim(self) -> Self:
        names = [step_in(entry).name for entry in self.steps]
        if "fim" in names[:-1]:
            raise ValueError("fim is carried out after all other steps. List it last, and once")
        if self.chat:
            keys = ("text_field", "template", "documents", "join", "strip", "html", "group")
            given = [key for key in keys if getattr(self, key)]
            given += [f"format: {self.format}"] * (self.format not in _CHAT_FORMATS)
            unsuited = (step.name for step in map(step_in, self.steps) if not step.suits_chats)
            if others := [*given, *unsuited]:
                raise ValueError(f"{others[0]} does not apply to chats. Remove it, or chat")
        return self

    @model_validator(mode="after")
    def _rules_suit_the_language(self) -> Self:
        require_rules_for_the_language(self.listed_steps())
        return self

    def listed_steps(self) -> list[Step]:
        """Returns `steps` as they run: `block_urls` first, and without `fim`."""
        steps = (step for step in map(step_in, self.steps) if not isinstance(step, Fim))
        return sorted(
            steps, key=lambda step: not (isinstance(step, BlockUrls) and step.needs_only_the_url)
        )

    def fim(self) -> Fim | None:
        return next((step for step in map(step_in, self.steps) if isinstance(step, Fim)), None)

    def length_limits(self) -> LengthLimits:
        return LengthLimits(self.min_length, self.max_length)

    def where_step(self) -> Where | None:
        return step if (step := Where.taken_from(self)).where else None

    def keyed_steps(self) -> list[Step]:
        """Returns the steps that its other keys ask for. With `join`, reading applies `where`."""
        keyed = [step.taken_from(self) for step in STEPS if step.place == "source"]
        given = [step for step in keyed if step.model_dump(exclude_defaults=True)]
        on_blocks = (step for step in given if not isinstance(step, CorpusStep))
        return [step for step in on_blocks if not (self.join and isinstance(step, Where))]

    def grouping(self) -> Grouping | None:
        return Group.taken_from(self).group

    @property
    def fixed_split(self) -> str | None:
        """A reference stands in train, and out of the holdout, until dedup drops it."""
        return "train" if self.reference else self.split

    def buckets_step(self) -> Buckets:
        return Buckets.taken_from(self)

    def ready_steps(self, fetch: FetchFile) -> list[ReadyStep]:
        listed = make_ready(f"Source {quoted(self.label)}", self.listed_steps(), fetch)
        return [
            *map(ReadyStep, self.keyed_steps()),
            *for_source(listed, self.label, bool(self.chat)),
        ]

    def location(self) -> dict[str, Any]:
        """Returns the settings that stay out of the manifest, since they may hold signed URLs."""
        return self.model_dump(mode="json", include=_LOCATION_KEYS)

    def settings(self) -> dict[str, Any]:
        """Returns the settings as the manifest holds them."""
        hidden = {*_LOCATION_KEYS, "sha256"}
        settings = self.model_dump(mode="json", exclude=hidden, exclude_defaults=True)
        if steps := list(map(step_in, self.steps)):
            settings["steps"] = [{step.name: step.settings()} for step in steps]
        chat = self.chat
        if chat and chat.template_file:  # Its text is in the tokenizer's config.
            settings["chat"]["template"] = "chat_template.jinja"
        return concealed(settings)


def require_rules_for_the_language(steps: list[Step]) -> None:
    others = [n for s in steps if isinstance(s, Language) for n in s.others_than_english()]
    on_all = (step for step in steps if not (step.when or step.unless))
    rules = (step for step in on_all if isinstance(step, GopherQuality) and not step.config)
    if others and any(step.assumes_english for step in rules):
        raise ValueError(
            f"language keeps {listed(others)}, and gopher_quality drops text without English "
            "stop words. Give it a `config`, stop_words of every language to keep, or "
            "min_stop_words: null"
        )


def _list_validators(name_prefix: str) -> Any:
    """Lets a plain path stand for a source in a list, and gives each source a name."""

    def from_paths(sources: Any) -> Any:
        if not isinstance(sources, list | tuple):
            return sources
        return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in sources]

    def with_names(sources: list[Source]) -> list[Source]:
        named: dict[str, Source] = {}
        for number, source in enumerate(sources, 1):
            name = source.name or f"{name_prefix}-{number}"
            if name in named:
                raise ValueError(f"two sources are named {quoted(name)}. Rename one")
            named[name] = source.model_copy(update={"name": name})
        return list(named.values())

    # Prefect's form shows a source's fields only where a list holds nothing else.
    in_the_form = (
        Annotated[list[Source], Field(title="Sources")]
        | Annotated[list[Source | str], Field(title="Paths")]
    )
    return (
        Field(min_length=1),
        BeforeValidator(from_paths, json_schema_input_type=in_the_form),
        AfterValidator(with_names),
    )


CorpusSources = Annotated[list[Source], *_list_validators("source")]
EvaluationSources = Annotated[list[Source], *_list_validators("evaluation")]

# A source has steps, and one step has sources.
Decontaminate.model_rebuild(_types_namespace={"EvaluationSources": EvaluationSources})
