"""Whether this process can simulate GPUs."""

import re

import torch

from .machine import machine

OLDEST_TORCH = (2, 13)

# torch keeps a device's index in one signed byte.
MAX_GPUS = 127


def why_unavailable() -> str | None:
    """Why `simulate` cannot work in this process, with the remedy, or None if it can."""
    release = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    if release < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        return (
            f"simulate() needs torch {oldest} or newer, and this is torch {torch.__version__}. "
            f'Upgrade it with: pip install "torch>={oldest}". The rest of ddpfix works without that.'
        )
    if not machine.gpus and torch.cuda.is_available():
        return (
            "simulate() cannot work in a process that sees real GPUs. Hide them before Python starts: "
            'CUDA_VISIBLE_DEVICES="" python your_script.py'
        )
    return None


def check_can_simulate(gpus: int) -> None:
    if isinstance(gpus, bool) or not isinstance(gpus, int):
        raise TypeError(f"gpus must be a number of GPUs, as in simulate(gpus=2), but got {gpus!r}.")
    if not 1 <= gpus <= MAX_GPUS:
        raise ValueError(f"gpus must be from 1 to {MAX_GPUS}, as in simulate(gpus=2), but got {gpus}.")
    if machine.gpus:
        raise RuntimeError(
            f"simulate() is already active in this process, with gpus={len(machine.gpus)}. "
            "Leave that block before you enter another."
        )
    if reason := why_unavailable():
        raise RuntimeError(reason)
