"""Starts servers on loopback, waits for them, and ends them."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil

_handed_out = set()


def is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


def free_port():
    """Below the ports that the system hands out, and with port + 10000 free, for SeaweedFS."""
    while True:
        port = random.SystemRandom().randrange(12000, 22000)
        if port not in _handed_out and is_free(port) and is_free(port + 10000):
            _handed_out.add(port)
            return port


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def answers(url):
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError:
        return False
    return True


def start(command, log, **options):
    with open(log, "ab") as file:
        return subprocess.Popen(
            command, stdout=file, stderr=file, start_new_session=True, **options
        )


def kill(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def seaweed_ports(folder):
    """The options that keep one SeaweedFS apart from any other on this machine."""
    return [
        *(f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")),
    ]


class S3Server:
    """SeaweedFS, or moto where that is not installed."""

    real = shutil.which("weed") is not None

    def __init__(self, folder):
        assert self.real or not os.environ.get("CI"), "CI needs SeaweedFS: weed is not on PATH"
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [
            sys.executable,
            "-m",
            "moto.server",
            "-H",
            "127.0.0.1",
            "-p",
            str(self.port),
        ]
        if self.real:
            self.command = [
                *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
                *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=100"),
                *("-volume.preStopSeconds=0", "-s3", f"-s3.port={self.port}", "-s3.port.iceberg=0"),
                "-master.peers=none",  # else it spends 15 s on electing itself
                *seaweed_ports(folder),
            ]
        self.start()

    def start(self):
        self.process = start(self.command, f"{self.folder}/log", cwd=self.folder)
        wait_for(lambda: answers(self.url), "the S3 server")

    def stop(self):
        kill(self.process)


def torchrun(module, *arguments):
    """Runs a module in two processes, which meet on loopback."""
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    command = [sys.executable, "-m", "torch.distributed.run", *place, "-m", module, *arguments]
    subprocess.run(
        list(map(str, command)), env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True
    )
