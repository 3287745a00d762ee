"""Compares a dataset's loaded tokenizer with what loading it gives now."""

from typing import Any

from msgspec import Struct

from tokenmill.display import redact
from tokenmill.errors import InputError, TokenmillError
from tokenmill.jobs.job import Job
from tokenmill.jobs.receipts import load_cached, run_and_cache
from tokenmill.jobs.runner import Runner
from tokenmill.recipe import TokenizerSettings
from tokenmill.stages.keeping import tokenizer_key
from tokenmill.stages.train import TokenizerRef
from tokenmill.storage import urls
from tokenmill.store.store import Store
from tokenmill.tokenizer.files import tokenizer_files
from tokenmill.tokenizer.loading import load
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of


class Review(Struct, frozen=True):
    warnings: list[str] = []
    templates: list[tuple[str, str]] = []  # These are the model's own, if it is still the same.


class ReviewTokenizerJob(Job[Review], frozen=True):
    """Compares a dataset's tokenizer with a remote one.

    Its receipt spares later builds the download, so they see no later change to a Hub model.
    """

    stage = "train"
    revision = 2
    unkeyed = ("settings",)  # A URL's signature may change, and `tokenizer_key` has the rest.

    settings: TokenizerSettings
    tokenizer_key: str
    ignore_class: bool
    tokenizer: TokenizerRef

    def run(self, store: Store) -> Review:
        files = tokenizer_files(self.settings)
        try:
            loaded = load(files, self.settings)
        except InputError as error:
            return Review([f"The dataset keeps a tokenizer that would now be refused. {error}"])
        if difference := _difference(self.tokenizer.open(store), loaded.tokenizer, self.settings):
            return Review([difference])
        return Review(loaded.warnings, list(loaded.tokenizer.chat_templates.items()))


def review_loaded(
    runner: Runner, settings: TokenizerSettings, ref: TokenizerRef, afresh: bool
) -> Review:
    """Checks that loading gives the build's tokenizer, which an earlier release may have misread.

    A difference from local files stops the build. A remote tokenizer may itself have changed,
    which a dataset must outlast, so a difference from that is among the warnings returned.
    """
    if not settings.load:
        return Review()
    if urls.is_local(settings.load) and not settings.hub_model:
        loaded = load(tokenizer_files(settings), settings)
        if difference := _difference(ref.open(runner.store), loaded.tokenizer, settings):
            raise InputError(difference)
        return Review(loaded.warnings, list(loaded.tokenizer.chat_templates.items()))
    job = ReviewTokenizerJob(settings, tokenizer_key(settings), settings.ignore_class, ref)
    runner.roots.add(job.receipt)
    cached = None if afresh else load_cached(runner.store, job.receipt, Review)
    try:
        return run_and_cache(job, runner.store) if cached is None else cached
    except TokenmillError as error:
        return Review([f"The dataset's tokenizer could not be compared with its origin. {error}"])


def _difference(kept: Tokenizer, loaded: Tokenizer, settings: TokenizerSettings) -> str | None:
    """Says how a dataset's tokenizer differs from one that was just loaded, if it does."""
    if kept.special_tokens.ids != loaded.special_tokens.ids:
        what = f"the roles {loaded.special_tokens.ids}, not {kept.special_tokens.ids}"
    elif kept.file != loaded.file and _unnumbered(kept, settings) != _unnumbered(loaded, settings):
        what = "other tokens or settings"
    else:
        return None
    return (
        f"The dataset keeps a tokenizer that is not the one at {redact(settings.load or '')}, "
        f"which has {what}. Either that has changed, or an earlier release misread it. Pass "
        "--retrain to take the new ids, or set tokenizer.load to the dataset to keep the old ones."
    )


def _unnumbered(tokenizer: Tokenizer, settings: TokenizerSettings) -> dict[str, Any]:
    """Leaves out the ids of the recipe's own tokens, which depend on when each was added."""
    own = {*settings.extra_special_tokens, *settings.added_tokens}
    content = spec_of(tokenizer.file).json
    added = {
        token["content"]: token | {"id": None} if token["content"] in own else token
        for token in content["added_tokens"]
    }
    return content | {"added_tokens": added}
