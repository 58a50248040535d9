"""Finds the line that next uses a tensor, to name it in the finding about a parameter used outside forward.

Autograd does not record who used a tensor, and the only way to hook the operations on one tensor is to change
its class. So a parameter that forward left out has a subclass, until its first use or the backward pass.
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


class TensorWatcher:
    """Gives tensors a subclass that reports their next differentiable use, and then restores their class.

    One operation may use the parameters of several models, so a process has only one: `PROCESS.watcher`.
    """

    def __init__(self) -> None:
        self._callbacks: dict[int, Callable[[Location], None]] = {}  # by the id of a watched tensor
        self._subclasses = {plain: self._subclass_of(plain) for plain in (nn.Parameter, torch.Tensor)}

    def watch(self, tensor: torch.Tensor, on_use: Callable[[Location], None]) -> bool:
        """False if the tensor has a class of somebody else's, or is watched already."""
        subclass = self._subclasses.get(type(tensor))
        if subclass is not None:
            self._callbacks[id(tensor)] = on_use
            tensor.__class__ = subclass
        return subclass is not None

    def release(self, tensor: torch.Tensor) -> None:
        if self._callbacks.pop(id(tensor), None) is not None:
            tensor.__class__ = type(tensor).__bases__[0]

    def _subclass_of(self, plain: type) -> type:
        @uncompiled
        def dispatch(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with without_subclass_dispatch():
                result = function(*args, **(kwargs or {}))
                if any(tensor.grad_fn is not None for tensor in tensors_in(result)):
                    for tensor in list(tensors_in((args, kwargs))):
                        if id(tensor) in self._callbacks and (line := calling_line()):
                            self._callbacks[id(tensor)](line)
                        self.release(tensor)
            return result

        def releasing_first(method: str) -> Callable[..., Any]:
            def call(tensor: torch.Tensor, argument: Any) -> Any:
                self.release(tensor)
                return getattr(tensor, method)(argument)

            return call

        # A copy or a pickle must get the plain class.
        copying = {method: releasing_first(method) for method in ("__deepcopy__", "__reduce_ex__")}
        return type(plain.__name__, (plain,), {"__torch_function__": classmethod(dispatch), **copying})


class FirstUses:
    """The lines that first used one model's watched parameters, by the parameter's name."""

    def __init__(self, watcher: TensorWatcher) -> None:
        self.lines: dict[str, Location] = {}
        self._watcher = watcher
        self._watched: list[torch.Tensor] = []

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        if self._watcher.watch(tensor, partial(self.lines.__setitem__, name)):
            self._watched.append(tensor)

    def stop(self) -> None:
        for tensor in self._watched:
            self._watcher.release(tensor)
        self._watched = []
