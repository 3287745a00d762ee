"""Each shape of tokenizer on one core, with a vocabulary of 128,000, beside `tokenizers`."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from bench import Bench
from contenders import batches, files
from measure import row, table
from support import shapes
from tokenmill.corpus import texts
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.spec import spec_of

_VOCAB_SIZE = 128_000
_TIMED_BYTES, _COMPARED_BYTES = 100 * 10**6, 2 * 10**6


def _seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _sample(documents: pa.Array, size: int) -> pa.Array:
    """Takes about `size` bytes from evenly spaced documents, none of which is very large."""
    documents = texts.filter_texts(documents, np.diff(texts.buffers(documents)[1]) < 10**5)
    stride = max(1, len(texts.buffers(documents)[0]) // size)
    return texts.filter_texts(documents, np.arange(len(documents)) % stride == 0)


def tokenizers(bench: Bench) -> None:
    parts = (batch.cast(pa.large_binary()) for batch in batches(files(bench.corpus)[:4]))
    timed = _sample(pa.concat_arrays(list(parts)), _TIMED_BYTES)
    compared, size = _sample(timed, _COMPARED_BYTES), len(texts.buffers(timed)[0])
    merges = shapes.merges_learned_from(timed, _VOCAB_SIZE)
    header = "tokenmill, MB/s", "`tokenizers`, MB/s", "times", "making an engine, s", "engines made"
    table(f"Encoding {size / 1e6:.0f} MB on one core", "shape", *header)
    for shape in shapes.SHAPES:
        file = shapes.shaped(shape, merges[shape in shapes.BYTE_LEVEL])
        assert engines.fallback_reason(file) is None, f"{shape} is on the slow path"
        making, used, seconds = _seconds(partial(engines.GigatokenEngine, spec_of(file))), [0], 0.0
        for batch in texts.batches(timed, engines.GigatokenEngine.batch_bytes):
            started, engine = time.process_time(), engines.engine(file)
            engine.encode(batch, False)
            seconds += time.process_time() - started
            used.append(engine._memory_at_start)
        started = time.process_time()
        wanted = engines.ReferenceEngine(spec_of(file)).encode(compared, False)
        theirs = len(texts.buffers(compared)[0]) / 1e6 / (time.process_time() - started)
        assert all(map(np.array_equal, engine.encode(compared, False), wanted)), f"{shape} differs"
        ours, made = size / 1e6 / seconds, len(list(itertools.groupby(used))) - 1
        row(shape, ours, theirs, ours / theirs, making, made)
