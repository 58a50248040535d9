"""Two GPUs for a command: real ones where the machine has them, else simulated ones."""

from collections.abc import Sequence

import torch

from ..simulator import OLDEST_TORCH, why_unavailable
from .handover import HIDDEN_CUDA, become_python

GPUS = 2


def has_real_gpus() -> bool:
    return torch.cuda.device_count() >= GPUS


def why_no_simulation(words: Sequence[str]) -> str | None:
    """Why GPUs cannot be simulated. If a real one is in the way, the command starts again without it."""
    if torch.cuda.is_available() and torch.__version__ >= ".".join(map(str, OLDEST_TORCH)):
        become_python(["-m", "ddpfix", *words], HIDDEN_CUDA)
    return why_unavailable()
