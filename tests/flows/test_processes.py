"""The pool of worker processes, when one of them is killed at the worst moment."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("queue", ["Queue", "SimpleQueue"], ids=["logs", "results"])
def test_a_worker_that_dies_while_it_writes_does_not_hang_the_flow(prefect_url, queue):
    command = [sys.executable, "-m", "support.dying", queue]
    environment = os.environ | {"PREFECT_API_URL": prefect_url}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stdout) == (0, "The death was noticed.\n"), done.stderr
