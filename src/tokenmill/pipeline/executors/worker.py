"""A worker process. It runs the batches that come down its pipe, and ends when that closes."""

import gc
import os
import pickle
import queue
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError


def _serve(pipe: Connection) -> None:
    requests, sending = queue.SimpleQueue[bytes](), threading.Lock()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(pipe.recv_bytes())
        os._exit(1)

    def send(message: object) -> None:
        with sending, suppress(OSError):  # The flow has ended, which `listen` is about to see.
            pipe.send(message)

    def report(size: int) -> None:
        if size:
            send(int(size))

    threading.Thread(target=listen, daemon=True).start()
    gc.set_threshold(50_000, 20, 20)  # Imports make many objects that stay.
    with progress.watched(report):
        while True:
            outcome = _outcome_of(requests.get())
            sys.stdout.flush()  # A step may have printed, and this process ends by being killed.
            send(outcome)


def _outcome_of(request: bytes) -> Any:
    try:
        return pickle.loads(request).run()
    except TokenmillError as error:
        return error
    except Exception:  # Not every error can be pickled, and none keeps its traceback.
        return RuntimeError(f"A worker failed.\n{traceback.format_exc()}")


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
