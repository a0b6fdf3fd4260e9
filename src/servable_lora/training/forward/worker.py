"""The trainer's side of the child process that builds a model from its files.

It is a process of its own because a patch of a class would reach any model in the trainer's. The row goes there through
a socket, and never into a file.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from servable_lora.artifacts.run_comparisons import ForwardComparison
from servable_lora.smoke.children import Child
from servable_lora.training.forward.job import Job, JobResult

_MAIN = "servable_lora.training.forward.worker_main"
_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 17),  # or glibc keeps the memory of the layers that have been freed
}


class Worker:
    """Starts the child when it is needed. The child ends by itself when it has been idle for a while."""

    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._owner = os.getpid()
        self._child: Child | None = None
        self._connection: Connection[Any, Any] | None = None
        atexit.register(self.stop)

    def warm_up(self) -> None:
        """Start the child early, so that it imports torch during the first steps."""
        if self._busy.acquire(blocking=False):
            try:
                self._connect()
            finally:
                self._busy.release()

    def run(self, job: Job) -> JobResult:
        """Wait for the job's result. Call it in the background."""
        with self._busy:
            for _ in range(2):  # the child may just be ending
                connection = self._connect()
                with contextlib.suppress(EOFError, OSError):
                    connection.send(job)
                    result: JobResult = connection.recv()
                    return result
                if self._child is None or self._child.process.wait() != 0:
                    break
        detail = "the process that builds a model from the files has ended, perhaps for lack of memory"
        return JobResult(ForwardComparison("failed", detail, job.step))

    def stop(self) -> None:
        child = self._child
        self._child = None
        if child and os.getpid() == self._owner:
            child.stop()

    def _connect(self) -> "Connection[Any, Any]":
        if self._child and self._connection and self._child.process.poll() is None:
            return self._connection

        self.stop()
        ours, theirs = multiprocessing.Pipe()
        variables = _VARIABLES | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._child = Child([sys.executable, "-m", _MAIN], variables, stdin=theirs.fileno())
        self._connection = ours
        return ours


def worker() -> Worker:
    """Return this process's worker. A forked process gets another."""
    return _worker_of(os.getpid())


@functools.cache
def _worker_of(_process: int) -> Worker:
    return Worker()
