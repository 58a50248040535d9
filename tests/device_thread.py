"""A device that computes on the CPU, and whose nodes autograd runs in a thread of their own, as a GPU's.

Adding it cannot be undone, so use it only in a rank's process, and before that runs any backward pass.
"""

import pytest
import torch

_add = getattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend", None)
needs_device_thread = pytest.mark.skipif(_add is None, reason="this torch has no devices written in Python")


def add_device():
    _add(rename="toy")
    torch.toy.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]  # a checkpoint asks


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="toy:0")
        tensor.held = values.detach().clone()
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(*(getattr(each, "held", each) for each in args), **(kwargs or {})))


class _ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, on_backward):
        ctx.on_backward = on_backward
        return OnDevice(x)

    @staticmethod
    def backward(ctx, gradient):
        ctx.on_backward()
        return gradient.held, None


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.held.clone()

    @staticmethod
    def backward(ctx, gradient):
        return OnDevice(gradient)


def to_device(x, on_backward=lambda: None):
    """`on_backward` runs in the device's thread."""
    return _ToDevice.apply(x, on_backward)


to_host = _ToHost.apply
