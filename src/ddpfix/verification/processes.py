"""The processes of one run: start them, notice an error, a crash or a hang, and end them."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ..reporting.tracebacks import error_summary, users_traceback
from .job import Failure, Record, Task, VerifyJob
from .training import Unsuitable, train

# Seconds without progress after which a run has hung. A slow reference lengthens the other runs' limit.
SETUP_TIMEOUT = 600.0
STEP_TIMEOUT = 120.0
MIN_TIMEOUT = 15.0
SLOWDOWN_ALLOWED = 10
LOOPBACK = "127.0.0.1"


class CallerLeft(Exception):
    """The process that called `verify` was interrupted or killed."""


class RunLauncher:
    """Does one run at a time, each in new processes. None of them is alive when `run` returns or raises."""

    def __init__(self, job: VerifyJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        # Forking saves an import of torch for each run. The CUDA driver and macOS do not survive it.
        self.forks = job.simulated and sys.platform == "linux"
        self._context: Any = multiprocessing.get_context("fork" if self.forks else "spawn")
        self._slowest_stage = 0.0

    def run(self, task: Task) -> list[Record] | Failure:
        """Each rank's record, or the first thing that went wrong."""
        count = self._job.gpus if task.is_distributed and task.library != "reference" else 1
        init_method = Path(tempfile.mkdtemp(dir=self._folder), "store").as_uri()
        workers: dict[Connection, BaseProcess] = {}
        try:
            for rank in range(count):
                ours, theirs = self._context.Pipe()
                worker = self._context.Process(
                    target=_work, args=(theirs, self._job, task, rank, init_method)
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

    def _watch(self, task: Task, workers: dict[Connection, BaseProcess]) -> list[Record] | Failure:
        steps: dict[Connection, int | None] = dict.fromkeys(workers)
        records: dict[Connection, Record] = {}
        caller_pipe = [] if sys.platform == "win32" else [sys.stdin.fileno()]
        while running := [connection for connection in workers if connection not in records]:
            begun = [step for connection in running if (step := steps[connection]) is not None]
            timeout, start = self._timeout(task, is_training=len(begun) == len(running)), time.monotonic()
            ready = wait([*running, *caller_pipe], timeout)
            if any(descriptor in ready for descriptor in caller_pipe):
                raise CallerLeft
            if not ready:
                return Failure("hang", min(begun, default=None), f"no progress for {timeout:.0f} seconds")
            if task.library == "reference":
                self._slowest_stage = max(self._slowest_stage, time.monotonic() - start)
            for connection in (connection for connection in running if connection in ready):
                match _message(connection, workers[connection]):
                    case Record() as record:
                        records[connection] = record
                    case (detail, trace):
                        return Failure("error", steps[connection], detail, trace)
                    case int(index):
                        steps[connection] = index
        return [records[connection] for connection in workers]

    def _timeout(self, task: Task, *, is_training: bool) -> float:
        if task.library == "reference":
            return STEP_TIMEOUT if is_training else SETUP_TIMEOUT
        # On real GPUs the set-up includes starting CUDA and NCCL, which is slow.
        least = MIN_TIMEOUT if is_training or self._job.simulated else STEP_TIMEOUT
        return least + SLOWDOWN_ALLOWED * self._slowest_stage


def _message(connection: Connection, worker: BaseProcess) -> Record | tuple[str, str] | int:
    """The next thing that `_work` sent. A worker that died counts as one that sent an error."""
    try:
        return connection.recv()
    except (EOFError, OSError):
        worker.join(5)
        return f"the process died with status {worker.exitcode}", ""


def _work(connection: Connection, job: VerifyJob, task: Task, rank: int, init_method: str) -> None:
    """Send each step's index as it begins, and then a record, or an error with its traceback."""
    try:
        connection.send(train(job, task, rank, init_method, connection.send))
    except Unsuitable as error:
        connection.send((str(error), ""))
    except BaseException as error:
        connection.send((error_summary(error), users_traceback(error)))
    # Wait to be killed. Exiting would give a waiting rank a connection error, which would hide this result.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def kill_with_descendants(leader: "subprocess.Popen[bytes]") -> None:
    """For a process that was started in a session of its own."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader.pid)], capture_output=True)
    else:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is already empty
            os.killpg(leader.pid, signal.SIGKILL)
