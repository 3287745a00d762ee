"""Holds the alphabet that byte-level BPE tokenizers share, and their patterns for words."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]

# A vocabulary spells each byte as a visible letter. These are in the order of their ids.
LETTERS = {byte: chr(byte) for byte in _VISIBLE}
LETTERS |= {byte: chr(0x100 + number) for number, byte in enumerate(_HIDDEN)}
_BYTES = {letter: byte for byte, letter in LETTERS.items()}

GPT4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = GPT4_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")


def token_bytes(token: str) -> bytes | None:
    """Returns the bytes that a token stands for, or None if it is not spelled in this alphabet."""
    if not set(token) <= _BYTES.keys():
        return None
    return bytes(_BYTES[letter] for letter in token)
