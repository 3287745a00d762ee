"""The runner reuses a result only while its cache entry and its blobs are sound."""

import os

import pytest

from support.building import contents, flip
from tokenmill.corpus.job import Job
from tokenmill.corpus.runner import DryRunner, JobsPending, Runner
from tokenmill.corpus.store import Blob, Store
from tokenmill.errors import DamagedBlobError


class PutJob(Job[Blob], frozen=True):
    stage = "select"
    kind = "put"

    text: str

    def run(self, store) -> Blob:
        return store.put(self.text.encode())


@pytest.fixture
def place(store):
    return Store(store)


def counts(runner):
    figures = runner.stage_figures()["select"]
    return figures["ran"], figures["reused"]


def test_equal_jobs_run_once_and_a_later_runner_reuses_them(place):
    first, second = Runner(place), Runner(place)
    results = first.map([PutJob("a"), PutJob("b"), PutJob("a")])
    assert list(map(place.get, results)) == [b"a", b"b", b"a"]
    assert second.map([PutJob("b"), PutJob("c")])[0] == results[1]
    assert (counts(first), counts(second)) == ((2, 0), (1, 1))


def test_the_roots_are_the_cache_entries_and_blobs_of_this_pass(place):
    runner = Runner(place)
    runner.map([PutJob("a")])
    runner.restart()
    (blob,) = runner.map([PutJob("b")])
    assert runner.roots == {PutJob("b").cache_entry, blob.path}


@pytest.mark.parametrize("harm", ["receipt", "size", "missing", "rerun"])
def test_a_job_runs_again(place, harm):
    job, runner = PutJob("text"), Runner(place)
    (blob,) = Runner(place).map([job])
    if harm == "receipt":
        flip(place.url_of(job.cache_entry), 20)
    elif harm == "size":
        os.truncate(place.url_of(blob.path), 2)
    elif harm == "missing":
        os.remove(place.url_of(blob.path))
    runner.map([job], rerun=[job] if harm == "rerun" else [])
    assert (counts(runner), place.get(blob)) == ((1, 0), b"text")


def test_reading_a_damaged_blob_deletes_nothing_and_its_job_fixes_it(place):
    runner = Runner(place)
    (blob,) = runner.map([PutJob("text")])
    flip(place.url_of(blob.path), 0)
    before = contents(place.url)
    with pytest.raises(DamagedBlobError) as error:
        place.get(blob)
    assert contents(place.url) == before
    runner.mark_damaged([error.value.path])
    runner.map([PutJob("text")])
    assert (place.get(blob), runner.intact([blob])) == (b"text", {blob})


def test_a_dry_run_names_what_would_run_and_writes_nothing(place):
    results = Runner(place).map([PutJob("a")])
    before = contents(place.url)
    assert DryRunner(place).map([PutJob("a")]) == results
    with pytest.raises(JobsPending) as pending:
        DryRunner(place).map([PutJob("a"), PutJob("b")])
    assert (pending.value.jobs, contents(place.url)) == ([PutJob("b")], before)
