"""A container's limits decide how many workers a build has."""

import pytest

from support.corpora import write
from tokenmill import parallel as machine
from tokenmill.pipeline.executors import choose_executor

V1 = "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n1:name=systemd:/docker/a\n"
PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
NO_V1_MEMORY_LIMIT = {"memory/memory.limit_in_bytes": "9223372036854771712\n"}


@pytest.mark.parametrize(
    ("own", "files", "workers"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, 64),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/a/b\n", {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "max 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "800000 100000\n", "memory.max": f"{2 << 30}\n"}, 3),
        ("0::/\n", {"memory.max": f"{300 << 20}\n"}, 1),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"} | PERIOD | NO_V1_MEMORY_LIMIT, 64),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"} | PERIOD, 2),
        (V1, {"memory/docker/a/memory.limit_in_bytes": f"{4 << 30}\n"}, 7),
    ],
)
def test_workers_fit_the_cpu_quota_and_the_memory_limit(data, monkeypatch, own, files, workers):
    write(data, files | {"own": own})
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(machine, "_OWN_GROUPS", data / "own")
    monkeypatch.setattr(machine, "_GROUPS_ROOT", data)
    assert choose_executor("auto", None).workers == workers
    assert choose_executor("threads", 9).workers == 9
