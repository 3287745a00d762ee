"""Holds the alphabet that byte-level BPE tokenizers share."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]

# A vocabulary spells each byte as a visible letter. These are in the order of their ids.
LETTERS = {byte: chr(byte) for byte in _VISIBLE}
LETTERS |= {byte: chr(0x100 + number) for number, byte in enumerate(_HIDDEN)}
_BYTES = {letter: byte for byte, letter in LETTERS.items()}

# No other byte occurs in UTF-8, so a vocabulary that lacks those, as Pythia's does, loses nothing.
BYTES_OF_UTF8 = (*range(0xC0), *range(0xC2, 0xF5))


def token_bytes(token: str) -> bytes | None:
    """Returns the bytes that a token stands for, or None if it is not spelled in this alphabet."""
    if not set(token) <= _BYTES.keys():
        return None
    return bytes(_BYTES[letter] for letter in token)
