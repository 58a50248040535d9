"""Copies from one device to another."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from ..gradients import note_outputs
from ..machine import CPU, Place, is_index, machine
from ..tags import place_of, tag, tensors_in, type_name
from .signature import Args, Func, Kwargs, OpHandler, argument


def move(tensor: Tensor, target: Place) -> Tensor:
    """A copy of `tensor` on `target`, even if it is there already."""
    with DisableTorchFunction():
        return _arrive(tensor.to(CPU, copy=True), place_of(tensor), target)


def _arrive(copy: Tensor, source: Place, target: Place) -> Tensor:
    """Tag a fresh copy with `target`, and make backward move its gradient back to `source`."""
    if source is not None or target is not None:
        machine.check_usable()
    tag(copy, target)
    with DisableTorchFunction():
        node = copy.grad_fn
    if node is not None and source is not target:
        note_outputs(node, [target])

        # Without a copy, the gradients before and after the move would share one storage, and so one tag.
        def move_back(leaving: tuple[Any, ...], arriving: tuple[Any, ...]) -> tuple[Any, ...] | None:
            if leaving[0] is None:
                return None
            return (move(tag(leaving[0], target), source), *leaving[1:])

        move_back.tags_its_gradients = True  # type: ignore[attr-defined]
        node.register_hook(move_back)
    return copy


def _finish(tensor: Tensor, result: Tensor, target: Place) -> Tensor:
    """`result` is `tensor` after whatever cast the call asked for, done on the CPU."""
    source = place_of(tensor)
    if result.is_meta:
        return result
    if result is tensor and source is not target:
        result = tensor.to(CPU, copy=True)
    return result if result is tensor else _arrive(result, source, target)


def _to(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    tensor = args[0]
    keyword = next((name for name in ("device", "tensor", "other") if kwargs.get(name) is not None), None)
    named = kwargs[keyword] if keyword else argument(args, kwargs, 1, "device")
    if isinstance(named, Tensor):
        target = place_of(named)
    elif isinstance(named, str | torch.device) or is_index(named):
        target = machine.place_named(named)
        if target is not None and keyword:
            kwargs = {**kwargs, keyword: CPU}
        elif target is not None:
            args = (tensor, CPU, *args[2:])
    else:
        target = place_of(tensor)
    return _finish(tensor, func(*args, **kwargs), target)


def _cuda(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    device = argument(args, kwargs, 1, "device")
    target = machine.gpu() if device is None else machine.place_named(device)
    if target is None:
        raise RuntimeError("Invalid device, must be cuda device")
    layout = {"memory_format": kwargs["memory_format"]} if "memory_format" in kwargs else {}
    return _finish(args[0], args[0].to(CPU, **layout), target)


def _cpu(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    return _finish(args[0], func(*args, **kwargs), None)


def _type(func: Func, args: Args, kwargs: Kwargs) -> Tensor | str:
    tensor, kind = args[0], argument(args, kwargs, 1, "dtype")
    if kind is None:
        return type_name(tensor)
    if isinstance(kind, torch.dtype):
        return _finish(tensor, func(*args, **kwargs), place_of(tensor))
    if isinstance(kind, str) and kind.startswith("torch.cuda."):
        on_cpu = kind.replace("cuda.", "", 1)
    elif getattr(kind, "is_cuda", False) is True:
        on_cpu = kind.dtype
    else:
        return _finish(tensor, func(*args, **kwargs), None)
    return _finish(tensor, tensor.type(on_cpu), place_of(tensor) or machine.gpu())


def _type_as(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    return _finish(args[0], func(*args, **kwargs), place_of(argument(args, kwargs, 1, "other")))


def as_source_for(destination: Tensor, source: Any) -> Any:
    """`source`, for a copy into `destination`. It is moved first, so that its gradient is moved back."""
    has_graph = isinstance(source, Tensor) and source.requires_grad and torch.is_grad_enabled()
    if has_graph and place_of(source) is not place_of(destination):
        return move(source, place_of(destination))
    return source


def _copy(func: Func, args: Args, kwargs: Kwargs) -> Tensor:
    if machine.failure is not None and any(map(place_of, tensors_in(args))):
        machine.check_usable()
    return func(args[0], *(as_source_for(args[0], arg) for arg in args[1:]), **kwargs)


HANDLERS: dict[str, OpHandler] = {
    "to": _to,
    "cuda": _cuda,
    "cpu": _cpu,
    "type": _type,
    "type_as": _type_as,
    "copy_": _copy,
}
