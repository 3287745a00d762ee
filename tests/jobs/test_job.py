"""A job's key follows every one of its inputs, and jobs are shared out among few tasks."""

import msgspec
import pytest

from support.building import build, one_by_one
from support.corpora import jsonl, texts, write
from tokenmill.jobs.job import Job, share_out
from tokenmill.recipe import Training


class AddJob(Job[int], frozen=True):
    stage = "select"

    left: int
    right: int


class MultiplyJob(AddJob, frozen=True):
    pass


def subclasses(base):
    return [found for child in base.__subclasses__() for found in (child, *subclasses(child))]


def test_the_key_follows_the_fields_the_kind_and_the_revision(monkeypatch):
    keys = [job.key() for job in (AddJob(1, 2), AddJob(2, 2), AddJob(1, 1), MultiplyJob(1, 2))]
    assert AddJob(1, 2).key() == keys[0]
    monkeypatch.setattr(AddJob, "revision", 2)
    assert len({*keys, AddJob(1, 2).key()}) == 5


def test_only_these_fields_are_left_out_of_any_key():
    ours = [job for job in subclasses(Job) if job.__module__.startswith("tokenmill.")]
    assert {job.__name__: job.unkeyed for job in ours if job.unkeyed} == {
        "ExtractJob": ("most_bad_records",),
        "ExtractPartJob": ("most_bad_records",),
        "CleanJob": ("file_names",),
        "EncodeJob": ("use_all_cores",),
        "FindOverlapsJob": ("file_names",),  # Only an error has them.
        "ReviewTokenizerJob": ("settings",),  # Its other fields hold the hash of these.
    }


@pytest.mark.parametrize(
    ("stage", "change"),
    [("extract", {"most_bad_records": 7}), ("encode", {"use_all_cores": False})],
)
def test_a_field_that_is_left_out_does_not_change_the_result(store, data, stage, change):
    pairs = []

    def twice(running, place, jobs):
        results = one_by_one(running, place, jobs)
        if running == stage:
            changed = msgspec.structs.replace(jobs[0], **change)
            assert changed != jobs[0]
            pairs.append((results[0], changed.run(place)))
        return results

    build(store, write(data, {"a.jsonl": jsonl(texts(50))}), execute=twice)
    ((first, second),) = pairs
    assert first == second


def test_a_new_recipe_key_changes_no_key_until_it_is_set():
    class LaterTraining(Training):
        split_digits: bool = False

    assert AddJob(LaterTraining(), 0).key() == AddJob(Training(), 0).key()
    assert AddJob(LaterTraining(split_digits=True), 0).key() != AddJob(Training(), 0).key()


@pytest.mark.parametrize(
    ("megabytes", "count", "tasks"),
    [(100, 5, 5), (1, 600, 12), (64, 40, 20), (64, 3200, 32), (64, 32_000, 32)],
)
def test_the_number_of_tasks_follows_the_workers(monkeypatch, megabytes, count, tasks):
    monkeypatch.setattr(AddJob, "input_bytes", lambda job: job.right << 20)
    jobs = [AddJob(number, megabytes) for number in range(count)]
    shared = share_out(jobs, workers=2)
    assert (len(shared), [job for task in shared for job in task]) == (tasks, jobs)
