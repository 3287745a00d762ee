"""How the jobs of a round become Prefect's tasks."""

from contextlib import closing

from prefect import flow, runtime
from prefect.client.schemas.filters import FlowRunFilter

from support.jobs import Probe
from support.processes import wait_for
from tokenmill.corpus.store import Store
from tokenmill.pipeline.executors import choose_executor
from tokenmill.tasks import runner, stages
from tokenmill.tasks.progress import ProgressMeter


def test_a_large_round_has_few_tasks_and_a_retry_repeats_only_what_failed(
    api, tmp_path, monkeypatch
):
    monkeypatch.setattr(runner, "_MAX_TASKS_IN_A_ROUND", 4)
    monkeypatch.setattr(stages.run_selector, "retry_delay_seconds", 0)
    marks, names = tmp_path / "marks", [f"job{number}" for number in range(32)]
    jobs = [
        Probe(name, 1 << 30, fault="lose_the_store" * (name == "job5"), marks=str(marks), faults=1)
        for name in names
    ]

    @flow
    def one_round():
        with (
            closing(ProgressMeter(None)) as meter,
            closing(
                runner.PrefectRunner(Store("unused"), choose_executor("threads", 8), meter)
            ) as own,
        ):
            return runtime.flow_run.id, own.map(jobs)

    run, results = one_round()
    assert [result[0] for result in results] == names
    assert sorted(marks.read_text().split()) == sorted([*names, "job5"])

    def completed():
        found = api.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run]}))
        return len(found) >= 4 and all(task.state.is_completed() for task in found) and found

    tasks = wait_for(completed, "the tasks")
    assert sorted(task.run_count for task in tasks) == [1, 1, 1, 2]
    assert "select: job0 (and 7 more jobs)" in [task.name for task in tasks]
