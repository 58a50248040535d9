"""The mode through which every torch call passes."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function

from .handlers import OpHandler, handler_for
from .machine import machine


class SimulatedCuda(TorchFunctionMode):
    """Passes each torch call to its handler, which applies CUDA's device rules and tags the results.

    It holds only a cache of handlers. All state is in `machine`, so one instance serves every thread and
    block.
    """

    def __init__(self) -> None:
        super().__init__()
        self._handlers: dict[Any, OpHandler | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if not machine.gpus:  # a thread that outlived the block
            return func(*args, **kwargs)
        try:
            handler = self._handlers[func]
        except KeyError:
            handler = self._handlers[func] = handler_for(func, written_in_python=_is_written_in_python(func))
        if handler is not None:
            return handler(func, args, kwargs)

        # A mode is off inside its own handler. It has to be on for the calls that a Python function
        # makes, and for all of backward, which starts from one.
        with self:
            for kind in types:
                if kind is not Tensor:
                    result = kind.__torch_function__(func, types, args, kwargs)
                    if result is not NotImplemented:
                        return result
            return redispatch_function(func, types, args, kwargs)


def _is_written_in_python(func: Callable[..., Any]) -> bool:
    # A C++ method that a Python method overrides dispatches under the override's name, so entering
    # that again would never end.
    if not isinstance(func, FunctionType):
        return False
    return not (func.__name__ in vars(torch._C.TensorBase) and vars(Tensor).get(func.__name__) is func)


# One for all blocks, since a pool's threads keep it on their stacks from one block to the next.
MODE = SimulatedCuda()
