"""Joins the added tokens of a tokenizer.json with those that its other files name."""

import unicodedata
from typing import Any

from tokenmill.dataset.roles import added_token_ids
from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.tokenizer.load.classes import TokenizerClass
from tokenmill.tokenizer.load.files import (
    CONFIG,
    FILE,
    SideFiles,
    TokenDescription,
    in_order_of_adding,
)
from tokenmill.tokenizer.spec import TokenizerSpec

_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "KHMER", "LAO", "MYANMAR", "THAI", "TIBETAN")


def could_split_a_word(token: str) -> bool:
    """Says whether a token starts or ends as a word does, in a script that has spaces."""
    return any(
        edge.isalnum() and not unicodedata.name(edge, "").startswith(_WITHOUT_SPACES)
        for edge in (token[0], token[-1])
    )


class AddedTokens:
    """A tokenizer's added tokens, which begin as those of its file and can be extended.

    Attributes:
        entries: Each token as a tokenizer.json lists it, by its spelling.
    """

    def __init__(self, file: bytes, spec: TokenizerSpec, where: str) -> None:
        self._spec, self._where = spec, where
        self.entries: dict[str, dict[str, Any]] = {
            token["content"]: dict(token) for token in spec.json["added_tokens"]
        }
        self._next_id = spec.vocab_size
        for token, number in added_token_ids(file).items():
            if token in self:
                self._require_id(token, number, FILE)

    def __contains__(self, token: str) -> bool:
        return token in self.entries or token in self._spec.vocabulary

    def add_from(
        self, side: SideFiles, named: dict[str, str | None], chosen: TokenizerClass | None
    ) -> None:
        """Adds the tokens that `AutoTokenizer` adds, with the ids that it gives them."""
        keyed = in_order_of_adding(named)
        extra = list(chosen.extra if chosen and side.extra is None else side.extra or ())
        numbered = {token.content for token in side.numbered.values()}
        # Without a class, a token that a new config leaves out stays as the file has it.
        marks_any = chosen is not None or side.numbered_in != CONFIG
        for number, token in sorted(side.numbered.items()):
            self._add_numbered(token, number, side.numbered_in, has_class=chosen is not None)
        for text in [*keyed, *extra]:
            if text not in self.entries:
                is_special = not self._spec.is_ordinary(text)
            elif text in keyed:
                is_special = marks_any or text in numbered
            else:
                is_special = bool(chosen and chosen.marks_extra)
            if is_special:
                self._require_room(text)
                self.mark_special(text)

    def mark_special(self, token: str) -> None:
        """Makes a token special. One that the tokenizer lacks gets the next free id."""
        if token not in self.entries:
            self._put(TokenDescription(token, special=True))
        self.entries[token]["special"] = True

    def add_ordinary(self, tokens: list[str]) -> None:
        """Adds the recipe's `added_tokens`. One that the vocabulary has keeps its id."""
        for token in tokens:
            is_other_bytes = (
                self._spec.byte_level and not token.isascii() and token in self._spec.vocabulary
            )
            if self.entries.get(token, {"special": is_other_bytes})["special"]:
                raise InputError(
                    f"The tokenizer already uses the spelling {quoted(token)} for something else. "
                    "Remove it from tokenizer.added_tokens."
                )
            if token not in self.entries:
                self._put(TokenDescription(token, normalized=False))
            self.entries[token]["single_word"] |= could_split_a_word(token)

    def _add_numbered(
        self, token: TokenDescription, number: int, file_name: str, has_class: bool
    ) -> None:
        self._require_room(token.content)
        self._require_id(token.content, number, file_name)
        if known := self.entries.get(token.content):
            # Only a config overrules the file, and only a class makes a special token plain. No
            # other flag of a special token changes an id.
            stays_special = known["special"] and (token.special or not has_class)
            if file_name == CONFIG and not stays_special:
                self._put(token)
        elif not (token.special and self._spec.is_ordinary(token.content)):
            self._put(token)

    def _id_for(self, token: str) -> int:
        if token in self.entries:
            return int(self.entries[token]["id"])
        return self._spec.vocabulary.get(token, self._next_id)

    def _put(self, token: TokenDescription) -> None:
        number = self._id_for(token.content)
        self.entries[token.content] = token.entry(number)
        self._next_id = max(self._next_id, number + 1)

    def _require_id(self, token: str, number: int, file_name: str) -> None:
        if (found := self._id_for(token)) != number:
            raise InputError(
                f"The {file_name} of {self._where} gives the token {quoted(token)} the id "
                f"{number}, but `tokenizers` and AutoTokenizer give it {found}, since they number "
                "added tokens without holes and never move a token. Correct the id, or list a "
                "token for each id that is left out."
            )

    def _require_room(self, token: str) -> None:
        if token not in self and self._spec.unassigned_ids.any():
            raise InputError(
                f"The config files of {self._where} add the token {quoted(token)} to a vocabulary "
                "with a hole in its ids, so AutoTokenizer may give it the id of another token. "
                f"Put it into the vocabulary in {FILE}."
            )
