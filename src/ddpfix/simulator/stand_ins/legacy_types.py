"""`torch.cuda.FloatTensor` and the other legacy tensor types."""

from typing import Any

import torch

from ..machine import machine
from ..patching import MonkeyPatches

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _CudaTensorType(type):
    """The metaclass of `torch.cuda.FloatTensor` and the like, for construction and `isinstance`."""

    is_cuda = True
    is_sparse = False
    layout = torch.strided
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> torch.Tensor:
        return torch.empty(0, dtype=cls.dtype, device=machine.gpu().device if device is None else device).new(
            *args
        )

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_cuda and instance.dtype == cls.dtype


def install(patches: MonkeyPatches) -> None:
    for kind in _KINDS:
        name = f"{kind}Tensor"
        attributes = {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"}
        patches.set(torch.cuda, name, _CudaTensorType(name, (), attributes))
