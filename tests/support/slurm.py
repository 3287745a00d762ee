"""A real Slurm of one node on loopback, with a key and a state of its own."""

import getpass
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import processes

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=1
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=32000
PartitionName=usual Nodes=ALL Default=YES
PartitionName=large Nodes=ALL
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


@contextmanager
def running_slurm():
    """Gives the path of its configuration, for SLURM_CONF."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as stack:
        folder, host = Path(name), socket.gethostname().partition(".")[0]
        ports, user = (processes.free_port(), processes.free_port()), getpass.getuser()
        (config := folder / "slurm.conf").write_text(
            _CONFIG.format(host=host, ports=ports, user=user, folder=folder)
        )
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        environment = os.environ | {"SLURM_CONF": str(config)}
        environment["PATH"] += ":/usr/sbin"
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            process = processes.start(command, folder / f"{command[0]}.log", env=environment)
            stack.callback(processes.kill, process)
            processes.wait_for((folder / "munge.socket").exists, "munge")

        def is_idle():
            return ask("env", f"SLURM_CONF={config}", "sinfo", "-h", "-o%t") == ["idle"]

        try:
            processes.wait_for(is_idle, "Slurm", 60)
        except AssertionError:
            raise AssertionError([log.read_text() for log in folder.glob("*.log")]) from None
        yield config
