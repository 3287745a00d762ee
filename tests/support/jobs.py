"""Jobs that tell where they ran, or misbehave, for tests of the executors."""

import gc
import os
import signal
import struct
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from tokenmill import progress
from tokenmill.corpus.job import Job
from tokenmill.errors import DamagedBlobError, TransientError


class Probe(Job[list], frozen=True):
    stage = "select"
    kind = "probe"
    activity = "Probing"
    cached = False

    name: str = "a"
    size: int = 1
    is_python: bool = False
    models: int = 0
    fault: str = ""
    marks: str = ""  # A file that gets a line for each attempt.
    faults: int = 99

    def describe(self):
        return self.name

    def input_bytes(self):
        return self.size

    def holds_gil(self):
        return self.is_python

    def model_memory(self):
        return self.models

    def run(self, store) -> list:
        progress.advance(self.size)
        attempt = 1
        if self.marks:
            with open(self.marks, "a") as file:
                print(self.name, file=file)
            attempt = Path(self.marks).read_text().split().count(self.name)
        if self.fault and attempt <= self.faults:
            getattr(self, self.fault)()
        return [self.name, os.getpid(), "prefect" in sys.modules]

    def die(self):
        for pipe in gc.get_objects():
            if type(pipe) is Connection and "executors" in sys.argv[0]:
                os.write(pipe.fileno(), struct.pack("!i", 1000) + b"half of a result")
        os.kill(os.getpid(), signal.SIGKILL)

    def find_damage(self):
        raise DamagedBlobError("It is damaged.", "work/blobs/a")

    def lose_the_store(self):
        raise TransientError("The store is away.")

    def divide(self):
        return 1 / 0
