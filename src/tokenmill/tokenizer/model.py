"""Defines `Tokenizer`, which is a tokenizer.json together with the roles of its special tokens."""

import json
import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import get_args

from tokenmill import storage
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.roles import ROLES, Framing, SpecialTokens, with_added_tokens
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError, UsageError
from tokenmill.storage import urls
from tokenmill.tokenizer.spec import spec_of


@dataclass(frozen=True)
class Tokenizer:
    """Encodes and decodes as a build does, so the spelling of a special token is ordinary text.

    Get one from `train_tokenizer` or `load_tokenizer`.

    Attributes:
        file: The bytes of its tokenizer.json.
        special_tokens: The ids and spellings of its special tokens.
        model_max_length: The context length to write into tokenizer_config.json, if any.
        original_sha256: The hash of the file that was loaded, if that had to be changed.
        chat_templates: Its Jinja template under "default", and any for tools under "tool_use".
    """

    file: bytes = field(repr=False)
    special_tokens: SpecialTokens
    model_max_length: int | None = None
    original_sha256: str | None = None
    chat_templates: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        lookup = with_added_tokens(self.special_tokens, self.file)
        object.__setattr__(self, "special_tokens", lookup)

    @property
    def sha256(self) -> str:
        """The hash of its tokenizer.json, which `open_dataset` can be told to expect."""
        return sha256(self.file)

    @property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return spec_of(self.file).vocab_size

    def id(self, role: str) -> int:
        """Returns a special token's id, given its role, such as "eos", or a spelling."""
        return self.special_tokens.id(role)

    def spelling(self, role: str) -> str:
        """Returns a special token's text, given its role, such as "eos", or a spelling."""
        return self.special_tokens.spelling(role)

    def encode(self, text: str, framing: Framing = "none") -> list[int]:
        """Returns the ids of a text.

        Args:
            text: One string. If it encodes to a special token's id, InputError is raised.
            framing: The special tokens to put around it: "none", "eos", "bos" or "bos+eos".
        """
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string, not {type(text).__name__}.")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise UsageError(f"Cannot encode {quoted(text)}: it has a lone surrogate. Remove that.")
        if framing not in get_args(Framing):
            raise UsageError(
                f"The framing must be one of {listed(get_args(Framing))}. It is {framing!r}."
            )
        before, after = self.special_tokens.frame(framing)
        ids = spec_of(self.file).encode_one(text)
        if found := reserved_ids(self).keys() & ids:
            raise InputError(f"Cannot encode {quoted(text)}: {reserved_id_cause(self, min(found))}")
        return [*before, *ids, *after]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Returns the text of some ids.

        Args:
            ids: The ids, such as a list or one row of an array.
            skip_special_tokens: Whether to leave special tokens out rather than spell them.
        """
        numbers = list(map(operator.index, ids))
        if numbers and not 0 <= min(numbers) <= max(numbers) < self.vocab_size:
            raise UsageError(
                f"Cannot decode ids outside 0 to {self.vocab_size - 1:,}. Leave out any masked "
                "targets, and check that this is the tokenizer that gave the ids."
            )
        return str(spec_of(self.file).reference.decode(numbers, skip_special_tokens))

    def save(self, folder: urls.Location) -> None:
        """Writes the tokenizer's files, which `load_tokenizer` and `AutoTokenizer` can load.

        Args:
            folder: A local folder or an s3:// URL. A tokenizer that is already there is replaced.
        """
        folder = urls.absolute(folder)
        roles_url = urls.join(folder, "special_tokens_map.json")
        if storage.stat(roles_url):  # An earlier tokenizer's roles would overrule the new config.
            roles = {f"{role}_token": text for role, text in self.special_tokens.spellings.items()}
            storage.write(roles_url, json.dumps(roles, indent=2).encode() + b"\n")
        added_url = urls.join(folder, "added_tokens.json")
        if storage.stat(added_url):  # Its tokens would be added to the new tokenizer.
            storage.write(added_url, b"{}\n")
        for name in ("chat_template.jinja", "additional_chat_templates/tool_use.jinja"):
            if storage.stat(urls.join(folder, name)):  # It would overrule the new config.
                storage.remove(urls.join(folder, name))
        storage.write(urls.join(folder, "tokenizer_config.json"), config_file(self))
        storage.write(urls.join(folder, "tokenizer.json"), self.file)


def config_file(tokenizer: Tokenizer) -> bytes:
    """Returns tokenizer_config.json, in which a missing role is null so that nobody guesses it."""
    config: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.special_tokens.spellings.get(role) for role in ROLES},
    }
    if tokenizer.model_max_length:
        config["model_max_length"] = tokenizer.model_max_length
    if templates := tokenizer.chat_templates:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        config["chat_template"] = templates["default"] if [*templates] == ["default"] else named
    return json.dumps(config, indent=2).encode() + b"\n"


def published_tokenizer(manifest: Manifest, file: bytes, config: bytes) -> Tokenizer:
    """Returns a version's tokenizer, given its two files."""
    settings = json.loads(config)
    named = settings.get("chat_template", [])
    templates = (
        {"default": named}
        if isinstance(named, str)
        else {entry["name"]: entry["template"] for entry in named}
    )
    length, original = settings.get("model_max_length"), manifest.tokenizer_original_sha256
    return Tokenizer(file, manifest.roles, length, original, templates)


def dedicated_unk_id(tokenizer: Tokenizer) -> int | None:
    """Returns the id for unknown text, or None if there is none or it has another role too."""
    unk = spec_of(tokenizer.file).unk
    roles = [role for role, number in tokenizer.special_tokens.ids.items() if number == unk]
    return unk if roles in ([], ["unk"]) else None


def reserved_ids(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the ids that no document may hold, with their spellings."""
    unk = dedicated_unk_id(tokenizer)
    return {
        number: text for text, number in spec_of(tokenizer.file).special.items() if number != unk
    }


def reserved_id_cause(tokenizer: Tokenizer, number: int) -> str:
    """Says why a text that encodes to a reserved id is a bad record.

    The wording is stored with the rejects and hashed into versions, so it must not change.
    """
    return (
        f"its text encodes to the special token {quoted(reserved_ids(tokenizer)[number])} "
        f"(id {number}). Remove that text, or use a tokenizer that cannot spell the token."
    )
