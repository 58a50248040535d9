"""The processes of one run: start them, notice an error, a crash or a hang, and end them."""

import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from ..reporting.tracebacks import users_traceback
from .job import Failure, Job, Record, Task
from .training import Unsuitable, train

# Seconds that may pass without a step ending. One device sets the pace for the others.
_PATIENCE_WITH_SETUP = 600.0
_PATIENCE_WITH_ONE_DEVICE = 120.0
_LEAST_PATIENCE = 15.0
_SLOWDOWN_ALLOWED = 10


class CallerLeft(Exception):
    """The process that called `verify` was interrupted or killed."""


class Processes:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder
        # Forking saves an import of torch for each run. The CUDA driver and macOS do not survive it.
        self.forks = job.simulated and sys.platform == "linux"
        self._context: Any = multiprocessing.get_context("fork" if self.forks else "spawn")
        self._slowest_stage = 0.0

    def run(self, task: Task) -> list[Record] | Failure:
        """Each rank's record, or the first thing that went wrong."""
        count = self._job.gpus if task.is_distributed and task.library != "reference" else 1
        meeting_place = Path(tempfile.mkdtemp(dir=self._folder), "store").as_uri()
        workers: dict[Connection, Any] = {}
        try:
            for rank in range(count):
                ours, theirs = self._context.Pipe()
                worker = self._context.Process(
                    target=_work, args=(theirs, self._job, task, rank, meeting_place)
                )
                worker.start()
                workers[ours] = worker
                theirs.close()
            return self._watch(task, workers)
        finally:
            for worker in workers.values():
                worker.kill()
            for connection, worker in workers.items():
                worker.join()
                connection.close()

    def _watch(self, task: Task, workers: dict[Connection, Any]) -> list[Record] | Failure:
        steps: dict[Connection, int | None] = dict.fromkeys(workers)
        records: dict[Connection, Record] = {}
        lifeline = [] if sys.platform == "win32" else [sys.stdin.fileno()]
        while running := [connection for connection in workers if connection not in records]:
            begun = [step for connection in running if (step := steps[connection]) is not None]
            patience, start = self._patience(task, is_training=len(begun) == len(running)), time.monotonic()
            ready = wait([*running, *lifeline], patience)
            if any(descriptor in ready for descriptor in lifeline):
                raise CallerLeft
            if not ready:
                return Failure("hang", min(begun, default=None), f"no progress for {patience:.0f} seconds")
            if task.library == "reference":
                self._slowest_stage = max(self._slowest_stage, time.monotonic() - start)
            for connection in (connection for connection in running if connection in ready):
                match _message(connection, workers[connection]):
                    case Record() as record:
                        records[connection] = record
                    case (detail, trace):
                        return Failure("error", steps[connection], detail, trace)
                    case index:
                        steps[connection] = index
        return [records[connection] for connection in workers]

    def _patience(self, task: Task, *, is_training: bool) -> float:
        if task.library == "reference":
            return _PATIENCE_WITH_ONE_DEVICE if is_training else _PATIENCE_WITH_SETUP
        least = _LEAST_PATIENCE if is_training or self._job.simulated else _PATIENCE_WITH_ONE_DEVICE  # NCCL
        return least + _SLOWDOWN_ALLOWED * self._slowest_stage


def _message(connection: Connection, worker: Any) -> Any:
    try:
        return connection.recv()
    except (EOFError, OSError):
        worker.join(5)
        return f"the process died with status {worker.exitcode}", ""


def _work(connection: Connection, job: Job, task: Task, rank: int, meeting_place: str) -> None:
    """Send each step's index as it begins, and then a record, or an error with its traceback."""
    try:
        connection.send(train(job, task, rank, meeting_place, connection.send))
    except Unsuitable as error:
        connection.send((str(error), ""))
    except BaseException as error:
        connection.send((_summary(error), users_traceback(error)))
    # Leaving would turn another rank's hang into a lost connection, and hide the first error.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    if "Original Traceback (most recent call last):" in lines:  # DataParallel's wrapping
        return f"{lines[-1]} ({lines[0].rstrip('.')})"
    return f"{type(error).__name__}: {lines[0]}".removesuffix(": ")
