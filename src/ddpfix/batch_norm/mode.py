"""Replaces each `F.batch_norm` that takes batch statistics, so that no layer's class has to change."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..stack import CallStack
from ..torch_private.frames import called_module
from ..torch_private.modules import STATISTICS_LAYER, break_graph, is_compiled_checkpoint, is_transformed
from ..utils.compiling import uncompiled
from .functional import NormArguments, WholeBatch, normalised

_FUNCTIONAL, _OPERATOR = nn.functional.batch_norm, torch.batch_norm
_OPERATOR_ARGUMENTS = ("input", "weight", "bias", "running_mean", "running_var", *NormArguments._fields[5:])


class BatchPart(Protocol):
    """One rank or replica, which has a part of the batch and can reach the others."""

    def whole_moments(self, values: Tensor, mode: "BatchNormMode", stack: CallStack) -> WholeBatch:
        """The moments of all parts' `values` together."""


class BatchNormMode(TorchFunctionMode):
    """Gives batch norm the whole batch's statistics. It leaves calls that use running statistics alone."""

    def __init__(self, part: BatchPart) -> None:
        super().__init__()
        self._part = part

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_batch_norm = func is _FUNCTIONAL or func is _OPERATOR
        if is_batch_norm and (args[5] if len(args) > 5 else kwargs.get("training")):
            return self._batch_norm(func, args, kwargs)
        if torch.compiler.is_compiling() and is_compiled_checkpoint(func):
            break_graph()  # it would be traced with no mode on, so it has to run uncompiled
        return func(*args, **kwargs)

    @uncompiled
    def _batch_norm(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        names = NormArguments._fields if func is _FUNCTIONAL else _OPERATOR_ARGUMENTS
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        call = NormArguments(**{name: given[name] for name in names if name in given})
        if is_transformed():
            raise RuntimeError(
                "ddpfix: sync_batch_norm=True cannot take batch statistics under torch.func. Use "
                "torch.autograd.grad, or put the layer in eval mode."
            )
        stack = CallStack()
        try:
            return normalised(call, self._part.whole_moments(call.input, self, stack))
        finally:
            stack.release()


def running_layer(stack: CallStack, path_of: Callable[[nn.Module], str | None]) -> str:
    """Names the batch norm that is running, in the same words on every rank or replica."""
    for module in map(called_module, stack):
        if module is not None and (path := path_of(module)) is not None:
            name = f"`{path}`" if path else "the model"
            return f"batch norm {name}" if isinstance(module, STATISTICS_LAYER) else f"a batch norm in {name}"
    return "a batch norm in the model"
