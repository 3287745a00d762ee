"""Scores or labels documents with a fastText classifier, or with one of `transformers`."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pyarrow as pa
from pydantic import Field, ValidationInfo, create_model, field_validator, model_validator

from tokenmill import storage
from tokenmill.corpus.batch import TEXT, DocumentBatch
from tokenmill.display import listed
from tokenmill.errors import UsageError, require_extra
from tokenmill.settings import PathText, Text, checked_location
from tokenmill.steps.models import fasttext, neural
from tokenmill.steps.models.fasttext import LABEL, require_labels
from tokenmill.steps.step import (
    AttributeName,
    AttributeTypes,
    FetchFile,
    Measures,
    Rule,
    Step,
    StepFile,
)
from tokenmill.storage import access, urls

_Limit = Annotated[float, Field(allow_inf_nan=False)] | None
_USUAL_MIN_SCORE = 0.5


class ClassifyBase(Step):
    name = "classify"
    meaning = "A classifier gives the document a score outside the limits."
    rules = (Rule("", "min_score", "score", "score"), Rule("high", "max_score", "score", "score"))
    limits = ("as",)

    model: PathText
    """A fastText file, the folder of a `transformers` model, or a Hub model's id."""
    label: Text | None = None
    """The label whose score counts. Default: a regression's score, or else the likeliest label."""
    min_score: _Limit = None
    """The least score to keep. Default: 0.5, unless `as` or max_score is given."""
    max_score: _Limit = None
    """The highest score to keep."""

    @field_validator("model")
    @classmethod
    def _path_or_hub_model(cls, where: str, info: ValidationInfo) -> str:
        url = checked_location(where, info)
        if not (info.context and neural.HUB_MODEL.fullmatch(where)):
            return url
        if os.path.exists(url) if urls.is_local(url) else _is_stored(url):
            return url
        # A recipe is checked again by its run, which must not find a namesake in its own folder.
        return f"{where}@main" if "@" not in where and os.path.exists(where) else where

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.label or self._as or self._limits):
            raise ValueError("give a label to keep, or `as` to keep the score as an attribute")
        if len(self._limits) == 2 and self._limits[0] > self._limits[1]:
            raise ValueError("min_score is greater than max_score")
        return self

    @property
    def _as(self) -> str | None:
        name: str | None = getattr(self, "as")
        return name

    @property
    def _attribute(self) -> str:
        return self._as or f"{self.title}.score"

    @property
    def _limits(self) -> list[float]:
        return [limit for limit in (self.min_score, self.max_score) if limit is not None]

    def settings(self) -> dict[str, Any]:
        is_on_hub = neural.HUB_MODEL.fullmatch(self.model)
        name = self.model if is_on_hub else urls.split(self.model.rstrip("/"))[1]
        return super().settings() | {"model": name}

    def measuring_settings(self) -> dict[str, Any]:
        return {"label": self.label and self.label.removeprefix(LABEL)}

    def find_file(self, fetch: FetchFile) -> StepFile:
        if self._is_one_file():
            require_extra("language", "fasttext_new")
            file = fasttext.with_memory(fetch(self.model))
            labels, is_regression = fasttext.labels_of(file), False
        else:
            file = neural.fetch_model(self.model, fetch)
            labels, is_regression, _ = neural.head_of(file)
        require_labels([self.label] if self.label else [], labels)
        if not self.label and len(labels) > 1 and (is_regression or not self._as):
            raise UsageError(f"its model has the labels {listed(labels)}. Name one as `label`.")
        if is_regression and not (self._as or self._limits):
            raise UsageError("its model is a regression. Give min_score, max_score or `as`.")
        if not is_regression and not all(0 <= limit <= 1 for limit in self._limits):
            raise UsageError("its model's scores lie between 0 and 1. Give limits in that range.")
        return file

    def _is_one_file(self) -> bool:
        if neural.HUB_MODEL.fullmatch(self.model):
            return False
        access.require("SOURCES", self.model)
        return self.model.endswith((".bin", ".ftz")) or storage.stat(self.model) is not None

    def writes(self) -> list[str]:
        return ["score", "label"]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        """Gives the score of `label`. Without one, it gives the likeliest label of several."""
        assert file
        texts = [text.decode() for text in batch[TEXT].to_pylist()]
        labels = neural.head_of(file).labels if file.listed else []
        if labels:
            rows = neural.scores(file, texts).tolist()
            found = [dict(zip(labels, row, strict=True)) for row in rows]
        else:
            found = fasttext.scores(file, texts)
        if self.label or len(labels) == 1:
            wanted = self.label.removeprefix(LABEL) if self.label else labels[0]
            return {"score": [own.get(wanted, 0.0) for own in found], "label": pa.nulls(len(texts))}
        best = [max(own, key=own.__getitem__, default="") for own in found]
        scores = [own.get(label, 0.0) for own, label in zip(found, best, strict=True)]
        return {"score": scores, "label": best}

    def gives(self) -> AttributeTypes:
        name = self._attribute
        return (
            {name: None, f"{name}_score": float} if self._as and not self.label else {name: float}
        )

    def attributes_in(self, measures: DocumentBatch) -> Mapping[str, pa.Array]:
        name, labels = self._attribute, measures["label"]
        if labels.null_count == len(labels):
            return {name: measures["score"]}
        return {name: labels, f"{name}_score": measures["score"]}

    def attribute_of(self, rule: Rule) -> str:
        return self._attribute

    def limit_of(self, rule: Rule) -> float | None:
        is_usual = rule.op == ">=" and not (self._as or self._limits)
        return _USUAL_MIN_SCORE if is_usual else super().limit_of(rule)


def _is_stored(url: str) -> bool:
    return not urls.is_web(url) and bool(storage.stat(url) or storage.stat(f"{url}/config.json"))


# A class statement cannot have a field named `as`.
_AS = Field(None, description="The attribute to write. With it and no limit, nothing is dropped.")
Classify: type[Step] = create_model(  # type: ignore[call-overload]
    "Classify",
    __base__=ClassifyBase,
    __doc__="Scores or labels documents with a classifier, and keeps those within its limits.",
    __module__=__name__,
    **{"as": (AttributeName | None, _AS)},
)
