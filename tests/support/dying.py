"""A flow whose worker is killed in the middle of a write to one of its pool's queues."""

import gc
import multiprocessing.queues
import os
import signal
import struct
import sys
from concurrent.futures import BrokenExecutor

from prefect import flow, task

from tokenmill.tasks.pools import process_pool


@task
def die_while_writing(kind):
    for queue in gc.get_objects():
        if type(queue) is getattr(multiprocessing.queues, kind):
            queue._wlock.acquire()
            os.write(queue._writer.fileno(), struct.pack("!i", 1000) + b"half")
    os.kill(os.getpid(), signal.SIGKILL)


@flow
def lose_a_worker(kind):
    try:
        with process_pool(1) as pool:
            pool.submit(die_while_writing, {"kind": kind}).result()
    except BrokenExecutor:
        print("The death was noticed.")


if __name__ == "__main__":
    lose_a_worker(sys.argv[1])
