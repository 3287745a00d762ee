"""Finds a tokenizer's chat templates wherever `transformers` does, and chooses a dataset's."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill import storage
from tokenmill.chat.template import CHATML, chatml
from tokenmill.errors import InputError
from tokenmill.steps.chat import Chat
from tokenmill.storage import access
from tokenmill.tokenizer.files import CHAT_TEMPLATE, CONFIG, TOOL_TEMPLATE
from tokenmill.tokenizer.side_files import damaged_file_error, read_object

# Some models have a template named tool_use beside the default one, for chats that have tools.
ChatTemplates = dict[str, str]

_FILES = {"default": CHAT_TEMPLATE, "tool_use": TOOL_TEMPLATE}
_MOST_BYTES = 1 << 20


def templates_in(files: Mapping[str, bytes], where: str) -> ChatTemplates:
    """Returns the templates of a tokenizer's files. A file of their own overrules the config."""
    if found := {name: _text(files[file], file) for name, file in _FILES.items() if file in files}:
        return found
    listed: Any = read_object(files, CONFIG, where).get("chat_template") or {}
    try:
        if isinstance(listed, list):
            listed = {entry["name"]: entry["template"] for entry in listed}
        named = msgspec.convert(
            {"default": listed} if isinstance(listed, str) else listed, dict[str, str]
        )
    except (KeyError, TypeError, msgspec.ValidationError) as error:
        raise damaged_file_error(CONFIG, where, error) from None
    return {name: named[name] for name in _FILES if name in named}


def template_named_by(chat: Chat) -> ChatTemplates:
    """Returns the template that a source's `chat.template` gives."""
    if location := chat.template_file:
        access.require("SOURCES", location)
        data = storage.read_small(location, _MOST_BYTES, "chat template")
        return {"default": _text(data, location)}
    return {"default": chatml() if chat.template in (None, CHATML) else chat.template or ""}


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InputError(f"The chat template {name} is not UTF-8. Save it as UTF-8.") from None
