"""Finds the line that next uses a tensor.

Autograd does not record who used a tensor, and a class of its own is the only hook that one tensor can
have. So a parameter that forward left out has one, until its first use or the backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from ..reporting import Location, calling_line
from ..torch_private.reducer import without_subclass_dispatch
from ..utils.compiling import uncompiled
from ..utils.trees import tensors_in

_LISTENERS: dict[int, Callable[[Location], None]] = {}  # by the id of a tensor


class FirstUses:
    def __init__(self) -> None:
        self.lines: dict[str, Location] = {}
        self._watched: list[torch.Tensor] = []

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        if type(tensor) in _WATCHED_CLASSES:
            _LISTENERS[id(tensor)] = partial(self.lines.__setitem__, name)
            tensor.__class__ = _WATCHED_CLASSES[type(tensor)]
            self._watched.append(tensor)

    def stop(self) -> None:
        for tensor in self._watched:
            _release(tensor)
        self._watched = []


@uncompiled
def _dispatch(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with without_subclass_dispatch():
        result = function(*args, **(kwargs or {}))
        if any(tensor.grad_fn is not None for tensor in tensors_in(result)):
            for tensor in list(tensors_in((args, kwargs))):
                if id(tensor) in _LISTENERS and (line := calling_line()):
                    _LISTENERS[id(tensor)](line)
                _release(tensor)
    return result


def _release(tensor: Any) -> None:
    if _LISTENERS.pop(id(tensor), None) is not None:
        tensor.__class__ = type(tensor).__base__


def _watched_class(plain: type) -> type:
    def released(method: str) -> Callable[..., Any]:
        def call(self: torch.Tensor, argument: Any) -> Any:
            _release(self)
            return getattr(self, method)(argument)

        return call

    copying = {method: released(method) for method in ("__deepcopy__", "__reduce_ex__")}
    return type(plain.__name__, (plain,), {"__torch_function__": classmethod(_dispatch), **copying})


_WATCHED_CLASSES: dict[type, Any] = {plain: _watched_class(plain) for plain in (nn.Parameter, torch.Tensor)}
