"""A job's key follows every one of its inputs, and jobs are shared out among few tasks."""

import msgspec
import pytest

from support.building import build, one_by_one
from support.corpora import jsonl, texts, write
from tokenmill.corpus.job import Job, share_out
from tokenmill.errors import InputError
from tokenmill.pipeline.accounts import Tolerance


class AddJob(Job[int], frozen=True):
    stage = "select"
    kind = "add"

    left: int
    right: int


class MultiplyJob(AddJob, frozen=True):
    kind = "multiply"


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
        "ExtractJob": ("fields", "text_wanted", "tolerance"),  # See pipeline/test_extract.py.
        "StepsJob": ("file_names", "damaged"),
        "ListedStepsJob": ("file_names", "damaged"),
        "AttributeFilesJob": ("source",),  # Only an error has this and the next.
        "SortJob": ("source",),
        "EncodeJob": ("use_all_cores",),
        "FindOverlapsJob": ("file_names",),  # Only an error has them.
    }


@pytest.mark.parametrize(
    ("stage", "change"),
    [("extract", {"tolerance": Tolerance(7, False)}), ("encode", {"use_all_cores": False})],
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


def test_each_job_has_a_kind_of_its_own():
    ours = [job for job in subclasses(Job) if job.__module__.startswith("tokenmill.")]
    runnable = [job for job in ours if "run" in vars(job)]
    assert len({vars(job)["kind"] for job in runnable}) == len(runnable) > 20
    assert all(job.activity for job in runnable)


def test_the_name_of_a_class_is_not_part_of_a_key():
    class RenamedJob(AddJob, frozen=True):
        pass

    assert RenamedJob(1, 2).key() == AddJob(1, 2).key()


def test_the_wording_of_an_error_is_not_part_of_a_key_or_a_version(tmp_path, data, monkeypatch):
    write(data, {"a.jsonl": jsonl(texts(20)) + b'{"text": ' + b"[" * 100_000 + b"\n"})

    def version_and_keys(store):
        built = build(store, data, max_bad_records=1, holdout={"validation": 0.3})
        keys = {path.name for path in store.glob("work/*/*.json") if "fetch" not in path.parts}
        return built.version, keys

    before = version_and_keys(tmp_path / "a")
    monkeypatch.setattr("tokenmill.sources.formats.json._TOO_DEEP", "other words")
    assert version_and_keys(tmp_path / "b") == before
    with pytest.raises(InputError, match="other words"):
        build(tmp_path / "c", data)


@pytest.mark.parametrize(
    ("megabytes", "count", "tasks"),
    [(100, 5, 5), (1, 600, 12), (64, 40, 20), (64, 3200, 32), (64, 32_000, 32)],
)
def test_the_number_of_tasks_follows_the_workers(monkeypatch, megabytes, count, tasks):
    monkeypatch.setattr(AddJob, "input_bytes", lambda job: job.right << 20)
    jobs = [AddJob(number, megabytes) for number in range(count)]
    shared = share_out(jobs, workers=2)
    assert (len(shared), [job for task in shared for job in task]) == (tasks, jobs)
