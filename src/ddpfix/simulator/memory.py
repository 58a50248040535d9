"""A budget of tensor bytes for each GPU.

A storage is charged when it gets its tag. That misses what composite kernels keep for backward, and all that
backward computes, so a dispatch mode charges those. Workspaces, the allocator's cache and its rounding of
sizes are not counted.
"""

import threading
from typing import Any

import torch

_BLOCK = "_simulated_block"


class Budget:
    """The memory of one GPU. It raises torch's own error for an allocation that would pass `total`."""

    def __init__(self, index: int, total: int) -> None:
        self.index, self.total = index, total
        self.used = self.peak = 0
        self._lock = threading.RLock()  # the collector may free a block while this thread holds it

    def charge(self, storage: Any) -> None:
        """Count the storage here, at its present size, until it is freed."""
        if not isinstance(storage, torch.UntypedStorage) or storage.device.type != "cpu":
            return
        block, size = getattr(storage, _BLOCK, None), storage.nbytes()
        if block is None or block.budget is not self or block.size != size:
            del block
            setattr(storage, _BLOCK, None)
            setattr(storage, _BLOCK, self._allocate(size))

    def _allocate(self, size: int) -> "_Block":
        with self._lock:
            if self.used + size > self.total:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {_readable(size)}. GPU {self.index} has a total "
                    f"capacity of {_readable(self.total)} of which {_readable(self.total - self.used)} is "
                    "free. The GPU is simulated."
                )
            self.used += size
            self.peak = max(self.peak, self.used)
        return _Block(self, size)

    def release(self, size: int) -> None:
        with self._lock:
            self.used -= size

    def reset_peak(self) -> None:
        self.peak = self.used


class _Block:
    """One storage's share of a budget. Only the storage holds it, so both are freed together."""

    def __init__(self, budget: Budget, size: int) -> None:
        self.budget, self.size = budget, size

    def __del__(self) -> None:
        self.budget.release(self.size)


def budget_of(storage: Any) -> Budget | None:
    return getattr(getattr(storage, _BLOCK, None), "budget", None)


def _readable(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / 2**shift:.2f} {unit}"
    return f"{size} bytes"
