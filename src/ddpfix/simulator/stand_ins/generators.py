"""A random generator for each GPU, so that dropout can be replayed and leaves the CPU's state alone."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..machine import Place, machine
from ..patching import MonkeyPatches
from .classes import with_simulated_instances

# From one seed, real GPUs draw the same numbers as each other, and others than the CPU.
_SEED_MASK = 0x5DEECE66


class GpuGenerator(torch._C.Generator):
    """A CPU generator that reports a GPU as its device.

    Its seed is masked, so that it draws other numbers than the CPU. `initial_seed` gives the unmasked seed.
    """

    _device: torch.device

    def __new__(cls, device: torch.device) -> "GpuGenerator":
        generator = super().__new__(cls)
        generator._device = device
        return generator

    def __init__(self, device: torch.device) -> None:
        pass

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._device

    def manual_seed(self, seed: int) -> "GpuGenerator":
        super().manual_seed(int(seed) ^ _SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return super().initial_seed() ^ _SEED_MASK

    def seed(self) -> int:
        return super().seed() ^ _SEED_MASK

    def clone_state(self) -> "GpuGenerator":
        clone = GpuGenerator(self._device)
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (self._device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


def draws_random_numbers(name: str) -> bool:
    if name.startswith("__"):
        return False
    operator = getattr(torch.ops.aten, name, None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, each).tags for each in overloads)


# Many kernels take no generator, so a GPU borrows the CPU's, and replicas run in parallel threads.
_cpu_generator_lock = threading.RLock()


def _renew_lock() -> None:
    global _cpu_generator_lock
    _cpu_generator_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _when_cpu_generator_is_free(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _cpu_generator_lock:
        return original(*args, **kwargs)


def run_with_generator_of(place: Place, func: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch._C.Generator):
                _check_generator(value, place)
                return func(*args, **kwargs)
        with _cpu_generator_lock:
            if place is None:
                return func(*args, **kwargs)
            borrowed, own = torch.default_generator, torch.cuda.default_generators[place.index]
            cpu_state = borrowed.get_state()
            borrowed.set_state(own.get_state())
            try:
                return func(*args, **kwargs)
            finally:
                own.set_state(borrowed.get_state())
                borrowed.set_state(cpu_state)

    return run


def _check_generator(generator: torch.Generator, place: Place) -> None:
    expected, found = "cpu" if place is None else "cuda", generator.device.type
    if found != expected:
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")


def _new_generator(device: Any = "cpu") -> GpuGenerator | None:
    gpu = machine.place_named(device)
    return None if gpu is None else GpuGenerator(gpu.device).manual_seed(torch._C.Generator().initial_seed())


def install(patches: MonkeyPatches) -> None:
    # torch.manual_seed seeds the GPUs too, also when it was called before the block.
    generators = tuple(GpuGenerator(gpu.device).manual_seed(torch.initial_seed()) for gpu in machine.gpus)
    patches.set(torch.cuda, "default_generators", generators)
    patches.set(torch, "Generator", with_simulated_instances(torch.Generator, _new_generator))
    for module in (torch, torch.random):
        for name in ("get_rng_state", "set_rng_state", "manual_seed"):
            patches.wrap(module, name, _when_cpu_generator_is_free)
