"""Runs the rounds of near-deduplication's jobs. Each job's memory is bounded by one group."""

import unicodedata
from typing import NamedTuple

import numpy as np

from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.dropping import DocumentNumbers, drop_in_groups
from tokenmill.selectors.groups import MOST_PARTITIONS, block_groups
from tokenmill.selectors.near import jobs
from tokenmill.selectors.near.settings import BANDS, NearDedup
from tokenmill.selectors.selector import Documents, Selection
from tokenmill.selectors.verdicts import SelectedBlock
from tokenmill.store.partitions import ranges_of
from tokenmill.store.store import Blob

NEAR_DUPLICATE = "near_duplicate"


class SignatureBlobs(NamedTuple):
    """Each has an entry for each block."""

    bands: list[Blob]
    minima: list[Blob]


def sign_blocks(
    corpus: Documents, blocks: list[SelectedBlock], settings: NearDedup, map_jobs: MapJobs
) -> SignatureBlobs:
    version = unicodedata.unidata_version
    are_chats = ["chat" in source.settings for source in corpus.sources]
    signed = map_jobs(
        [jobs.SignJob(b.block, settings.band_rows, version, are_chats[b.source]) for b in blocks]
    )
    return SignatureBlobs([bands for bands, _ in signed], [minima for _, minima in signed])


def drop_near_copies(selection: Selection, settings: NearDedup, map_jobs: MapJobs) -> None:
    blocks = selection.blocks
    bands, minima = sign_blocks(selection.documents(), blocks, settings, map_jobs)
    numbers, slices = DocumentNumbers(blocks), block_groups(blocks, MOST_PARTITIONS, BANDS)
    groups = [jobs.SignedGroup(numbers.first_in(s), blocks[s], bands[s], minima[s]) for s in slices]
    starts, count, each = (
        [group.first_document for group in groups],
        len(groups),
        range(len(groups)),
    )

    buckets = map_jobs([jobs.BucketJob(group, count) for group in groups])
    candidates = map_jobs([jobs.PairJob(n, ranges_of(buckets, n), starts) for n in each])
    pairs, requests = [c.pairs for c in candidates], [c.requests for c in candidates]
    sent = map_jobs([jobs.SendJob(groups[n], ranges_of(requests, n), count) for n in each])
    similar = map_jobs(
        [
            jobs.VerifyJob(groups[n], ranges_of(pairs, n), ranges_of(sent, n), settings.least_equal)
            for n in each
        ]
    )
    held_out, in_train = ([ranges_of([found], part) for found in similar] for part in (0, 1))
    total = int(numbers.starts[-1])
    (copies,) = map_jobs([jobs.SettleJob(held_out, in_train, total, numbers.sources)])
    examples = np.array(copies.examples, np.int64).reshape(-1, 2)
    drop_in_groups(selection, map_jobs, slices, copies.documents, examples, NEAR_DUPLICATE)
