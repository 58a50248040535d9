"""Snapshots of random number generators: torch's, Python's and NumPy's."""

import contextlib
import copy
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_TORCH_GENERATOR = type(torch.default_generator)


def is_generator_class(kind: type) -> bool:
    """Whether its instances are generators whose state can be saved. `SystemRandom` has none."""
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    is_numpys = str(kind.__module__).startswith("numpy.random") and hasattr(kind, "shuffle")
    return is_numpys or issubclass(kind, _TORCH_GENERATOR)


def is_generator(value: object) -> bool:
    return is_generator_class(type(value))


def saved_state(generator: Any) -> Callable[[], None]:
    """A function that puts back the present state of a generator, of `random` or of `numpy.random`."""
    state = _state_of(generator)
    return lambda: _set_state(generator, state)


def copy_of(generator: Any, device: torch.device | None = None) -> Any:
    """Another generator in the same state. A GPU's is copied to `device`, if that is a GPU too."""
    if not isinstance(generator, _TORCH_GENERATOR):
        return copy.deepcopy(generator)
    is_moved = device is not None and device.type == generator.device.type
    duplicate = torch.Generator(device if is_moved else generator.device)
    copy_state(generator, duplicate)
    return duplicate


def copy_state(source: Any, target: Any) -> None:
    _set_state(target, _state_of(source))


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, _TORCH_GENERATOR):
        generator.manual_seed(seed)
    elif hasattr(generator, "seed"):
        generator.seed(seed)
    else:
        generator.bit_generator.state = type(generator.bit_generator)(seed).state


def advance(generator: Any) -> None:
    """Draw one number."""
    if isinstance(generator, _TORCH_GENERATOR):
        torch.rand((), generator=generator, device=generator.device)
    else:
        generator.random()


def digest(generator: Any, salt: int = 0) -> int:
    """A 32-bit number that stands for the generator's state."""
    return _digest_of(_state_of(generator), salt)


def _digest_of(state: Any, salt: int = 0) -> int:
    return zlib.crc32(bytes(state.tolist()) if isinstance(state, torch.Tensor) else pickle.dumps(state), salt)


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


def host_states() -> list[Any]:
    return list(map(_state_of, global_generators()))


@contextlib.contextmanager
def borrowed(states: list[Any]) -> Iterator[None]:
    """A block that draws from another process's `host_states`. Generators in those states are left alone."""
    restores = []
    for generator, state in zip(global_generators(), states, strict=False):
        if digest(generator) != _digest_of(state):
            restores.append(saved_state(generator))
            _set_state(generator, state)
    try:
        yield
    finally:
        for restore in restores:
            restore()


class RandomState:
    """The state, at one moment, of the host's global generators and of those of the given GPUs."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._host = [(generator, _state_of(generator)) for generator in global_generators()]
        self._digests = [digest(generator) for generator, _ in self._host]
        self._gpus = {device: torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"}

    def restore(self) -> None:
        for generator, state in self._host:
            _set_state(generator, state)
        for device, state in self._gpus.items():
            torch.cuda.set_rng_state(state, device)

    @contextlib.contextmanager
    def restored_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.restore()

    def has_changed(self) -> bool:
        has_gpu_drawn = any(
            not torch.equal(torch.cuda.get_rng_state(each), state) for each, state in self._gpus.items()
        )
        return has_gpu_drawn or self._digests != [digest(generator) for generator, _ in self._host]


class DeviceRandomState:
    """The state, at one moment, of the default generators of some devices."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._generators = {
            device: torch.cuda.default_generators[device.index]
            if device.type == "cuda"
            else torch.default_generator
            for device in devices
        }
        self._states = {device: generator.get_state() for device, generator in self._generators.items()}

    def changed_devices(self) -> frozenset[torch.device]:
        now = ((device, generator.get_state()) for device, generator in self._generators.items())
        return frozenset(device for device, state in now if not torch.equal(state, self._states[device]))

    def reseed(self) -> None:
        for generator in self._generators.values():
            reseed(generator, digest(generator))

    def restore(self) -> None:
        for device in self.changed_devices():
            self._generators[device].set_state(self._states[device])
