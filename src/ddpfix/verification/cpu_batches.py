"""For a `step` written on a machine without GPUs: the moves that it would make on one with them.

Without them nothing would reach a GPU, and every run would agree for no reason.
"""

from types import MethodType
from typing import Any

import torch
from torch import nn

from ..utils.trees import map_tensors, tensors_in


class CpuBatches:
    """A proxy for a model, layer or method. It moves a CPU batch to the GPU, and the result back.

    A call with any tensor already on a GPU passes through unchanged.
    """

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "_target", target)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._target)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = list(tensors_in((args, kwargs)))
        if not tensors or any(tensor.is_cuda for tensor in tensors):
            return self._target(*args, **kwargs)

        def to_gpu(tensor: torch.Tensor) -> torch.Tensor:
            may_be_lengths = tensor is not tensors[0] and tensor.ndim == 1 and tensor.dtype == torch.int64
            return tensor if may_be_lengths else tensor.cuda()

        args, kwargs = map_tensors(to_gpu, (args, kwargs))
        return map_tensors(torch.Tensor.cpu, self._target(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        if isinstance(value, torch.Tensor) and value.grad_fn is not None:
            return value.cpu()  # a term of the loss that forward left on the module
        is_own_method = isinstance(value, MethodType) and (name == "forward" or not hasattr(nn.Module, name))
        return CpuBatches(value) if is_own_method or isinstance(value, nn.Module) else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __getitem__(self, key: Any) -> Any:
        value = self._target[key]
        return CpuBatches(value) if isinstance(value, nn.Module) else value

    def __len__(self) -> int:
        return len(self._target)

    def __bool__(self) -> bool:
        return bool(self._target)
