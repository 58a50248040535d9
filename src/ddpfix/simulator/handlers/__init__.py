"""What each torch function does with simulated devices. Handlers run with the mode off."""

from typing import Any

from . import attributes, factories, foreach, hooks, indexing, integers, losses, moves, sync_batch_norm
from .operation import Operation
from .signature import OpHandler, pass_through

__all__ = ["OpHandler", "handler_for"]

_BY_NAME: dict[str, OpHandler] = {
    **attributes.HANDLERS,
    **factories.HANDLERS,
    **indexing.HANDLERS,
    **integers.HANDLERS,
    **losses.HANDLERS,
    **moves.HANDLERS,
    **sync_batch_norm.HANDLERS,
}


def handler_for(func: Any, *, written_in_python: bool) -> OpHandler | None:
    """None for a function that is simulated by simulating the calls that it makes."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        return attributes.ACCESSORS.get((attribute, name), pass_through)
    if written_in_python:
        return hooks.HANDLERS.get(name)
    name = name.partition(".")[0]  # torch.ops adds the overload's name
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith("_foreach_"):
        return foreach.RowByRow(name)
    if name.startswith("new_") or name.endswith("_like"):
        return factories.LikeFirstArgument(name)
    return Operation(name)
