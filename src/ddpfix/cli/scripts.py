"""What `simulate` and `verify` share: the script to run, and the variables for `startup/`."""

import os
import sys
from argparse import Namespace
from pathlib import Path

from .handover import HIDDEN_CUDA
from .terminal import CommandError

_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def python_arguments(arguments: Namespace) -> list[str]:
    """`SCRIPT ARGS` or `-m MODULE ARGS`."""
    usage = f"ddpfix {arguments.command}"
    if arguments.module is not None:
        if not arguments.module:
            raise CommandError(f"name the module to run, as in `{usage} -m package.train`.")
        return ["-m", *arguments.module, *arguments.script]  # argparse parts the two at a `--`
    command = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not command:
        raise CommandError(f"name the script to run, as in `{usage} --gpus 2 train.py`.")
    if not os.path.isfile(command[0]):
        raise CommandError(f"there is no file {command[0]}. Write `{usage} [OPTIONS] SCRIPT.py ARGS`.")
    return command


def startup_variables() -> dict[str, str]:
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "DDPFIX_STARTUP_PREFIX": sys.prefix}
    # Else gloo goes by the host's name, which a laptop often cannot resolve.
    if sys.platform in _LOOPBACK_INTERFACES and "GLOO_SOCKET_IFNAME" not in os.environ:
        variables["GLOO_SOCKET_IFNAME"] = _LOOPBACK_INTERFACES[sys.platform]
    return variables


def simulation_variables(gpus: int, memory: int | None = None) -> dict[str, str]:
    own = {"DDPFIX_SIMULATED_GPUS": str(gpus), "DDPFIX_SIMULATED_MEMORY": str(memory or "")}
    return {**startup_variables(), **HIDDEN_CUDA, **own}
