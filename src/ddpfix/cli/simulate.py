"""`ddpfix simulate`.

The script runs under plain `python`, or under torchrun. `startup/sitecustomize.py` gives it its GPUs, and
also every Python process that it starts, as `mp.spawn` and Lightning do.
"""

import os
import sys
import uuid
from argparse import Namespace
from pathlib import Path

from .handover import HIDDEN_CUDA, become_python
from .terminal import CommandError, say

_LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def run(arguments: Namespace) -> int:
    command = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not command:
        raise CommandError("name the script to run, as in `ddpfix simulate --gpus 2 train.py`.")
    if not os.path.isfile(command[0]):
        raise CommandError(
            f"there is no file {command[0]}. Write `ddpfix simulate [OPTIONS] SCRIPT.py ARGS`."
        )
    variables = _variables(arguments.gpus, arguments.memory)
    gpus = f"{arguments.gpus} simulated GPU{'s' if arguments.gpus > 1 else ''}"
    say(f"running {command[0]} on {gpus}{', one process to each' if arguments.ddp else ''}")
    if not arguments.ddp:
        become_python(command, variables)
    os.environ.update(variables)
    return _launch(command, arguments.gpus)


def _variables(gpus: int, memory: int | None) -> dict[str, str]:
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables = {
        **HIDDEN_CUDA,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "DDPFIX_SIMULATED_GPUS": str(gpus),
        "DDPFIX_SIMULATED_MEMORY": str(memory or ""),
        "DDPFIX_SIMULATED_PREFIX": sys.prefix,
    }
    # Else gloo goes by the host's name, which a laptop often cannot resolve.
    if sys.platform in _LOOPBACK_INTERFACES and "GLOO_SOCKET_IFNAME" not in os.environ:
        variables["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACES[sys.platform]
    return variables


def _launch(command: list[str], gpus: int) -> int:
    """Run torchrun in this process. As a command, it would turn any failing status of the script into 1."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = torchrun.parse_args(
        [
            f"--nproc-per-node={gpus}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={_LOOPBACK}:0",
            f"--rdzv-id={uuid.uuid4()}",
            "--rdzv-conf=is_host=1",
            f"--local-addr={_LOOPBACK}",
            command[0],
        ]
    )
    options.training_script_args = command[1:]  # not through torchrun's parser, which would consume some
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # else torchrun sets it, and prints a long notice
    try:
        torchrun.run(options)
    except SignalException as interruption:
        return 128 + int(interruption.sigval)
    except ChildFailedError as error:
        # The ranks that torchrun stopped have a signal for their status. They are not the cause.
        first = min(error.failures.values(), key=lambda failure: (failure.exitcode < 0, failure.timestamp))
        say(f"rank {first.local_rank} ended with status {first.exitcode}")
        return first.exitcode if first.exitcode > 0 else 128 - first.exitcode
    return 0
