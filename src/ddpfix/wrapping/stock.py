"""Looks through torch's own wrappers."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..torch_private.modules import COMPILED_CHILD, children_of, is_compiled_wrapper


def inside_wrappers(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The user's own model, and the DDP around it if there is one."""
    ddp = None
    while isinstance(model, nn.DataParallel | DistributedDataParallel) or is_compiled_wrapper(model):
        ddp = model if isinstance(model, DistributedDataParallel) else ddp
        model = children_of(model)[COMPILED_CHILD if is_compiled_wrapper(model) else "module"]
    return model, ddp
