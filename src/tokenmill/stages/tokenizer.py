"""The end of train: checks the tokenizer against the recipe, and settles its chat template."""

import dataclasses
from typing import NamedTuple

from tokenmill import storage
from tokenmill.display import redact
from tokenmill.errors import InputError
from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest
from tokenmill.recipe import Recipe, TokenizerSettings
from tokenmill.stages.keeping import tokenizer_key
from tokenmill.stages.rendering import Rendering, plan_rendering
from tokenmill.stages.train import TokenizerRef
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
    settings: TokenizerSettings  # These have the special tokens of earlier versions too.
    key: str
    renderings: list[Rendering | None]  # There is one for each source.
    is_for_other_documents: bool = False  # It was trained for a corpus of which nothing is left.


def prepare_tokenizer(
    recipe: Recipe,
    settings: TokenizerSettings,
    ref: TokenizerRef,
    tokenizer: Tokenizer,
    own_templates: ChatTemplates,
) -> BuildTokenizer:
    """`own_templates` are those of the model that is loaded, as far as they are known."""
    templates = _chat_templates(recipe, own_templates)
    tokenizer = dataclasses.replace(
        tokenizer, model_max_length=settings.model_max_length, chat_templates=templates
    )
    check_tokenizer(tokenizer, settings, recipe.framing)
    renderings = [plan_rendering(source, tokenizer) for source in recipe.sources]
    return BuildTokenizer(tokenizer, ref, settings, tokenizer_key(settings), renderings)


def _chat_templates(recipe: Recipe, own: ChatTemplates) -> ChatTemplates:
    chats, settings = recipe.chats(), recipe.tokenizer
    if not chats:
        return own
    if not settings.load or all(chat.template for chat in chats):
        return template_named_by(chats[0])
    own = own or templates_in(tokenizer_files(settings), settings.load)
    if chats[0].template:
        named = template_named_by(chats[0])
        if own not in ({}, named):
            raise InputError(
                "A tokenizer has one chat template. Some sources name one, and others would take "
                f"that of {redact(settings.load)}. Set the same chat.template on every source of "
                "chats, or on none."
            )
        return named
    if "default" not in own:
        raise InputError(
            f"The recipe has chats, and the tokenizer {redact(settings.load)} has no chat "
            "template. Set chat.template to a Jinja file, or to chatml."
        )
    return own


def kept_templates(store: Store, settings: TokenizerSettings, manifest: Manifest) -> ChatTemplates:
    """Returns what a version took from a remote tokenizer, so that it outlasts a change there."""
    is_remote = settings.load and (settings.hub_model or not urls.is_local(settings.load))
    sources = manifest.recipe["sources"]
    if not is_remote or any("template" in source.get("chat", {}) for source in sources):
        return {}
    url = store.url_of(in_dataset(manifest.name, manifest.tokenizer_config_path))
    config = storage.read_if_present(url)
    if config is None or sha256(config) != manifest.tokenizer_config_sha256:
        return {}
    return templates_in({CONFIG: config}, url)
