"""The peers, the bare loop and our trainer: `python contenders.py NAME CORPUS ...` prints JSON."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.tokenizer.spec import LETTERS, token_bytes

CORES = len(os.sched_getaffinity(0))
VOCAB_SIZE = 32768
SPECIAL = "<|endoftext|>"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def files(corpus: str | Path) -> list[Path]:
    return sorted(Path(corpus).glob("*.parquet"))


def batches(paths: Iterable[Path]) -> Iterator[pa.Array]:
    for path in paths:
        for batch in pq.ParquetFile(path, pre_buffer=False).iter_batches(1000, columns=["text"]):
            yield batch[0]


def _trained(file: str) -> dict[str, Any]:
    merges = json.loads(file)["model"]["merges"]
    tokens = [(token_bytes(left + right) or b"").hex() for left, right in merges]
    return {"tokens": tokens, "file": hashlib.sha256(file.encode()).hexdigest()}


def train_tokenmill(corpus: str, pattern: str) -> dict[str, Any]:
    """The train stage's two steps, on a thread for each core."""
    from tokenmill.tokenizer.settings import TokenizerSettings
    from tokenmill.tokenizer.training import count_words, train_on_counts, untrained

    wanted = {"vocab_size": VOCAB_SIZE, "max_token_length": None, "split_pattern": pattern}
    settings = TokenizerSettings(train=wanted, special_tokens={"eos": SPECIAL})

    def count(part: int) -> Any:
        texts = batches(files(corpus)[part::CORES])
        sample = (batch.cast(pa.large_binary()) for batch in texts)
        return count_words(sample, untrained(settings.training))

    with ThreadPoolExecutor(CORES) as pool:
        return _trained(train_on_counts(pool.map(count, range(CORES)), settings).file.decode())


def train_tokenizers(corpus: str, pattern: str) -> dict[str, Any]:
    from tokenizers import Regex, Tokenizer, decoders, models, trainers
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    from tokenmill.tokenizer import spec as patterns

    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=pattern == "gpt2")
    if pattern == "gpt4":
        tokenizer.pre_tokenizer = Sequence(
            [Split(Regex(patterns.GPT4), "isolated"), tokenizer.pre_tokenizer]
        )
    options = {"special_tokens": [SPECIAL], "initial_alphabet": list(LETTERS.values())}
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE, min_frequency=2, show_progress=False, **options
    )
    tokenizer.train_from_iterator((batch.to_pylist() for batch in batches(files(corpus))), trainer)
    return _trained(tokenizer.to_str(pretty=True))


def train_gigatoken(corpus: str, pattern: str) -> dict[str, Any]:
    import gigatoken

    _, merges = gigatoken.train_bpe(
        gigatoken.ParquetFileSource(files(corpus)), VOCAB_SIZE, [SPECIAL]
    )
    return {"tokens": [(left + right).hex() for left, right in merges]}


def train_rustbpe(corpus: str, pattern: str) -> dict[str, Any]:
    import rustbpe

    tokenizer = rustbpe.Tokenizer()
    texts = (text for batch in batches(files(corpus)) for text in batch.to_pylist())
    tokenizer.train_from_iterator(texts, VOCAB_SIZE - 1, pattern=GPT2_PATTERN)
    return {"tokens": [bytes(token).hex() for token, _ in tokenizer.get_mergeable_ranks()[256:]]}


def train_gigabpe(corpus: str, pattern: str) -> dict[str, Any]:
    """It reads only text files, each line of which it takes for a document."""
    import gigabpe

    options = {"special_tokens": [SPECIAL], "min_frequency": 2, "pretokenizer": "bytelevel"}
    _, merges = gigabpe.train_bpe(list(map(str, Path(corpus).glob("*.txt"))), VOCAB_SIZE, **options)
    return {"tokens": [(token_bytes(left + right) or b"").hex() for left, right in merges]}


def tokenizers_1(corpus: str, tokenizer: str, output: str) -> dict[str, Any]:
    """The bare loop on `tokenizers` 1.0, which spreads each batch over the cores itself."""
    import numpy as np
    import tokenizers

    started = time.perf_counter()
    encoder = tokenizers.Tokenizer.from_file(tokenizer).compile()

    def encode(path: Path) -> None:
        digest, end = hashlib.sha256(), np.array([50256])
        with open(Path(output, f"{path.stem}.bin"), "wb") as file:
            for texts in batches([path]):
                found = encoder.encode_batch(texts.to_pylist(), encode_special_tokens=True)
                ids = [part for one in found for part in (np.from_dlpack(one.ids_dlpack), end)]
                framed = np.concatenate(ids, dtype="<u2", casting="unsafe")
                digest.update(framed)
                file.write(framed)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(encode, files(corpus)))
    return {"seconds": time.perf_counter() - started}


def bare_loop(corpus: str, tokenizer: str, output: str) -> dict[str, Any]:
    """Parquet, gigatoken, SHA-256 and a write: a build with nothing kept, checked or resumable."""
    import awkward as ak
    import gigatoken
    import numpy as np

    spec = json.loads(Path(tokenizer).read_text()) | {"added_tokens": []}
    started = time.perf_counter()
    encoders = [gigatoken.Tokenizer.from_json(json.dumps(spec)) for _ in range(CORES)]

    def encode(path: Path) -> None:
        encoder, digest = encoders.pop(), hashlib.sha256()
        with open(Path(output, f"{path.stem}.bin"), "wb") as file:
            for texts in batches([path]):
                strings = ak.from_arrow(texts.cast(pa.large_binary()))
                ids = encoder.encode_batch(strings, parallel=False).layout
                framed = np.insert(ids.content.data.astype("<u2"), ids.offsets.data[1:], 50256)
                digest.update(framed)
                file.write(framed)
        encoders.append(encoder)

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(encode, files(corpus)))
    return {"seconds": time.perf_counter() - started}


def epoch(dataset: str, cache: str, cache_size: str) -> dict[str, Any]:
    import tokenmill

    train = tokenmill.open_dataset(dataset, cache_dir=cache, cache_size=int(cache_size))["train"]
    started = time.perf_counter()
    for _ in train.loader(2048, 64, epochs=1):
        pass
    return {"seconds": time.perf_counter() - started}


def rest(dataset: str, cache: str, cache_size: str, state: str) -> dict[str, Any]:
    import tokenmill

    train = tokenmill.open_dataset(dataset, cache_dir=cache, cache_size=int(cache_size))["train"]
    loader, started = train.loader(2048, 64, epochs=1), time.perf_counter()
    loader.load_state_dict(json.loads(state), move_on=True)
    moved = time.perf_counter()
    tokens = sum(int(batch.lengths.sum()) for batch in loader)
    return {"move": moved - started, "seconds": time.perf_counter() - moved, "tokens": tokens}


def datatrove(corpus: str, tokenizer: str, output: str) -> dict[str, Any]:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer

    # Its default batch of 10,000 documents does not fit in memory on source code.
    writer = DocumentTokenizer(
        output, tokenizer, eos_token=SPECIAL, shuffle_documents=False, batch_size=500
    )
    pipeline = [ParquetReader(corpus, glob_pattern="*.parquet"), writer]
    LocalPipelineExecutor(pipeline, len(files(corpus)), CORES, f"{output}/logs").run()
    return {}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
