"""The three functions for scripts and notebooks."""

import copy
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill.deployments import embedded
from tokenmill.display import printable, redact
from tokenmill.errors import UsageError
from tokenmill.progress import ProgressDisplay
from tokenmill.recipe import Recipe
from tokenmill.recipe.files import load_recipe, validated
from tokenmill.storage import urls
from tokenmill.tokenizer.settings import TokenizerSettings

if TYPE_CHECKING:
    from tokenmill.corpus.texts import Texts
    from tokenmill.pipeline.build import BuildResult
    from tokenmill.tokenizer.model import Tokenizer

RecipeLike = Recipe | Mapping[str, Any] | urls.Location

_BATCH_BYTES = 4 << 20
_SHOWN_BYTES = 50_000


def build(
    recipe: RecipeLike,
    *,
    store: urls.Location | None = None,
    executor: str = "auto",
    workers: int | None = None,
    retrain: bool = False,
    refresh: bool = False,
    allow_shrink: bool = False,
    allow_restore: bool = False,
    repair: bool = False,
) -> "BuildResult":
    """Runs the build-dataset flow, on the configured Prefect server or an embedded one.

    `recipe` is a file's path or URL, a mapping or a `Recipe`. The other arguments are the flags of
    `tokenmill build`. In a notebook it shows progress bars and a summary, and not Prefect's log.
    """
    run: Callable[[ProgressDisplay | None], BuildResult] = partial(
        run_flow,
        "build_dataset",
        load_recipe(recipe),
        store=os.fspath(store) if store else None,
        executor=executor,
        workers=workers,
        retrain=retrain,
        refresh=refresh,
        allow_shrink=allow_shrink,
        allow_restore=allow_restore,
        repair=repair,
    )
    if not _is_in_notebook():
        return run(None)
    from tokenmill.web.notebook import NotebookDisplay

    display = NotebookDisplay()
    with embedded.without_prefect_log():
        result = run(display)
    display.show_result(result)
    return result


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def run_flow(
    name: str,
    recipe: Recipe,
    display: ProgressDisplay | None,
    locations: Sequence[str] = (),
    **parameters: Any,
) -> Any:
    """Runs a flow of `tokenmill.flows.build`. The server starts while Prefect is imported."""
    from tokenmill.pipeline.compiling import compiling_ahead

    with compiling_ahead(recipe):
        embedded.start_if_needed()
        return _call_flow(name, recipe, display, locations, parameters)


def _call_flow(
    name: str,
    recipe: Recipe,
    display: ProgressDisplay | None,
    locations: Sequence[str],
    parameters: dict[str, Any],
) -> Any:
    from tokenmill.flows import build as flows
    from tokenmill.tasks.outcome import not_recorded
    from tokenmill.tasks.parameters import LocalCaller, local_caller

    caller = LocalCaller(recipe, display, locations, finished=[])
    token = local_caller.set(caller)
    try:
        with embedded.prefect_api():
            flow = copy.copy(getattr(flows, name))  # `with_options` would make its schema again.
            flow.flow_run_name = f"{recipe.name} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
            return flow(_as_parameter(recipe), **parameters)
    except Exception as error:
        if not caller.finished:
            raise
        (result,) = caller.finished
        result.warnings.append(not_recorded("the end of the run", error))
        return result
    finally:
        local_caller.reset(token)


def _as_parameter(recipe: Recipe) -> Any:
    """Returns the recipe as the UI shows it: without secrets, and only its name if it is long."""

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
    from tokenmill.tokenizer.training import train
    from tokenmill.tokenizer.validation import check_tokenizer
    from tokenmill.web.warnings import too_few_tokens

    if isinstance(texts, str | bytes):
        raise UsageError("train_tokenizer takes an iterable of strings. Put this one in a list.")
    outer = {name: value for name, value in settings.items() if name in _BESIDE_TRAIN}
    inner = {name: value for name, value in settings.items() if name not in outer}
    checked = validated(TokenizerSettings, outer | {"train": inner}, "train_tokenizer")
    max_bytes = checked.training.sample_bytes if "sample_bytes" in inner else None
    tokenizer = train(_text_batches(texts, max_bytes), checked)
    check_tokenizer(tokenizer, checked, "none")
    if tokenizer.vocab_size < checked.training.vocab_size:
        warnings.warn(
            too_few_tokens(tokenizer.vocab_size, checked.training.vocab_size), stacklevel=2
        )
    return tokenizer


_BESIDE_TRAIN = TokenizerSettings.model_fields.keys() - {"train", "load"}


def _text_batches(texts: Iterable[Any], max_bytes: int | None) -> Iterator["Texts"]:
    from tokenmill.corpus.texts import texts_of

    def strings() -> Iterator[Any]:
        for item in texts:
            is_batch = isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping)
            yield from item if is_batch else [item]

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
        if max_bytes and total >= max_bytes:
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
    from tokenmill.tokenizer.load import load
    from tokenmill.tokenizer.load.files import tokenizer_files
    from tokenmill.tokenizer.validation import check_tokenizer

    checked = validated(TokenizerSettings, settings | {"load": where}, "load_tokenizer")
    if checked.extend:
        raise UsageError("extend needs a corpus. Put it in a recipe, and run train-tokenizer.")
    tokenizer, doubts = load(tokenizer_files(checked), checked)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    check_tokenizer(tokenizer, checked, "none")
    return tokenizer
