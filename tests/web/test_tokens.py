"""Tokens are shown with their spaces, and parts of characters as bytes."""

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from tokenmill.dataset.roles import SpecialTokens
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.web.figures import decode_tokens, token_labels

# In both vocabularies, ids 2 to 4 are the bytes of 東, and 5 to 7 those of U+FFFD.
BYTE_LEVEL = ["a", "Ġthe", "æ", "Ŀ", "±", "ï", "¿", "½", "Ċ"]
BYTE_FALLBACK = ["a", "▁the", *(f"<0x{byte:02X}>" for byte in "東\ufffd\n".encode())]


@pytest.fixture(params=["byte level", "byte fallback"])
def tokenizer(request):
    fallback = request.param == "byte fallback"
    vocabulary = {token: at for at, token in enumerate(BYTE_FALLBACK if fallback else BYTE_LEVEL)}
    made = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=fallback))
    if fallback:
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return Tokenizer(made.to_str().encode(), SpecialTokens({}, {}))


def test_a_label_shows_spaces_newlines_and_bytes(tokenizer):
    assert token_labels(tokenizer, [0, 1, 2, 8]) == ["a", "␣the", r"\xe6", r"\n"]


@pytest.mark.parametrize(
    ("ids", "shown"),
    [
        ([0, 1, 2, 3, 4, 1], ["a", " the", "東", " the"]),
        ([3, 4, 1, 2, 3], [r"\x9d", r"\xb1", " the", r"\xe6\x9d"]),
        ([5, 6, 7, 0], ["\ufffd", "a"]),
    ],
)
def test_only_a_character_that_is_cut_is_shown_as_bytes(tokenizer, ids, shown):
    assert [token.text for token in decode_tokens(tokenizer, ids)] == shown
