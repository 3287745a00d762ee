import hashlib
import random

from tokenmill.corpus import texts as hashes
from tokenmill.corpus.texts import texts_of


def test_the_kernel_gives_the_hashes_of_hashlib_at_every_length(monkeypatch):
    monkeypatch.setattr(hashes, "_WORTH_A_KERNEL", 1)
    rng = random.Random(0)
    documents = [rng.randbytes(size) for size in rng.sample(range(2200), 2200)]
    found = hashes.hash_prefixes(texts_of([b"before", *documents])[1:])
    wanted = b"".join(hashlib.sha256(document).digest()[:16] for document in documents)
    assert found.astype(">u8").tobytes() == wanted
