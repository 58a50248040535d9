"""What `torch.cuda` and `torch.accelerator` ask of the driver."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint

from ..machine import machine
from ..patching import MonkeyPatches, Original
from ..tags import place_of
from .allocator import budget_at


@dataclass(frozen=True)
class DeviceProperties:
    """What `torch.cuda.get_device_properties` returns. The name must say that the GPU is simulated."""

    uuid: str
    total_memory: int
    name: str = "Simulated GPU"
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    # An A100's, since libraries choose kernels by them.
    clock_rate: int = 1_410_000
    memory_clock_rate: int = 1_215_000
    memory_bus_width: int = 5120
    L2_cache_size: int = 40 * 2**20
    shared_memory_per_block: int = 48 * 2**10
    shared_memory_per_multiprocessor: int = 164 * 2**10
    regs_per_multiprocessor: int = 65536


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def install(patches: MonkeyPatches) -> None:
    _install_initialization(patches)
    _install_devices(patches)
    patches.set(torch.backends.cuda, "is_built", _answer(True))
    patches.set(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", _answer(False))
    markers = dict.fromkeys(("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _answer(0))
    patches.set(torch.cuda.nvtx, "_nvtx", SimpleNamespace(**markers))
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device_and_dtype)

    # Both remember the first accelerator that they see.
    patches.set(torch.utils.checkpoint.DefaultDeviceType, "_default_device_type", None)
    torch.get_device_module.cache_clear()
    patches.callback(torch.get_device_module.cache_clear)


def _install_initialization(patches: MonkeyPatches) -> None:
    """Leave `_lazy_init` to torch, so that CUDA starts when it would, and refuses a later fork."""
    initialized_in: list[int] = []
    patches.set(torch._C, "_cuda_init", lambda: initialized_in.append(os.getpid()))
    patches.set(torch.cuda, "_is_in_bad_fork", lambda: initialized_in not in ([], [os.getpid()]))
    patches.set(torch.cuda, "_initialized", False)
    patches.set(torch.cuda, "_queued_calls", [])
    patches.set(torch.cuda, "_lazy_seed_tracker", torch._utils._LazySeedTracker())


def _install_devices(patches: MonkeyPatches) -> None:
    count, cuda = len(machine.gpus), torch.device("cuda")
    patches.set(torch._C, "_cuda_getDeviceCount", _answer(count))
    patches.set(torch.cuda, "_cached_device_count", count)
    patches.set(torch.cuda, "_get_device_properties", _properties)
    patches.set(torch._C, "_cuda_getArchFlags", _answer("sm_80"))
    patches.set(torch._C, "_cuda_canDeviceAccessPeer", lambda device, peer: device != peer)
    for name in ("_get_accelerator", "_accelerator_getAccelerator"):
        patches.set(torch._C, name, _answer(cuda))
    for name in ("_cuda_getDevice", "_accelerator_getDeviceIndex"):
        patches.set(torch._C, name, lambda: machine.gpu().index)
    for name in ("_cuda_setDevice", "_accelerator_setDeviceIndex"):
        patches.set(torch._C, name, _set_device)
    for name in ("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"):
        patches.set(torch._C, name, machine.exchange_current)
    for name in ("_exchange_device", "_maybe_exchange_device"):
        patches.set(torch.cuda, name, machine.exchange_current)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice", "_cuda_sleep", "_cuda_ipc_collect"):
        patches.set(torch._C, name, lambda *args: machine.check_usable())


def _properties(index: int) -> DeviceProperties:
    return DeviceProperties(f"simulated-{index}", budget_at(index).total)


def _set_device(index: int) -> None:
    machine.exchange_current(index)


def _group_by_device_and_dtype(
    original: Original, columns: list[list[Any]], with_indices: bool = False
) -> Any:
    """Optimizers and clipping sort their tensors with this, in C++."""
    rows_by_place: dict[Any, list[int]] = {}
    for row, tensor in enumerate(columns[0] if columns else ()):
        rows_by_place.setdefault(None if tensor is None else place_of(tensor), []).append(row)
    if not any(rows_by_place):
        return original(columns, with_indices)
    groups = {}
    for gpu, rows in rows_by_place.items():
        part = [[column[row] for row in rows] if column else [] for column in columns]
        for (device, dtype), (lists, indices) in original(part, with_indices).items():
            groups[gpu.device if gpu else device, dtype] = (lists, [rows[index] for index in indices])
    return groups
