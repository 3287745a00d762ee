"""Compiles a recipe's slowest kernels in other processes, while the first build starts up.

Numba compiles on one core, and caches on disk. A stage that comes too soon compiles for itself.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from tokenmill.corpus.job import Job
from tokenmill.corpus.store import Store
from tokenmill.corpus.texts import buffers, texts_of
from tokenmill.parallel import available_cores
from tokenmill.pipeline.executors.local import LocalPool
from tokenmill.pipeline.executors.pool import Batch
from tokenmill.recipe import Recipe
from tokenmill.steps.dedup import Dedup
from tokenmill.tokenizer.settings import Training

_COUNT, _MERGE = "tokenizer/training/count.py", "tokenizer/training/merge.py"
_MINHASH = "steps/dedup/minhash.py"


class CompileJob(Job[None], frozen=True):
    stage = "train"
    kind = "compile"
    activity = "Compiling"
    cached = False

    module: str

    def describe(self) -> str:
        return self.module

    def run(self, store: Store) -> None:
        from tokenmill.steps.dedup.minhash import signatures_of
        from tokenmill.tokenizer.training import count_words, untrained
        from tokenmill.tokenizer.training.count import WordCounts
        from tokenmill.tokenizer.training.merge import learn_merges

        texts = texts_of([b"a few words"])
        if self.module == _MINHASH:
            signatures_of(texts, 5)
        elif self.module == _COUNT:
            count_words([texts], untrained(Training()))
        else:
            data, bounds = buffers(texts)
            words = WordCounts(data, bounds.astype(np.uint32), np.ones(1, np.int64))
            learn_merges(words, [], 260, 1, None)


def _is_compiled(module: str) -> bool:
    """Looks where Numba would, which takes too long to import."""
    source = Path(__file__).parents[1] / module
    chosen, usual = os.environ.get("NUMBA_CACHE_DIR"), os.path.expanduser("~/.cache/numba")
    folders = [Path(chosen)] if chosen else [source.parent, Path(usual)]
    pattern = "*/{}.*.py{}{}.nbi".format(source.stem, *sys.version_info)
    indexes = (index for folder in folders for index in folder.glob(pattern))
    return any(index.stat().st_mtime >= source.stat().st_mtime for index in indexes)


@contextmanager
def compiling_ahead(recipe: Recipe) -> Iterator[None]:
    trains = bool(recipe.tokenizer.extend or not recipe.tokenizer.load)
    needed = {_MINHASH: Dedup.taken_from(recipe).similarity, _MERGE: trains, _COUNT: trains}
    jobs = [CompileJob(name) for name, used in needed.items() if used and not _is_compiled(name)]
    with closing(LocalPool("processes", len(needed), warn=lambda message: None)) as pool:
        if jobs and available_cores() > 1:
            pool.start_round(jobs)
            for job in jobs:
                pool.submit(Batch([job], Store("")))
        yield
