"""Starts Dask workers as Slurm jobs, replaces those that end, and cancels them afterwards.

The scheduler runs in the flow's process. It speaks TLS with a certificate that is made for this
build, and which only the user's own jobs can read.
"""

import logging
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

import psutil
from pydantic import Field

from tokenmill.display import counted, listed, quoted
from tokenmill.errors import StorageError, UsageError, require_extra
from tokenmill.pipeline.executors.dask import BATCHES_FOR_A_THREAD, DaskPool
from tokenmill.recipe.files import validated
from tokenmill.settings import Name, Section, Size

_MEMORY_FOR_A_CORE = 2 * 10**9
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 2.0, 60.0
_MAX_FAILED_STARTS = 3
_NO_PAGES = "127.0.0.1:0"  # Dask always serves a few pages, and they ask for no certificate.

Count = Annotated[int, Field(gt=0, le=100_000)]


class SlurmSettings(Section):
    """These go into a script, so none may hold more than a name or a number."""

    jobs: Count = 1
    cores: Count = 8
    memory: Size | None = None
    time: Annotated[str, Field(pattern=r"^([0-9]+-)?[0-9]+(:[0-9]+){0,2}$")] = "1:00:00"
    partition: Name | None = None
    account: Name | None = None
    interface: Name | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        pairs = (item.partition("=") for item in text.split(",") if item.strip())
        given = {name.strip(): value.strip() for name, _, value in pairs}
        return validated(cls, given, "The executor slurm")


@contextmanager
def slurm_pool(
    settings: SlurmSettings, workers: int | None, warn: Callable[[str], None]
) -> Iterator[DaskPool]:
    require_extra("dask", "distributed", "dask_jobqueue", "cryptography")
    from distributed import Client

    if not shutil.which("sbatch"):
        raise UsageError("The executor slurm needs sbatch. Run this on the cluster's login node.")
    size = workers or BATCHES_FOR_A_THREAD * settings.jobs * settings.cores
    with _shared_folder() as folder, _cluster(settings, folder) as cluster:
        _require_accepted(cluster.job_script())
        with (
            closing(DaskPool(Client(cluster, set_as_default=False), size)) as pool,
            closing(_Supervisor(cluster, settings.jobs, pool, folder, warn)),
        ):
            yield pool


@contextmanager
def _shared_folder() -> Iterator[Path]:
    """Gives a private folder for the jobs' key and logs, in a place that every node mounts."""
    import dask

    chosen = dask.config.get("jobqueue.slurm.shared-temp-directory", None)
    (parent := Path(chosen or "~/.cache/tokenmill").expanduser()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="slurm-", dir=parent, ignore_cleanup_errors=True) as it:
        yield Path(it)


@contextmanager
def _cluster(settings: SlurmSettings, folder: Path) -> Iterator[Any]:
    import dask
    from dask_jobqueue import SLURMCluster
    from distributed import Security

    if settings.interface and settings.interface not in (known := psutil.net_if_addrs()):
        raise UsageError(
            f"This machine has no network interface {quoted(settings.interface)}. "
            f"It has {listed(known)}."
        )
    key = folder / "key.pem"
    key.write_text((security := Security.temporary()).tls_worker_key + security.tls_worker_cert)
    roles = ("scheduler", "worker", "client")
    files = {f"tls_{role}_{part}": str(key) for role in roles for part in ("cert", "key")}
    # Slurm limits the memory of a job as a whole, and some tasks need more than a core's share.
    arguments = ["--memory-limit", "0", "--no-dashboard", "--dashboard-address", _NO_PAGES]
    with SLURMCluster(
        job_name=f"tokenmill-{folder.name}",
        queue=settings.partition,
        account=settings.account,
        walltime=settings.time,
        cores=settings.cores,
        processes=settings.cores,
        memory=settings.memory or settings.cores * _MEMORY_FOR_A_CORE,
        interface=settings.interface,
        log_directory=str(folder),
        security=Security(require_encryption=True, tls_ca_file=str(key), **files),
        scheduler_options=dask.config.get("jobqueue.slurm.scheduler-options", {})
        | {"dashboard": False, "dashboard_address": _NO_PAGES},
        worker_extra_args=[*dask.config.get("jobqueue.slurm.worker-extra-args", []), *arguments],
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster


def _require_accepted(script: str) -> None:
    """Dask submits in the background, where a refusal would only be logged."""
    done = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if done.returncode:
        cause = " ".join(done.stderr.split()).rstrip(".")
        raise UsageError(f"Slurm refuses the job: {cause}. Check the executor's settings.")


class _Supervisor:
    """Keeps a number of jobs in Slurm's queue. It asks Slurm only while workers are missing."""

    def __init__(
        self, cluster: Any, jobs: int, pool: DaskPool, logs: Path, warn: Callable[[str], None]
    ) -> None:
        self._cluster, self._jobs, self._pool, self._logs = cluster, jobs, pool, logs
        self._warn, self._closed = warn, threading.Event()
        cluster.scale(jobs=jobs)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        pause, failed_starts, has_worked = _FIRST_POLL_SECONDS, 0, False
        while not self._closed.wait(pause):
            connected = len(self._cluster.scheduler.workers)
            has_worked |= connected > 0
            if connected >= len(self._cluster.plan):
                pause = _FIRST_POLL_SECONDS
                continue
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)
            if ended := self._ended_jobs():
                failed_starts = 0 if has_worked else failed_starts + 1
                if failed_starts == _MAX_FAILED_STARTS:
                    self._pool.fail(self._failure())
                    return
                self._warn(f"Slurm has ended {counted(len(ended), 'job')}. Others take over.")
                pause, has_worked = _FIRST_POLL_SECONDS, False
                for name in ended:
                    self._cluster.workers.pop(name, None)
            self._cluster.scale(jobs=self._jobs)

    def _ended_jobs(self) -> list[str]:
        submitted = {name: job.job_id for name, job in dict(self._cluster.workers).items()}
        command = ["squeue", "--noheader", "--format=%i", f"--name={self._cluster.job_name}"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:  # A busy controller times out.
            return []
        return [name for name, job in submitted.items() if job not in done.stdout.split()]

    def _failure(self) -> StorageError:
        last = "nothing"
        with suppress(OSError, ValueError, IndexError):
            log = max(self._logs.glob("*.err"), key=lambda path: path.stat().st_mtime)
            lines = log.read_text(errors="replace").strip().splitlines()
            last = quoted(([line for line in lines if "error" in line.lower()] or lines)[-1], 300)
        return StorageError(
            f"Slurm's jobs keep ending before their workers connect. The last one logged {last}. "
            "The nodes must have this Python and your home folder, and reach this machine; "
            "`interface` chooses the network."
        )

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
