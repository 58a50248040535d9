"""The process that `verify` starts: it orders the runs and writes the verdict. It computes no step."""

import contextlib
import dataclasses
import functools
import os
import pickle
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import get_args

from ..simulator import why_unavailable
from ..torch_private.operators import COMPILER_PACKAGE
from .comparing import Comparer, Resynced
from .job import Failure, Record, Task, VerifyJob
from .processes import CallerLeft, RunLauncher
from .verdict import EngineName, Library, Run, Verdict

# Imported once here and not in every run. The first optimizer of a process imports torch._dynamo.
_PRELOADED = (COMPILER_PACKAGE, "ddpfix.simulator.mode", "ddpfix.simulator.stand_ins")


class _CannotVerify(Exception):
    """There is no reference to compare with. `verify` raises the message as a RuntimeError."""

    pass


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    result: Verdict | Exception
    try:
        result = _verdict(pickle.loads((folder / "job").read_bytes()), folder)
    except _CannotVerify as error:
        result = RuntimeError(str(error))
    except CallerLeft:
        shutil.rmtree(folder, ignore_errors=True)
        sys.exit(1)
    (folder / "result").write_bytes(pickle.dumps(result))
    os._exit(0)  # tearing torch down takes a good part of a second


def _verdict(job: VerifyJob, folder: Path) -> Verdict:
    if job.simulated and (reason := why_unavailable()):
        raise _CannotVerify(f"verify has fewer than {job.gpus} real GPUs here, and {reason}")
    launcher = RunLauncher(job, folder)
    _preload(launcher, _PRELOADED)
    first_task, first = _first_reference(launcher)
    _preload(launcher, tuple(first.libraries))

    runs: list[Run] = []
    notes = _notes_on(first_task, first)
    for engine in get_args(EngineName):
        task = dataclasses.replace(first_task, engine=engine)
        reference = first if task == first_task else _reference(launcher, task)
        comparer = Comparer(
            reference, functools.partial(_reference, launcher, dataclasses.replace(task, perturbed=True))
        )
        for library in get_args(Library):
            tried = dataclasses.replace(task, library=library)
            result = launcher.run(tried)
            if isinstance(result, Failure):
                run = Run(library, engine, result.outcome, result.step, None, result.detail, result.traceback)
            else:
                outcome, first_wrong, reason = comparer.compare(
                    result,
                    functools.partial(_run_resynced, launcher, tried, folder),
                    is_noisy=reference.draws_noise and not task.is_distributed,
                )
                run = Run(library, engine, outcome)
                if first_wrong is not None:
                    run = Run(
                        library,
                        engine,
                        outcome,
                        first_wrong.step,
                        first_wrong.parameter,
                        f"{first_wrong}{reason}",
                    )
                notes += result[0].warnings
            runs.append(run)
        notes += comparer.notes
    runs.sort(key=lambda run: run.library != "stock")
    return Verdict(first.model, job.gpus, job.simulated, tuple(runs), tuple(dict.fromkeys(notes)))


def _run_resynced(launcher: RunLauncher, task: Task, folder: Path) -> Resynced:
    """Repeat the reference and `task`, with the latter taking the reference's weights after each step."""
    with tempfile.TemporaryDirectory(dir=folder) as resync_folder:
        task = dataclasses.replace(task, resync_folder=Path(resync_folder))
        reference = _reference(launcher, dataclasses.replace(task, library="reference"))
        result = launcher.run(task)
    return None if isinstance(result, Failure) else (reference, result)


def _preload(launcher: RunLauncher, modules: tuple[str, ...]) -> None:
    for name in modules if launcher.forks else ():
        with contextlib.suppress(Exception):  # the run that needs it will say why
            import_module(name)


def _first_reference(launcher: RunLauncher) -> tuple[Task, Record]:
    """The run on one GPU, or on the CPU for code that works only there."""
    failures: dict[str, Failure] = {}
    for task in Task("reference", "DataParallel", "cuda"), Task("reference", "DataParallel", "cpu"):
        result = launcher.run(task)
        if not isinstance(result, Failure):
            return task, result[0]
        failures["one GPU" if task.home == "cuda" else "the CPU"] = result
        if result.outcome == "hang":
            break
    raise _no_reference(failures)


def _reference(launcher: RunLauncher, task: Task) -> Record:
    result = launcher.run(task)
    if isinstance(result, Failure):
        raise _no_reference({"one GPU" if task.home == "cuda" else "the CPU": result})
    return result[0]


def _no_reference(failures: dict[str, Failure]) -> _CannotVerify:
    accounts: dict[str, str] = {}
    for device, failure in failures.items():
        when = "before the first step" if failure.step is None else f"at step {failure.step}"
        is_our_own_message = failure.outcome == "error" and not failure.traceback
        account = f"On {device}, {when}:\n{failure.traceback or failure.detail}"
        accounts.setdefault(failure.detail, failure.detail if is_our_own_message else account)
    opening = "build and step have to train on one device before verify can compare them with several."
    return _CannotVerify("\n\n".join([opening, *accounts.values()]))


def _notes_on(task: Task, reference: Record) -> list[str]:
    notes = []
    if task.home == "cpu":
        notes.append(
            "As written, this code runs only on the CPU, so that is the one device. "
            "In the other runs, batches on the CPU were moved to the GPU, and their results back."
        )
    if reference.turned_off:
        notes.append(
            f"Turned off in every run, since they rightly differ: {', '.join(sorted(reference.turned_off))}."
        )
    return notes
