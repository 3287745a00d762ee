"""An index is read as it was written, or refused with a clear error."""

import contextlib

import numpy as np
import pytest

from support.fuzzing import damaged
from tokenmill import DatasetError
from tokenmill.dataset.details import decode_index, encode_index

LENGTHS = np.array([3, 1, 70_000])


@pytest.mark.parametrize("token_size", [2, 4])
def test_an_intact_index_gives_the_offsets_of_its_documents(token_size):
    offsets = decode_index(encode_index(LENGTHS, token_size), token_size, "")
    assert offsets.tolist() == [0, 3, 4, 70_004]


def test_a_damaged_index_is_refused_or_keeps_the_starts_of_its_documents(fuzz):
    """Only the last length can change unnoticed, and the manifest's token count catches that."""
    original = encode_index(LENGTHS, 2)

    @fuzz
    def _(data):
        content = damaged(data, original)
        with contextlib.suppress(DatasetError):
            starts = decode_index(content, 2, "")[:-1].tolist()
            byte_offsets = np.frombuffer(content, "<i8", 3, 46)
            assert starts == (byte_offsets // 2).tolist() == [0, 3, 4]
