"""What a tensor says about where it is, and what it lets the host do with it."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from ..machine import machine
from ..tags import place_of, storage_of, tag, type_name
from .signature import Args, Func, Kwargs, OpHandler, pass_through

_PINNED = "_simulated_pinned"


def _device(func: Func, args: Args, kwargs: Kwargs) -> torch.device:
    gpu = place_of(args[0])
    return func(*args) if gpu is None else gpu.device


def _is_cuda(func: Func, args: Args, kwargs: Kwargs) -> bool:
    return place_of(args[0]) is not None


def _is_cpu(func: Func, args: Args, kwargs: Kwargs) -> bool:
    return place_of(args[0]) is None and func(*args)


def _get_device(func: Func, args: Args, kwargs: Kwargs) -> int:
    gpu = place_of(args[0])
    return func(*args) if gpu is None else gpu.index


def _get_grad(func: Func, args: Args, kwargs: Kwargs) -> Tensor | None:
    gradient = func(*args)
    return None if gradient is None else tag(gradient, place_of(args[0]))


def _set_grad(func: Func, args: Args, kwargs: Kwargs) -> None:
    tensor, gradient = args
    if isinstance(gradient, Tensor):
        home, given = place_of(tensor), place_of(gradient)
        advice = "Please ensure that the gradient and the tensor are on the same device"
        if home is not None and given is not None and home is not given:
            raise RuntimeError(
                f"attempting to assign a gradient located on device with index '{given.index}' "
                f"to a tensor located on device with index '{home.index}'. {advice}"
            )
        if home is not given:
            raise RuntimeError(
                f"attempting to assign a gradient with device type '{'cuda' if given else 'cpu'}' "
                f"to a tensor with device type '{'cuda' if home else 'cpu'}'. {advice}"
            )
    func(*args)


def _set_data(func: Func, args: Args, kwargs: Kwargs) -> None:
    tensor, data = args
    with DisableTorchFunction():
        is_trained = tensor.requires_grad and tensor.is_leaf and tensor.layout == torch.strided
        if is_trained and isinstance(data, Tensor) and place_of(data) is not place_of(tensor):
            # torch drops a leaf's AccumulateGrad node, and DDP's hooks with it, when its device or
            # dtype changes. It cannot see this change of device, so show it one of dtype.
            tag(tensor.grad, place_of(tensor))
            if torch._has_compatible_shallow_copy_type(tensor, data) and data.dtype == tensor.dtype:
                tensor.data = data.new_empty(0, dtype=torch.half if data.dtype != torch.half else torch.float)
    func(*args)


def _read(func: Func, args: Args, kwargs: Kwargs) -> Any:
    if machine.failure is not None and place_of(args[0]) is not None:
        machine.check_usable()
    return func(*args, **kwargs)


def _numpy(func: Func, args: Args, kwargs: Kwargs) -> Any:
    gpu = place_of(args[0])
    if gpu is None:
        return func(*args, **kwargs)
    if kwargs.get("force"):
        return func(*args, **kwargs).copy()
    raise TypeError(
        f"can't convert {gpu} device type tensor to numpy. "
        "Use Tensor.cpu() to copy the tensor to host memory first."
    )


def pinned(tensor: Tensor) -> Tensor:
    if place_of(tensor) is not None:
        raise RuntimeError(f"cannot pin '{type_name(tensor)}' only dense CPU tensors can be pinned")
    with DisableTorchFunction():
        setattr(storage_of(tensor), _PINNED, machine.gpu())
    return tensor


def _is_pinned(func: Func, args: Args, kwargs: Kwargs) -> bool:
    with DisableTorchFunction():
        return getattr(storage_of(args[0]), _PINNED, None) in machine.gpus


def _pin_memory(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    tensor = args[0]
    return tensor if _is_pinned(func, args, kwargs) else pinned(tag(tensor.clone(), place_of(tensor)))


def _record_stream(func: Func, args: Args, kwargs: Kwargs) -> None:
    if place_of(args[0]) is None:
        func(*args, **kwargs)


ACCESSORS: dict[tuple[str, str], OpHandler] = {
    ("device", "__get__"): _device,
    ("is_cuda", "__get__"): _is_cuda,
    ("is_cpu", "__get__"): _is_cpu,
    ("grad", "__get__"): _get_grad,
    ("_grad", "__get__"): _get_grad,
    ("grad", "__set__"): _set_grad,
    ("_grad", "__set__"): _set_grad,
    ("data", "__set__"): _set_data,
}

# They compute nothing, so devices do not matter to them.
_METADATA = """
    size dim numel stride storage_offset element_size data_ptr is_contiguous is_floating_point is_complex
    requires_grad_ untyped_storage set_ is_set_to
    is_same_size result_type _has_compatible_shallow_copy_type _set_grad_enabled
"""

HANDLERS: dict[str, OpHandler] = {
    **dict.fromkeys(_METADATA.split(), pass_through),
    **dict.fromkeys(("item", "tolist", "__bool__", "__int__", "__float__", "__index__"), _read),
    "get_device": _get_device,
    "numpy": _numpy,
    "pin_memory": _pin_memory,
    "is_pinned": _is_pinned,
    "record_stream": _record_stream,
}
