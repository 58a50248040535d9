"""Which GPUs compute, on real ones as on simulated ones."""

import contextlib

import torch


@contextlib.contextmanager
def gpus_at_work():
    """Gives a function that returns the GPUs on which a replica of a real call ran a trainable layer.

    A real replica's weights have a graph that leads to the model's. A trial's weights are leaves, and so
    are the model's own, so neither a trial nor a call that runs whole counts.
    """
    seen = set()

    def record(module, args, output):
        weights = (each for each in module._parameters.values() if each is not None)
        seen.update(each.device.index for each in weights if each.grad_fn is not None)

    handle = torch.nn.modules.module.register_module_forward_hook(record)
    try:
        yield lambda: seen
    finally:
        handle.remove()
