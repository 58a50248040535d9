"""DeepSpeed."""

import sys

import torch
from torch import nn

from ..stack import CallStack
from .base import Integration, Limitation


class DeepSpeed(Integration):
    """It exchanges the gradients itself, so ddpfix must add no engine."""

    def model_limitation(self, model: nn.Module, caller: CallStack) -> Limitation | None:
        # Below stage 3 it leaves no mark on the model, so look for its engine among the callers.
        engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
        if engine is None:
            return None
        for owner in (model, *(frame.variable("self") for frame in caller.in_modules("deepspeed."))):
            if isinstance(owner, engine) and any(vars(each) is vars(model) for each in owner.modules()):
                return Limitation("is run by DeepSpeed, which exchanges its gradients")
        return None

    def tensor_limitation(self, tensor: torch.Tensor) -> Limitation | None:
        return Limitation("is sharded by DeepSpeed") if hasattr(tensor, "ds_id") else None
