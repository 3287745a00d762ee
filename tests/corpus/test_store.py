"""A blob is checked against its hash whenever it is read."""

import pytest

from support.building import flip
from tokenmill.corpus.store import Store
from tokenmill.dataset.hashing import sha256
from tokenmill.errors import RestartBuild
from tokenmill.sources.raw import open_blob


@pytest.mark.parametrize("size", [100, 5 << 20], ids=["held in memory", "opened as a file"])
def test_a_damaged_blob_is_never_opened(any_store, size):
    store = Store(str(any_store))
    blob = store.put(b"a" * size, sha256)
    with open_blob(store, blob) as file:
        assert file.read() == b"a" * size
    flip(store.url_of(blob.path), size - 1)
    with pytest.raises(RestartBuild, match=blob.sha256):
        open_blob(store, blob)


def test_a_damaged_work_file_is_never_returned(store):
    own = Store(str(store))
    blob = own.put(b"a" * 100)
    assert own.get(blob) == b"a" * 100
    flip(own.url_of(blob.path))
    with pytest.raises(RestartBuild, match=blob.digest):
        own.get(blob)
