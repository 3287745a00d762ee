"""The end of train: checks the tokenizer against the recipe, and settles its chat template."""

import dataclasses
from typing import NamedTuple

from tokenmill import storage
from tokenmill.display import redact
from tokenmill.errors import InputError
from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest
from tokenmill.recipe import Recipe
from tokenmill.stages.rendering import Rendering, plan_rendering
from tokenmill.stages.train import TokenizerRef, tokenizer_key
from tokenmill.storage import urls
from tokenmill.store.store import Store, in_dataset
from tokenmill.tokenizer.chat_templates import ChatTemplates, template_named_by, templates_in
from tokenmill.tokenizer.files import CONFIG, tokenizer_files
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.validation import check_tokenizer


class BuildTokenizer(NamedTuple):
    """The tokenizer that a build uses."""

    tokenizer: Tokenizer
    ref: TokenizerRef
    key: str
    renderings: list[Rendering | None]  # There is one for each source.


def prepare_tokenizer(
    store: Store,
    recipe: Recipe,
    ref: TokenizerRef,
    tokenizer: Tokenizer,
    kept_from: Manifest | None,
) -> BuildTokenizer:
    """`kept_from` is the version whose tokenizer this is, if the build keeps one."""
    settings = recipe.tokenizer_settings()
    templates = _chat_templates(store, recipe, kept_from) if recipe.chats() else {}
    tokenizer = dataclasses.replace(
        tokenizer, model_max_length=settings.model_max_length, chat_templates=templates
    )
    check_tokenizer(tokenizer, settings, recipe.framing)
    renderings = [plan_rendering(source, tokenizer) for source in recipe.sources]
    return BuildTokenizer(tokenizer, ref, tokenizer_key(settings), renderings)


def _chat_templates(store: Store, recipe: Recipe, kept_from: Manifest | None) -> ChatTemplates:
    chat, settings = recipe.chats()[0], recipe.tokenizer
    if chat.template or not settings.load:
        return template_named_by(chat)
    is_remote = settings.hub_model or not urls.is_local(settings.load)
    found = _published_own_templates(store, kept_from) if kept_from and is_remote else {}
    found = found or templates_in(tokenizer_files(settings), settings.load)
    if "default" not in found:
        raise InputError(
            f"The recipe has chats, and the tokenizer {redact(settings.load)} has no chat "
            "template. Set chat.template to a Jinja file, or to chatml."
        )
    return found


def _published_own_templates(store: Store, manifest: Manifest) -> ChatTemplates:
    """Returns what a version took from its tokenizer, so that it outlasts a change on the Hub."""
    if any("template" in source.get("chat", {}) for source in manifest.recipe["sources"]):
        return {}
    url = store.url_of(in_dataset(manifest.name, manifest.tokenizer_config_path))
    config = storage.read_if_present(url)
    if config is None or sha256(config) != manifest.tokenizer_config_sha256:
        return {}
    return templates_in({CONFIG: config}, url)
