"""Runs a function in forked processes, which start with everything imported and cannot harm the next."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class Failure:
    message: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        # DataParallel puts the replica's traceback into the message, and the cause on its last line.
        lines = str(error).strip().splitlines() or [""]
        message = lines[-1] if lines[0].startswith("Caught ") else f"{type(error).__name__}: {lines[0]}"
        return cls(message[:200], "".join(traceback.format_exception(error)))


def in_processes(function: Callable[[int], Value], count: int, limit: float) -> list[Value | Failure]:
    """`function(index)` from each of `count` processes. Those that outlast `limit` seconds are killed."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(count)]
        processes = [context.Process(target=_run, args=(function, *each)) for each in enumerate(files)]
        deadline = time.monotonic() + limit
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            return [_result(each.exitcode, file) for each, file in zip(processes, files, strict=True)]
        finally:
            for process in processes:
                with contextlib.suppress(AttributeError):  # it never started
                    process.kill()
                    process.join()


def _run(function: Callable[[int], Any], index: int, file: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        result = function(index)
    except Exception as error:
        result = Failure.of(error)
    file.write_bytes(pickle.dumps(result))
    os._exit(0)  # tearing down a group with collectives in flight can block


def _result(status: int | None, file: Path) -> Any:
    if status == 0:
        return pickle.loads(file.read_bytes())
    return Failure("hung" if status is None else f"the process ended with status {status}")
