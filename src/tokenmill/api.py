"""The three functions for scripts and notebooks."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tokenmill.display import printable, redact
from tokenmill.errors import UsageError
from tokenmill.recipe import Recipe, TokenizerSettings, load_recipe, validated
from tokenmill.service import embedded
from tokenmill.storage import urls

if TYPE_CHECKING:
    from tokenmill.documents.texts import Texts
    from tokenmill.stages.result import BuildResult
    from tokenmill.tasks.meter import Display
    from tokenmill.tokenizer.model import Tokenizer

RecipeLike = Recipe | Mapping[str, Any] | urls.Location

_BATCH_BYTES = 4 << 20
_SHOWN_BYTES = 50_000


def build(
    recipe: RecipeLike,
    *,
    store: urls.Location | None = None,
    executor: str = "threads",
    workers: int | None = None,
    retrain: bool = False,
    refresh: bool = False,
    allow_shrink: bool = False,
    repair: bool = False,
) -> "BuildResult":
    """Runs the build-dataset flow, on the configured Prefect server or an embedded one.

    Threads are the default, since processes need the calling script to guard its `__main__`.
    """
    switches = {
        "retrain": retrain,
        "refresh": refresh,
        "allow_shrink": allow_shrink,
        "repair": repair,
    }
    options = {"store": store and os.fspath(store), "executor": executor, "workers": workers}
    result: BuildResult = run_flow(
        "build_dataset", load_recipe(recipe), None, **options, **switches
    )
    return result


def run_flow(name: str, recipe: Recipe, display: "Display | None", **parameters: Any) -> Any:
    embedded.start_if_needed()
    from tokenmill.flows import build as flows
    from tokenmill.tasks.runs import Caller, caller

    token = caller.set(Caller(recipe, display))
    try:
        with embedded.prefect_api():
            return getattr(flows, name)(_shown(recipe), **parameters)
    finally:
        caller.reset(token)


def _shown(recipe: Recipe) -> Any:
    """The recipe as the run's parameter, for people to read."""

    def redacted(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: redacted(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(redacted, value))
        return printable(redact(value)) if isinstance(value, str) else value

    fields = redacted(recipe.model_dump(exclude_defaults=True))
    return fields if len(json.dumps(fields)) < _SHOWN_BYTES else {"name": recipe.name}


def train_tokenizer(texts: Iterable[str | Iterable[str]], **settings: Any) -> "Tokenizer":
    """Trains byte-level BPE on strings, or on batches of them.

    The settings are those of a recipe's `tokenizer` and `tokenizer.train`. An iterable cannot be
    sampled evenly, so all of it is read unless `sample_bytes` says where to stop.
    """
    from tokenmill.report.warnings import too_few_tokens
    from tokenmill.tokenizer.training import train
    from tokenmill.tokenizer.validation import check_tokenizer

    if isinstance(texts, str | bytes):
        raise UsageError("train_tokenizer takes an iterable of strings. Put this one in a list.")
    outer = {name: value for name, value in settings.items() if name in _BESIDE_TRAIN}
    inner = {name: value for name, value in settings.items() if name not in outer}
    checked = validated(TokenizerSettings, outer | {"train": inner}, "train_tokenizer")
    most = checked.training.sample_bytes if "sample_bytes" in inner else None
    tokenizer = train(_batches(texts, most), checked)
    check_tokenizer(tokenizer, checked, "none")
    if tokenizer.vocab_size < checked.training.vocab_size:
        warnings.warn(
            too_few_tokens(tokenizer.vocab_size, checked.training.vocab_size), stacklevel=2
        )
    return tokenizer


_BESIDE_TRAIN = TokenizerSettings.model_fields.keys() - {"train", "load"}


def _batches(texts: Iterable[Any], most: int | None) -> Iterator["Texts"]:
    from tokenmill.documents.texts import texts_of

    def strings() -> Iterator[Any]:
        for item in texts:
            batch = isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping)
            yield from item if batch else [item]

    held: list[bytes] = []
    total = flushed = 0
    for number, text in enumerate(strings()):
        if not isinstance(text, str):
            raise UsageError(
                f"train_tokenizer takes strings, but text {number:,} is {type(text).__name__}."
            )
        try:
            held.append(text.encode())
        except UnicodeEncodeError:
            raise UsageError(
                f"Text {number:,} holds a lone surrogate. Remove or replace it."
            ) from None
        total += len(held[-1])
        if most and total >= most:
            break
        if total - flushed >= _BATCH_BYTES:
            yield texts_of(held)
            held, flushed = [], total
    if not total:
        raise UsageError("train_tokenizer was given no text.")
    yield texts_of(held)


def load_tokenizer(where: urls.Location, **settings: Any) -> "Tokenizer":
    """Loads a tokenizer.json, its folder, a URL, a Hub model or a dataset's tokenizer.

    The settings are those of a recipe's `tokenizer`, such as `special_tokens` and `expect`.
    """
    from tokenmill.tokenizer.files import tokenizer_files
    from tokenmill.tokenizer.loading import load
    from tokenmill.tokenizer.validation import check_tokenizer

    checked = validated(TokenizerSettings, settings | {"load": where}, "load_tokenizer")
    tokenizer = load(tokenizer_files(checked), checked)
    check_tokenizer(tokenizer, checked, "none")
    return tokenizer
