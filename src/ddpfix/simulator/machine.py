"""The simulated machine: its GPUs, and which of them is current in each thread."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

from .memory import Budget

CPU = torch.device("cpu")


@dataclass(eq=False)
class Gpu:
    """One GPU of one `simulate` block. It compares by identity, so a later block's GPU is another one."""

    index: int
    device: torch.device
    budget: Budget | None = None
    # False once its block has ended, which turns the tensors still on it into CPU tensors.
    present: bool = True

    def __str__(self) -> str:
        return str(self.device)


# Where a tensor is: a simulated GPU, or None for torch's own devices (the CPU and meta).
Place = Gpu | None


class CudaThreadState(threading.local):
    """What each thread has for itself. As under CUDA, a new thread starts on GPU 0."""

    current_index = 0
    # The GPU and the CPU operands of the operation that is running, for saved-tensor hooks.
    operation: tuple[Gpu, Sequence[torch.Tensor]] | None = None


class Machine:
    """The process's one simulation. `gpus` is empty exactly when no `simulate` block is active."""

    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self.thread = CudaThreadState()
        self.failure: str | None = None  # the message of a device-side assert, once there has been one
        self.rounds_by_batch = False
        self._mode: TorchFunctionMode | None = None

    @contextmanager
    def running(self, count: int, memory: int | None, mode: TorchFunctionMode) -> Iterator[None]:
        self.gpus = [
            Gpu(index, torch.device("cuda", index), None if memory is None else Budget(index, memory))
            for index in range(count)
        ]
        self.thread, self._mode = CudaThreadState(), mode
        try:
            yield
        finally:
            for gpu in self.gpus:
                gpu.present = False
            self.gpus, self.failure, self._mode = [], None, None

    def check_usable(self) -> None:
        """Call it wherever CUDA would launch a kernel, copy or wait."""
        if self.failure is not None:
            raise torch.AcceleratorError(self.failure)

    def is_mode_on(self) -> bool:
        """False inside a handler, and in a thread that the block did not start."""
        return self._mode in _get_current_function_mode_stack()

    @contextmanager
    def simulating(self) -> Iterator[None]:
        """Turn the mode on where it is off: in a new thread, or in Python that a kernel calls."""
        if self._mode is None or self.is_mode_on():
            yield
        else:
            with self._mode:
                yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Turn the mode off in this thread, and leave the others on."""
        modes = [_pop_mode() for _ in _get_current_function_mode_stack()][::-1]
        others = [mode for mode in modes if mode is not self._mode]
        for mode in others:
            _push_mode(mode)
        try:
            yield
        finally:
            for _ in others:
                _pop_mode()
            for mode in modes:
                _push_mode(mode)

    def gpu(self, index: int | None = None) -> Gpu:
        """The GPU with this index, or the current one. Using it initializes CUDA, as on real GPUs."""
        torch.cuda._lazy_init()
        if index is None or index == -1:
            index = self.thread.current_index
        if not 0 <= index < len(self.gpus):
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return self.gpus[index]

    def place_named(self, device: Any) -> Place:
        """The place that a `device` argument means: a device, a string or a bare index."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device):
            return self.gpu(device.index) if device.type == "cuda" else None
        if is_index(device):
            if device < 0:
                raise RuntimeError("Device index must not be negative")
            return self.gpu(int(device))
        return None

    def exchange_current(self, index: int) -> int:
        """Make a GPU current and return the index of the one that was. A negative index does nothing."""
        if index < 0:
            return -1
        previous, self.thread.current_index = self.thread.current_index, self.gpu(index).index
        return previous

    @contextmanager
    def current(self, place: Place) -> Iterator[None]:
        previous = self.thread.current_index
        if place is not None and place.present:
            self.thread.current_index = place.index
        try:
            yield
        finally:
            self.thread.current_index = previous


def is_index(value: Any) -> bool:
    """True for Python's and NumPy's integers."""
    return hasattr(value, "__index__") and not isinstance(value, bool | torch.Tensor)


def name_of(place: Place) -> str:
    return "cpu" if place is None else str(place)


machine = Machine()
