"""Which GPUs compute, on real ones as on simulated ones."""

import contextlib
import threading

import torch


@contextlib.contextmanager
def gpus_at_work():
    """Gives a function that returns the GPUs on which some layer with weights ran, trials left aside."""
    seen = set()

    def record(module, args, output):
        weight = next(iter(module._parameters.values()), None)
        if weight is not None and threading.current_thread() is not threading.main_thread():
            seen.add(weight.device.index)

    handle = torch.nn.modules.module.register_module_forward_hook(record)
    try:
        yield lambda: seen
    finally:
        handle.remove()
