"""Builds on a real Slurm."""

import json
import os
import ssl
import subprocess
import sys
import threading

import psutil
import pytest
from distributed import Client, Security

from support.building import build, recipe_of
from support.corpora import jsonl, texts, write
from support.jobs import Probe
from support.processes import wait_for
from support.slurm import ask, running_slurm
from tokenmill import StorageError, UsageError
from tokenmill.corpus.store import Store
from tokenmill.pipeline.executors import choose_executor
from tokenmill.pipeline.executors.pool import Batch

pytestmark = pytest.mark.service


@pytest.fixture(scope="module")
def config():
    with running_slurm() as path:
        yield path


@pytest.fixture(autouse=True)
def slurm(config, monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_CONF", str(config))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    yield
    wait_for(lambda: not ask("squeue", "-h"), "every job to end", 60)
    assert not list(tmp_path.glob("home/.cache/tokenmill/*"))


def test_a_build_outlasts_a_job_that_runs_out_of_time_and_ends_the_others(
    prefect_url, site, tmp_path
):
    gate = threading.Event()
    site.files = {f"/{n}.jsonl": jsonl(texts(100, n)) for n in range(3)}
    site.script = [None, None, lambda: gate.wait(300) and None]
    sources = [{"name": f"s{n}", "path": site.url + path} for n, path in enumerate(site.files)]
    write(tmp_path, {"r.json": json.dumps(recipe_of(sources, shard_size="30kB"))})
    executor = "slurm:partition=large,jobs=1,cores=2,memory=3GiB,time=20,interface=lo"
    command = [
        sys.executable,
        "-m",
        "tokenmill",
        "build",
        "r.json",
        "--json",
        "--executor",
        executor,
    ]
    environment = os.environ | {"PREFECT_API_URL": prefect_url}
    process = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE)
    try:
        entries = (tmp_path / "tokenmill-store").glob
        wait_for(lambda: len(list(entries("work/fetch/*/*.json"))) == 2, "two downloads")
        wait_for(lambda: len(site.downloads()) == 3, "the third")
        job, *size = ask("squeue", "-h", "-o%i %P %C %m %l")
        assert size == ["large", "2", "3G", "20:00"]
        workers = [int(pid) for pid in ask("scontrol", "listpids", job)[5::5]]
        family = [psutil.Process(pid) for pid in (process.pid, *workers)]
        sockets = [c for member in family for c in member.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        prefect_port = int(prefect_url.split(":")[2].partition("/")[0])
        reached = {c.raddr.port for own in family[1:] for c in own.net_connections() if c.raddr}
        assert reached and prefect_port not in reached
        ask("scontrol", "update", f"JobId={job}", "EndTime=now+1")
        wait_for(lambda: "JobState=TIMEOUT" in ask("scontrol", "show", "job", job), "its end")
        gate.set()
        result = json.loads(process.communicate(timeout=240)[0])
    finally:
        gate.set()
        process.kill()
    assert len(site.downloads()) == 4
    assert result["version"] == build(tmp_path / "plain", sources, shard_size="30kB").version


def test_a_requeued_job_goes_on_and_no_one_else_can_reach_the_scheduler():
    def run():
        return pool.submit(Batch([Probe()], Store("unused"))).result(120)[0]

    with choose_executor("slurm:cores=1,interface=lo", None).open(print) as pool:
        _, first, has_prefect = run()
        assert not has_prefect
        address = pool._client.scheduler.address
        strangers = {address: Security.temporary(), address.replace("tls:", "tcp:"): None}
        for url, security in strangers.items():
            with pytest.raises((OSError, ssl.SSLError, RuntimeError)):
                Client(url, security=security, timeout=1, set_as_default=False)
        (job,) = ask("squeue", "-h", "-o%i")
        ask("scontrol", "requeue", job)  # As pre-emption does.
        wait_for(lambda: ask("squeue", "-h", "-o%t") == ["PD"], "the queue")
        ask("scontrol", "update", f"JobId={job}", "StartTime=now")
        assert run()[1] != first


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("partition=none,interface=lo", "Slurm refuses the job: .*invalid partition"),
        ("cores=99,interface=lo", "Slurm refuses the job"),
        ("interface=none", 'no network interface "none". It has .*"lo"'),
    ],
)
def test_a_job_that_cannot_run_is_refused_at_once(settings, message):
    executor = choose_executor(f"slurm:{settings}", None)
    with pytest.raises(UsageError, match=message), executor.open(print):
        pass


def test_jobs_that_cannot_start_a_worker_stop_the_build_with_their_last_words(monkeypatch):
    import dask

    executor = choose_executor("slurm:cores=1,interface=lo", None)
    with (
        dask.config.set({"jobqueue.slurm.python": "/not/python"}),
        pytest.raises(StorageError, match=r"keep ending.*/not/python: No such file"),
        executor.open(print) as pool,
    ):
        pool.submit(Batch([Probe()], Store("unused"))).result(120)
