"""What torch asks of the caching allocator. Without a budget, all memory is always free."""

from types import SimpleNamespace
from typing import Any

import torch

from ..machine import machine
from ..memory import Budget
from ..patching import MonkeyPatches

_UNLIMITED = 16 << 30  # what is reported where no budget is set


def budget_at(index: int) -> Budget:
    return machine.gpu(index).budget or Budget(index, _UNLIMITED)


def _free_and_total(index: int) -> tuple[int, int]:
    budget = budget_at(index)
    return budget.total - budget.used, budget.total


def _stats(index: int) -> dict[str, Any]:
    budget = budget_at(index)
    zeros = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)
    empty = dict.fromkeys(("all", "small_pool", "large_pool"), zeros)
    in_use = {**empty, "all": {**zeros, "current": budget.used, "peak": budget.peak}}
    return {
        **dict.fromkeys(("allocation", "segment", "active", "inactive_split", "inactive_split_bytes"), empty),
        **dict.fromkeys(("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes"), in_use),
        **dict.fromkeys(("oversize_allocations", "oversize_segments"), zeros),
        **dict.fromkeys(("num_alloc_retries", "num_ooms"), 0),
    }


def install(patches: MonkeyPatches) -> None:
    patches.set(torch.cuda, "_cudart", SimpleNamespace(cudaMemGetInfo=_free_and_total))
    patches.set(torch._C, "_accelerator_getMemoryInfo", _free_and_total)
    patches.set(torch._C, "_accelerator_isAllocatorInitialized", torch.cuda.is_initialized)
    for name in ("_cuda_memoryStats", "_accelerator_getDeviceStats"):
        patches.set(torch._C, name, _stats)
    for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
        patches.set(torch._C, name, lambda index: budget_at(index).reset_peak())
    for name in (
        "_cuda_emptyCache",
        "_accelerator_emptyCache",
        "_cuda_resetAccumulatedMemoryStats",
        "_accelerator_resetAccumulatedStats",
        "_cuda_setMemoryFraction",
        "_cuda_clearCublasWorkspaces",
    ):
        patches.set(torch._C, name, lambda *args: None)
