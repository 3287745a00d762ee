"""A manifest is read as it was written, or refused with a clear error."""

import contextlib
import json

import msgspec

from support.fuzzing import damaged, with_another_value
from tokenmill import DatasetError
from tokenmill.dataset.manifest import decode_manifest


def test_an_intact_manifest_is_accepted_with_all_of_its_fields(shared):
    for content in (shared.read("manifest.json"), json.dumps(shared.manifest).encode()):
        assert msgspec.to_builtins(decode_manifest(content, "")) == shared.manifest


def test_a_changed_manifest_is_refused_unless_it_means_the_same(fuzz, shared):
    original = shared.read("manifest.json")
    wanted = decode_manifest(original, "")

    @fuzz
    def _(data):
        for content in (
            damaged(data, original),
            json.dumps(with_another_value(data, shared.manifest)).encode(),
        ):
            with contextlib.suppress(DatasetError):
                assert decode_manifest(content, "") == wanted
