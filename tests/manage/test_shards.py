"""The scan reads a shard in pieces, and finds a wrong token wherever it lies among them."""

import hashlib
import json

import numpy as np
import pytest

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill.dataset.details import encode_index
from tokenmill.manage.verify import ExpectedShard, scan_shard

BOS, EOS, MASK, ORDINARY = 2, 3, 4, 100
PIECE = 2048  # A piece has this many tokens, of two bytes each.
# Document 1 ends exactly where the first piece does. Document 3 runs across the second edge, and
# document 4 lies well inside the third piece.
LENGTHS = [1000, 1048, 1500, 1000, 500, 1200]
STARTS = [0, 1000, 2048, 3548, 4548, 5048]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr("tokenmill.manage.verify._READ_BYTES", 2 * PIECE)


@pytest.fixture
def problems(tmp_path, small_tokenizer):
    """Scans a shard with some tokens replaced. Its hashes are right, so only its ids can fail."""

    def scan(planted):
        tokens = np.concatenate([[BOS, *[ORDINARY] * (n - 2), EOS] for n in LENGTHS]).astype("<u2")
        for position, token in planted.items():
            tokens[position] = token
        files = {"a.bin": tokens.tobytes(), "a.idx": encode_index(np.array(LENGTHS), 2)}
        folder = write(tmp_path, files)
        hashes = [hashlib.sha256(content).hexdigest() for content in files.values()]
        expected = ExpectedShard(*hashes, sum(LENGTHS), len(LENGTHS))
        tokenizer = tokenmill.load_tokenizer(small_tokenizer["load"])
        found = scan_shard(f"{folder}/a.bin", f"{folder}/a.idx", expected, tokenizer, "bos+eos")
        return list(found.problems.values())

    return scan


def test_a_shard_with_the_right_framing_passes(problems):
    assert problems({}) == []


@pytest.mark.parametrize(
    ("position", "document", "rule"),
    [
        pytest.param(PIECE - 1, 1, "end with eos (id 3)", id="before an edge"),
        pytest.param(PIECE, 2, "start with bos (id 2)", id="after an edge"),
        pytest.param(STARTS[4] - 1, 3, "end with eos (id 3)", id="begun in an earlier piece"),
        pytest.param(STARTS[4], 4, "start with bos (id 2)", id="inside a later piece"),
        pytest.param(sum(LENGTHS) - 1, 5, "end with eos (id 3)", id="in the short last piece"),
    ],
)
def test_wrong_framing_is_found_in_any_piece(problems, position, document, rule):
    wanted = f"has a document, number {document}, that does not {rule}"
    assert problems({position: ORDINARY}) == [wanted]


@pytest.mark.parametrize(("token", "role"), [(BOS, "bos"), (EOS, "eos"), (MASK, "mask")])
@pytest.mark.parametrize(
    ("position", "document"),
    [
        pytest.param(2 * PIECE - 1, 3, id="before an edge"),
        pytest.param(2 * PIECE, 3, id="after an edge"),
        pytest.param(STARTS[4] + 200, 4, id="inside a later piece"),
    ],
)
def test_a_stray_special_id_is_found_in_any_piece(problems, position, document, token, role):
    wanted = f'has the special token "<|tm7c41e9b05d:{role}|>" inside document {document}'
    assert problems({position: token}) == [wanted]


def test_the_statistics_count_the_tokens_of_every_piece(store, data):
    built = build(store, write(data, {"a.jsonl": jsonl(texts(300))}), framing="bos+eos")
    (shard,) = built.shards()
    assert shard["token_count"] > 2 * PIECE
    counts = json.loads(built.read(shard["statistics_path"]))["token_counts"]
    assert counts == np.bincount(np.concatenate(built.documents()), minlength=400).tolist()
