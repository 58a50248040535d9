"""`ddpfix simulate`.

The script runs under plain `python`, or under torchrun. `startup/sitecustomize.py` gives it its GPUs, and
also every Python process that it starts, as `mp.spawn` and Lightning do.
"""

import os
import uuid
from argparse import Namespace

from .handover import become_python
from .scripts import python_arguments, simulation_variables
from .terminal import say

_LOOPBACK = "127.0.0.1"


def run(arguments: Namespace) -> int:
    command = python_arguments(arguments)
    variables = simulation_variables(arguments.gpus, arguments.memory)
    gpus = f"{arguments.gpus} simulated GPU{'s' if arguments.gpus > 1 else ''}"
    say(f"running {command[command[0] == '-m']} on {gpus}{', one process to each' if arguments.ddp else ''}")
    if not arguments.ddp:
        become_python(command, variables)
    os.environ.update(variables)
    return _launch(command, arguments.gpus)


def _launch(command: list[str], gpus: int) -> int:
    """Run torchrun in this process. As a command, it would turn any failing status of the script into 1."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    script = command[:2] if command[0] == "-m" else command[:1]
    options = torchrun.parse_args(
        [
            f"--nproc-per-node={gpus}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={_LOOPBACK}:0",
            f"--rdzv-id={uuid.uuid4()}",
            "--rdzv-conf=is_host=1",
            f"--local-addr={_LOOPBACK}",
            *script,
        ]
    )
    options.training_script_args = command[
        len(script) :
    ]  # not through torchrun's parser, which would consume some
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
