"""`torch.cuda.FloatTensor` and its kin."""

from typing import Any

import torch

from ..machine import machine
from ..patching import Patches

_KINDS = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


class _CudaTensorType(type):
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


def install(patches: Patches) -> None:
    for kind in _KINDS:
        name = f"{kind}Tensor"
        attributes = {"dtype": getattr(torch, name).dtype, "__module__": "torch.cuda"}
        patches.set(torch.cuda, name, _CudaTensorType(name, (), attributes))
