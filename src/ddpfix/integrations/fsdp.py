"""torch's FSDP, and whatever else shards weights as DTensors."""

import torch
from torch import nn

from ..torch_private.modules import is_managed_by_fsdp
from .base import Integration, Limitation


class Fsdp(Integration):
    """No rank holds the whole model, so ddpfix must add no engine."""

    def module_limitation(self, module: nn.Module) -> Limitation | None:
        return Limitation("is sharded by FSDP") if is_managed_by_fsdp(module) else None

    def tensor_limitation(self, tensor: torch.Tensor) -> Limitation | None:
        return Limitation("is sharded (its weights are DTensors)") if hasattr(tensor, "device_mesh") else None
