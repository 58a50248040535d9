"""Looks through the wrappers of torch and of other frameworks."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..integrations import INTEGRATIONS
from ..torch_private.modules import COMPILED_CHILD, children_of, is_compiled_wrapper, modules_of


def inside_wrappers(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The user's own model, and the DDP around it if there is one."""
    ddp = None
    while (name := _wrapped_child(model)) is not None:
        ddp = model if isinstance(model, DistributedDataParallel) else ddp
        model = children_of(model)[name]
    return model, ddp


def _wrapped_child(model: nn.Module) -> str | None:
    if isinstance(model, nn.DataParallel | DistributedDataParallel):
        return "module"
    if is_compiled_wrapper(model):
        return COMPILED_CHILD
    return next(filter(None, (each.wrapped_child(model) for each in INTEGRATIONS)), None)


@contextmanager
def without_compiled_wrappers(model: nn.Module) -> Iterator[bool]:
    """Puts each compiled child's own module in its place, and says whether there was one.

    Replicating a compiled wrapper writes through to the module inside, and empties its parameters.
    """
    places = [
        (children, name, child)
        for children in map(children_of, modules_of(model))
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
