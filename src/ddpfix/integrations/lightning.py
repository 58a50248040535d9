"""Lightning's Trainer, and Fabric."""

from torch import nn

from ..torch_private.modules import children_of
from .base import Integration

_FABRIC_CHILD = "_forward_module"


class Lightning(Integration):
    """Both choose the devices. A LightningModule holds its Trainer, and Fabric wraps the model."""

    packages = ("lightning", "lightning_fabric", "pytorch_lightning")
    placing_modules = ("lightning.", "lightning_fabric.", "pytorch_lightning.")
    shared_modules = ("lightning.pytorch.trainer", "pytorch_lightning.trainer")

    def wrapped_child(self, module: nn.Module) -> str | None:
        is_fabrics = type(module).__module__.endswith("fabric.wrappers")
        return _FABRIC_CHILD if is_fabrics and _FABRIC_CHILD in children_of(module) else None
