"""Hugging Face Accelerate."""

from torch import nn

from ..stack import CallStack
from .base import Integration


class Accelerate(Integration):
    """An `Accelerator` places the models that it prepares, and marks them."""

    packages = ("accelerate",)
    shared_modules = ("accelerate.accelerator",)

    def has_placed(self, model: nn.Module, caller: CallStack) -> bool:
        return bool(vars(model).get("_is_accelerate_prepared"))
