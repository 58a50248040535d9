"""`verify`: hand the user's functions to a new process, and leave none behind."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..simulator.machine import machine
from .job import INSIDE_VERIFY, VerifyJob
from .processes import kill_with_descendants
from .sending import pickled
from .verdict import Verdict

_MAX_GPUS = 16
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_")
_SUPERVISOR = """
import sys
sys.path[:] = sys.argv[2:]
from ddpfix.verification.supervisor import main
folder, sys.argv = sys.argv[1], sys.argv[:1]
main(folder)
"""


def verify(
    build: Callable[[], nn.Module], step: Callable[[Any, int, int], object], *, gpus: int = 2
) -> Verdict:
    """Train a few steps on one device, under stock DataParallel and DDP, and under ddpfix, and compare.

    `build()` returns a new model. `step(model, index, rank)` runs forward and backward on that step's
    and that rank's batch. The seed and the optimizer are `verify`'s. Both run in other processes, on
    real GPUs where there are `gpus` of them and on simulated ones otherwise.
    """
    _check_arguments(build, step, gpus)
    simulated = bool(machine.gpus) or torch.cuda.device_count() < gpus
    job = VerifyJob(
        pickled(build, step), gpus, simulated, str(torch.get_default_dtype()).removeprefix("torch.")
    )
    with tempfile.TemporaryDirectory(prefix="ddpfix-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        status = _supervise(folder, {**clean_environment(gpus, simulated), INSIDE_VERIFY: "1"})
        if not (folder / "result").exists():
            output = (folder / "output").read_text(errors="replace")[-4000:]
            raise RuntimeError(f"verify's process ended with status {status}. Its last output:\n{output}")
        result = pickle.loads((folder / "result").read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _check_arguments(build: object, step: object, gpus: object) -> None:
    if INSIDE_VERIFY in os.environ:
        raise RuntimeError(
            "verify was called while another verify was importing or running your code. "
            'Call it from a function, or under `if __name__ == "__main__":`.'
        )
    if isinstance(build, nn.Module) or not callable(build):
        raise TypeError(
            f"build must be a function that returns a new model, not a {type(build).__name__}. "
            "Write verify(lambda: MyModel(), step)."
        )
    if isinstance(step, nn.Module) or not callable(step):
        raise TypeError(f"step must be a function, step(model, index, rank), not a {type(step).__name__}.")
    if isinstance(gpus, bool) or not isinstance(gpus, int):
        raise TypeError(f"gpus must be a number of GPUs, as in gpus=2, but got {gpus!r}.")
    if not 2 <= gpus <= _MAX_GPUS:
        raise ValueError(f"gpus must be from 2 to {_MAX_GPUS}, but got {gpus}. Each takes a process.")


def clean_environment(gpus: int, simulated: bool) -> dict[str, str]:
    """This process's variables, without a launcher's, for a run on that many GPUs."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith((*_LAUNCHER_VARIABLES, "TORCHELASTIC_"))
    }
    # No more real GPUs than were asked for, since `prepare` and DataParallel take all that they see.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    kept["CUDA_VISIBLE_DEVICES"] = "" if simulated else ",".join(visible[:gpus])
    kept["NVIDIA_TF32_OVERRIDE"] = "0"  # its rounding would pass for a fault
    # With a fixed hash seed, a model that is built from a set is the same in every run.
    return {"PYTHONHASHSEED": "0", **kept}


def _supervise(folder: Path, environment: dict[str, str]) -> int:
    with (folder / "output").open("wb") as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-c", _SUPERVISOR, str(folder), *map(str, sys.path)],
            env=environment,
            stdin=subprocess.PIPE,  # the supervisor exits when this closes, as it does if we are killed
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    with supervisor:
        try:
            return supervisor.wait()
        finally:
            assert supervisor.stdin is not None
            supervisor.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                supervisor.wait(1)
            kill_with_descendants(supervisor)
