"""Decodes ids one at a time, so that a person can see where each token begins and ends."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenmill.tokenizer.bytelevel import LETTERS
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

_BYTE_OF_LETTER = {LETTERS[byte]: byte for byte in range(256)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class DecodedToken(NamedTuple):
    text: str
    special: bool
    trained: bool = True


def decode_masked(
    tokenizer: Tokenizer, ids: Sequence[int], mask: Sequence[bool]
) -> Iterator[DecodedToken]:
    """Does what `decode_tokens` does, and says which tokens are trained on."""
    for trained, run in itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        tokens = decode_tokens(tokenizer, [token for token, _ in run])
        yield from (token._replace(trained=trained) for token in tokens)


def decode_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[DecodedToken]:
    r"""Yields the text of each token. Tokens that share a character come out as one.

    A character of which `ids` holds only a part is shown as its bytes, as in `\xe6\x9d`.
    """
    spec = spec_of(tokenizer.file)
    special = {number: spelling for spelling, number in spec.special.items()}
    pieces = _token_bytes(spec, ids)
    previous: list[int] = []  # Some decoders give a token its space only after another token.
    for has_bytes, run in itertools.groupby(ids, pieces.__contains__):
        tokens = list(run)
        if has_bytes:
            texts = _whole_characters(pieces[token] for token in tokens)
            yield from (DecodedToken(text, False) for text in texts)
            previous = tokens[-1:]
            continue
        for token in tokens:
            if token in special:
                previous = []
                yield DecodedToken(special[token], True)
            else:
                text = spec.reference.decode([*previous, token])
                yield DecodedToken(text.removeprefix(spec.reference.decode(previous)), False)
                previous = [token]


def token_labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    r"""Spells each token by itself, with `␣` for a space and `\xe6` for part of a character."""
    spec = spec_of(tokenizer.file)
    pieces = _token_bytes(spec, ids)

    def text_of(token: int) -> str:
        if token in pieces:
            return pieces[token].decode(errors="surrogateescape")
        spelling: str = spec.reference.id_to_token(token) or ""
        return spelling if spelling in spec.special else spelling.replace("▁", " ")

    return ["".join(map(_visible, text_of(token))) for token in ids]


def _token_bytes(spec: TokenizerSpec, ids: Iterable[int]) -> dict[int, bytes]:
    """Returns the bytes of those tokens that the vocabulary spells as bytes and not as text."""
    added = {token["id"] for token in spec.json["added_tokens"]}
    found = {}
    for token in set(ids) - added:
        spelling = spec.reference.id_to_token(token) or ""
        if spec.model.get("byte_fallback") and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            found[token] = bytes.fromhex(byte[1])
        elif spec.byte_level and _BYTE_OF_LETTER.keys() >= set(spelling):
            found[token] = bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
    return found


def _whole_characters(pieces: Iterable[bytes]) -> Iterator[str]:
    """Yields the text of each piece, joined to the next ones while it ends inside a character."""
    decoder, text = codecs.getincrementaldecoder("utf-8")("backslashreplace"), ""
    for piece in pieces:
        text += decoder.decode(piece)
        if not decoder.getstate()[0]:
            yield text
            text = ""
    if text := text + decoder.decode(b"", final=True):
        yield text


def _visible(character: str) -> str:
    code = ord(character)
    if character == " ":
        return "␣"
    if 0xDC80 <= code <= 0xDCFF:  # This is how `surrogateescape` holds a byte.
        return f"\\x{code - 0xDC00:02x}"
    if 0x80 <= code <= 0xFF and not character.isprintable():  # Its repr would look like a byte.
        return f"\\u{code:04x}"
    return repr(character)[1:-1]
