"""Hugging Face Accelerate."""

from torch import nn

from ..stack import CallStack
from .base import Integration


class Accelerate(Integration):
    """An `Accelerator` places the models that it prepares, and marks them."""

    packages = ("accelerate",)
    shared_modules = ("accelerate.accelerator",)

    def has_placed(self, model: nn.Module, caller: CallStack) -> bool:
        return is_accelerates(model)


def is_accelerates(module: nn.Module) -> bool:
    """Whether `accelerator.prepare` returned this model or wrapper."""
    return bool(vars(module).get("_is_accelerate_prepared"))


def is_accelerate_calling(caller: CallStack) -> bool:
    return bool(caller.in_modules("accelerate.accelerator"))
