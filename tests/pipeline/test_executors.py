"""Which jobs go to processes, and what becomes of their results, errors and deaths."""

import os

import psutil
import pytest

from support.jobs import Probe
from tokenmill import TokenmillError, UsageError, progress
from tokenmill.corpus.store import Store
from tokenmill.errors import DamagedBlobError
from tokenmill.pipeline.executors import choose_executor, local
from tokenmill.pipeline.executors.pool import Batch

MB = 1 << 20


def run(pool, *jobs):
    pool.start_round(jobs)
    return pool.submit(Batch(jobs, Store("unused"))).result()


@pytest.mark.parametrize(
    ("executor", "workers", "jobs", "is_apart"),
    [
        ("auto", 2, [Probe(size=99 * MB)] * 9, False),
        ("auto", 2, [Probe(size=MB, is_python=True)] * 2, True),
        ("auto", 2, [Probe(size=1000, is_python=True)] * 9, False),
        ("auto", 2, [Probe(size=99 * MB, is_python=True)], False),
        ("auto", 1, [Probe(size=99 * MB, is_python=True)] * 2, False),
        ("auto", 64, [Probe()] * 6, False),
        ("auto", 64, [Probe()] * 7, True),
        ("threads", 64, [Probe(size=99 * MB, is_python=True)] * 7, False),
    ],
)
def test_processes_are_used_where_threads_would_take_turns(executor, workers, jobs, is_apart):
    with choose_executor(executor, workers).open(print) as pool:
        assert (run(pool, *jobs)[0][1] != os.getpid()) == is_apart


def test_a_process_reports_progress_and_errors_needs_no_prefect_and_ends_with_its_pool():
    seen = []
    with choose_executor("processes", 1).open(print) as pool, progress.watched(seen.append):
        (_, process, has_prefect), second = run(pool, Probe(size=5), Probe("b", size=7))
        assert (seen, has_prefect, second) == ([5, 7], False, ["b", process, False])
        with pytest.raises(DamagedBlobError, match="It is damaged") as raised:
            run(pool, Probe(fault="find_damage"))
        assert raised.value.path == "work/blobs/a"
        with pytest.raises(RuntimeError, match=r"(?s)in divide.*ZeroDivisionError"):
            run(pool, Probe(fault="divide"))
        assert run(pool, Probe())[0][1] == process
    assert not psutil.pid_exists(process)


def test_a_worker_that_dies_in_the_middle_of_its_result_is_replaced_but_not_for_ever(tmp_path):
    warnings, marks = [], tmp_path / "marks"
    with choose_executor("processes", 1).open(warnings.append) as pool:
        assert run(pool, Probe(fault="die", marks=str(marks), faults=1))[0][0] == "a"
        assert warnings == ["A worker died. Its unfinished jobs are run again."]
        with pytest.raises(TokenmillError, match="Workers keep dying in the select stage"):
            run(pool, Probe("b", fault="die", marks=str(marks)))
    assert marks.read_text().split() == list("aabbb")


def test_no_more_processes_work_than_can_hold_the_model(monkeypatch):
    monkeypatch.setattr(local, "memory_limit", lambda: 4 << 30)
    sizes = (0, 100 * MB, 1 << 30, 2_400_000_000, 9 << 30)
    for executor, wanted in (("processes", [8, 5, 2, 1, 1]), ("threads", [8] * 5)):
        with choose_executor(executor, 7).open(print) as pool:
            assert [pool.start_round([Probe(models=size)]) for size in sizes] == wanted


def test_slurms_settings_are_read():
    found = choose_executor("slurm:partition=cpu-1, jobs=16,cores=64,memory=128GB,time=1-12", None)
    assert found.slurm.model_dump(exclude_none=True) == {
        "partition": "cpu-1",
        "jobs": 16,
        "cores": 64,
        "memory": 128 * 10**9,
        "time": "1-12",
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("core=4", 'Did you mean "cores"'),
        ("jobs=0", "jobs"),
        ("cpu", 'unknown key "cpu"'),
        ("partition=a\ntouch x", "cannot be a name"),
        ("account=$(id)", "cannot be a name"),
        ("time=1\n2", "time"),
    ],
)
def test_nothing_but_names_and_numbers_reaches_slurms_script(settings, message):
    with pytest.raises(UsageError, match=f"The executor slurm: .*{message}"):
        choose_executor(f"slurm:{settings}", None)
