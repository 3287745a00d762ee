"""Runs tokenmill beside its peers on a folder of Parquet files that have a column `text`."""

import argparse
import tempfile
from pathlib import Path

from bench import Bench
from building import build, options, train
from loading import loader
from scaling import scale

SECTIONS = {section.__name__: section for section in (train, build, options, loader, scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all but scale"
    )
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Bench(given.corpus.resolve(), Path(scratch), given.repeats) as bench,
    ):
        for name in given.sections or list(SECTIONS)[:-1]:
            SECTIONS[name](bench)
