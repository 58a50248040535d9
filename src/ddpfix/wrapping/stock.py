"""Looks through torch's own wrappers."""

from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def without_compiled_wrappers(model: nn.Module) -> Iterator[bool]:
    """Puts each compiled child's own module in its place, and says whether there was one.

    Replicating a compiled wrapper writes through to the module inside, and empties its parameters.
    """
    places = [
        (children, name, child)
        for children in map(children_of, model.modules())
        for name, child in children.items()
        if child is not None and is_compiled_wrapper(child)
    ]
    try:
        for children, name, child in places:
            children[name] = inside_wrappers(child)[0]
        yield bool(places)
    finally:
        for children, name, child in places:
            children[name] = child
