"""Entering and leaving a simulation."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import torch

from ..utils.sizes import bytes_in
from .machine import machine
from .patching import MonkeyPatches
from .requirements import check_can_simulate


@contextmanager
def simulate(gpus: int = 2, memory: int | str | None = None) -> Iterator[None]:
    """Give the code in this block `gpus` CUDA devices that compute on the CPU.

    Unmodified code, torch's DataParallel and DistributedDataParallel included, fails and succeeds
    as it does on real GPUs. Speed and asynchrony are not simulated. Threads started in the
    block share it; each process enters its own. Afterwards torch is as it was, and tensors that
    outlive the block are CPU tensors.

    `memory` is each GPU's budget for tensors, in bytes or as in "8GB". An allocation past it raises
    `torch.OutOfMemoryError`. Without one, memory is not counted.
    """
    check_can_simulate(gpus)
    budget = None if memory is None else bytes_in(memory)
    # Imported late, so that an older torch gets the error above and not an ImportError.
    from . import stand_ins
    from .allocations import Allocations
    from .mode import MODE

    # At import it builds tables of torch's functions, which must not hold our stand-ins.
    import_module("torch._dynamo")

    with machine.running(gpus, budget, MODE), MonkeyPatches() as patches, machine.simulating():
        stand_ins.install(patches)
        if budget is not None:
            patches.enter_context(Allocations())
            patches.enter_in_new_threads(Allocations)
        default_device = torch.get_default_device()
        try:
            yield
        finally:
            if torch.get_default_device().type == "cuda" != default_device.type:
                torch.set_default_device(None if default_device.type == "cpu" else default_device)
