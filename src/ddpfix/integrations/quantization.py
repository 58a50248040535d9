"""Quantized models: torch's own, bitsandbytes', torchao's and transformers'."""

import torch
from torch import nn

from .base import Integration, Limitation

_PACKAGES = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized", "bitsandbytes", "torchao")
_QUANTIZED = Limitation("is quantized", is_whole=True)


class Quantization(Integration):
    """Quantized weights cannot be copied between GPUs. DDP still works, since it copies none."""

    def module_limitation(self, module: nn.Module) -> Limitation | None:
        is_quantized = type(module).__module__.startswith(_PACKAGES) or "hf_quantizer" in vars(module)
        return _QUANTIZED if is_quantized else None

    def tensor_limitation(self, tensor: torch.Tensor) -> Limitation | None:
        return _QUANTIZED if type(tensor).__module__.startswith(_PACKAGES) else None
