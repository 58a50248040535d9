"""Saves and restores the state of every global random generator."""

import random
import sys
from collections.abc import Sequence

import torch


class RandomState:
    """Of Python, NumPy, torch and the given GPUs."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        numpy = sys.modules.get("numpy")
        self._python, self._numpy = random.getstate(), numpy.random.get_state() if numpy else None
        self._cpu = torch.get_rng_state()
        self._gpus = {device: torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"}

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._gpus.items():
            torch.cuda.set_rng_state(state, device)

    def has_same_host_state(self, other: "RandomState") -> bool:
        is_same = self._python == other._python and torch.equal(self._cpu, other._cpu)
        if self._numpy is None or other._numpy is None:
            return is_same
        return (
            is_same and self._numpy[2] == other._numpy[2] and bool((self._numpy[1] == other._numpy[1]).all())
        )

    def has_same_gpu_state(self, other: "RandomState", but: torch.device | None = None) -> bool:
        return all(
            device == but or torch.equal(state, other._gpus[device]) for device, state in self._gpus.items()
        )
