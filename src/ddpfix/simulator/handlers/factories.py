"""Functions that make a tensor, or a device, from arguments that need not be tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors

from ..machine import CPU, Place, is_index, machine
from ..tags import place_of, tensors_in
from .attributes import pinned
from .moves import move
from .operation import Operation
from .signature import Args, Func, Kwargs, OpHandler, argument


class Factory(Operation):
    """A function such as `torch.zeros`. It runs on the CPU, and its result gets the named device's tag."""

    def __call__(self, func: Func, args: Args, kwargs: Kwargs) -> Any:
        if kwargs.get("pin_memory"):
            return pinned(self(func, args, {**kwargs, "pin_memory": False}))
        device = kwargs.get("device")
        if device is None and func in _device_constructors():
            device = _default_device()
        gpu = self.place_without_device(args, kwargs) if device is None else machine.place_named(device)
        if gpu is not None and device is not None:
            kwargs = {**kwargs, "device": CPU}
        return self.make(gpu, func, args, kwargs)

    def place_without_device(self, args: Args, kwargs: Kwargs) -> Place:
        out = kwargs.get("out")
        return None if out is None else place_of(out)

    def make(self, gpu: Place, func: Func, args: Args, kwargs: Kwargs) -> Any:
        return self.run(gpu, func, args, kwargs)


class LikeFirstArgument(Factory):
    """`zeros_like`, `new_ones` and the like. Without `device=`, the result is with the first argument."""

    def place_without_device(self, args: Args, kwargs: Kwargs) -> Place:
        return place_of(argument(args, kwargs, 0, "input"))


class FromData(Factory):
    """`torch.tensor`, `as_tensor` and the like.

    The result may share memory with the data, so it is copied if its tag would otherwise move the data too.
    """

    def place_without_device(self, args: Args, kwargs: Kwargs) -> Place:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        return place_of(given[-1]) if given else None

    def make(self, gpu: Place, func: Func, args: Args, kwargs: Kwargs) -> Any:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if given and all(place_of(tensor) is gpu for tensor in given):
            return self.run(gpu, func, args, kwargs)
        result = func(*args, **kwargs)
        if result.is_meta or (gpu is None and not given):
            return result
        if result.is_leaf and not any(result is tensor for tensor in given):
            return move(result.detach(), gpu).requires_grad_(result.requires_grad)
        return move(result, gpu)


class LegacyNew(LikeFirstArgument):
    """`Tensor.new`, whose result is on that tensor's GPU. As under CUDA, it refuses a CPU tensor as data."""

    def make(self, gpu: Place, func: Func, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        if gpu is None or place_of(result) is gpu:
            return result
        if len(args) == 2 and isinstance(args[1], Tensor) and place_of(args[1]) is None:
            raise TypeError(f"expected a tensor on {gpu}, like the one that new() was called on (got cpu)")
        return move(result, gpu)


def _default_device() -> torch.device | None:
    # `with torch.device(...)` puts its mode below ours, where we would not see what it adds.
    for mode in _get_current_function_mode_stack():
        if isinstance(mode, DeviceContext):
            return mode.device
    return None


def _with_bare_index_as_gpu(func: Func, args: Args, kwargs: Kwargs) -> Any:
    if args and is_index(args[0]) and args[0] >= 0:
        args = (f"cuda:{args[0]}", *args[1:])
    if is_index(kwargs.get("device")) and kwargs["device"] >= 0:
        kwargs = {**kwargs, "device": f"cuda:{kwargs['device']}"}
    return func(*args, **kwargs)


def _parse_to(func: Func, args: Args, kwargs: Kwargs) -> Any:
    device, *rest = _with_bare_index_as_gpu(func, args, kwargs)
    for tensor in tensors_in((*args, *kwargs.values())):
        if gpu := place_of(tensor):
            device = gpu.device
    return (device, *rest)


_FROM_DATA = """
    tensor as_tensor asarray sparse_coo_tensor sparse_compressed_tensor sparse_csr_tensor sparse_csc_tensor
    sparse_bsr_tensor sparse_bsc_tensor
"""

HANDLERS: dict[str, OpHandler] = {
    **{func.__name__: Factory(func.__name__) for func in _device_constructors()},
    **{name: FromData(name) for name in _FROM_DATA.split()},
    "new": LegacyNew("new"),
    "device": _with_bare_index_as_gpu,
    "_parse_to": _parse_to,
}
