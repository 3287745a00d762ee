"""Runs tokenmill beside its peers on a folder of Parquet files that have a column `text`."""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

from bench import Bench
from building import build, datatrove, options, startup, train
from chats import chats
from cleaning import minhash, near, rules
from contenders import files
from crawls import extractors, fineweb, warc_to_tokens, wet_to_tokens
from curation import block_urls, passages, repeats, repeats_at_scale
from encoding import tokenizers
from exploring import explorer
from layouts import many_shards, on_s3, one_file, short, small_files, small_shards
from loading import loader, loader_on_s3, mixture
from moving import moves
from planning import planner
from scaling import scale
from scoring import deciding, histogram, many_buckets, neural

USUAL = (
    *(planner, train, tokenizers, build, startup, options),
    *(short, one_file, small_files, small_shards, many_shards, on_s3),
    *(loader, mixture, loader_on_s3, moves),
    *(rules, minhash, near, chats),
    *(repeats, passages, block_urls),
    *(extractors, warc_to_tokens, wet_to_tokens, fineweb),
    *(deciding, histogram, many_buckets, neural, explorer),
)
SECTIONS = {section.__name__: section for section in (*USUAL, datatrove, scale, repeats_at_scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all but the last three"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--python", default=sys.executable, help="to time the builds of another installation"
    )
    parser.add_argument(
        "--pages", type=Path, help="a clone of scrapinghub/article-extraction-benchmark"
    )
    given = parser.parse_args()
    if not files(given.corpus):
        parser.error(f"{given.corpus} has no .parquet files directly in it.")
    failed = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        Bench(
            given.corpus.resolve(), Path(scratch), given.repeats, given.python, given.pages
        ) as bench,
    ):
        for section in map(SECTIONS.__getitem__, given.sections) if given.sections else USUAL:
            try:
                section(bench)
            except (Exception, SystemExit):  # The other sections are worth their time all the same.
                traceback.print_exc()
                failed.append(section.__name__)
    sys.exit(f"These sections failed: {', '.join(failed)}" if failed else 0)
