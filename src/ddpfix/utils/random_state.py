"""Snapshots of random number generators: torch's, Python's and NumPy's."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def is_generator(value: object) -> bool:
    """Whether it is a generator whose state can be saved. `SystemRandom` has none."""
    kind = type(value)
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    return kind is torch.Generator or (
        kind.__module__.startswith("numpy.random") and hasattr(kind, "shuffle")
    )


def saved_state(generator: Any) -> Callable[[], None]:
    """A function that puts back the present state of a generator, of `random` or of `numpy.random`."""
    state = _state_of(generator)
    return lambda: _set_state(generator, state)


def _state_of(generator: Any) -> Any:
    get_state = getattr(generator, "get_state", None) or getattr(generator, "getstate", None)
    return get_state() if get_state else generator.bit_generator.state


def _set_state(generator: Any, state: Any) -> None:
    if set_state := getattr(generator, "set_state", None) or getattr(generator, "setstate", None):
        set_state(state)
    else:
        generator.bit_generator.state = state


def global_generators() -> list[Any]:
    """Those of the host: torch's, Python's, and NumPy's if it is imported."""
    numpy = sys.modules.get("numpy")
    return [torch.default_generator, random, *([numpy.random] if numpy else [])]


class RandomState:
    """The state, at one moment, of the host's global generators and of those of the given GPUs."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._host = [(generator, _state_of(generator)) for generator in global_generators()]
        self._gpus = {device: torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"}

    def restore(self) -> None:
        for generator, state in self._host:
            _set_state(generator, state)
        for device, state in self._gpus.items():
            torch.cuda.set_rng_state(state, device)

    def has_same_host_state(self, other: "RandomState") -> bool:
        pairs = zip(self._host, other._host, strict=False)  # NumPy may have been imported in between
        return all(_comparable(ours) == _comparable(theirs) for (_, ours), (_, theirs) in pairs)

    def has_same_gpu_state(self, other: "RandomState", but: torch.device | None = None) -> bool:
        return all(
            device == but or torch.equal(state, other._gpus[device]) for device, state in self._gpus.items()
        )


def _comparable(state: Any) -> list[Any]:
    parts = state if isinstance(state, tuple) else (state,)
    return [part.tolist() if hasattr(part, "tolist") else part for part in parts]
