"""What the stack shows of torch's own functions. Their names and local variables are private."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..stack import CallStack, Frame
from .modules import CALL

_CHECKPOINT = "torch.utils.checkpoint"


def is_in_compiled_call(stack: CallStack) -> bool:
    return any(frame.code.co_name == "compile_wrapper" for frame in stack.in_modules("torch._dynamo"))


def is_in_checkpoint(stack: CallStack) -> bool:
    # Libraries call `get_device_states` by itself.
    return any(frame.code.co_name != "get_device_states" for frame in stack.in_modules(_CHECKPOINT))


def is_converting_module(stack: CallStack) -> bool:
    """Whether `Module.to`, `float` or the like is running."""
    return any(frame.code is nn.Module._apply.__code__ for frame in stack)


def called_module(frame: Frame) -> nn.Module | None:
    """The module whose hooks and forward this frame runs, if it is one of `Module.__call__`."""
    return frame.variable("self") if frame.code.co_name == CALL else None


def wrapper_arguments(stack: CallStack, ddp: nn.Module) -> tuple[object, object]:
    """The arguments and keywords that the wrapper's running call was given, and its moved copies of them."""
    moved = None
    for frame in stack:
        if frame.code is DistributedDataParallel.forward.__code__ and moved is None:
            moved = frame.variable("inputs"), frame.variable("kwargs")
        elif called_module(frame) is ddp:
            return (frame.variable("args"), frame.variable("kwargs")), moved
    return None, None


def replicating_wrapper(stack: CallStack) -> nn.DataParallel | None:
    """The `nn.DataParallel` that is making replicas now. None under `data_parallel()` or `replicate()`."""
    owners = (frame.variable("self") for frame in stack if frame.code.co_name == "replicate")
    return next((owner for owner in owners if isinstance(owner, nn.DataParallel)), None)


def running_function_nodes(frames: Iterable[Frame]) -> Iterator[Any]:
    """The autograd nodes of the custom Functions, reentrant checkpoints among them, that are in forward."""
    for frame in frames:
        if frame.code.co_name == "forward" and frame.code.co_varnames[:1] != ("self",):
            context = frame.first_argument()
            if isinstance(context, torch.autograd.function.BackwardCFunction):
                yield context


def running_checkpoints(stack: CallStack) -> Iterator[Any]:
    """For each non-reentrant `checkpoint` call that is running: the object that holds its `recompute_fn`."""
    for frame in stack.in_modules(_CHECKPOINT):
        if "gen" in frame.code.co_varnames:
            generator_frame = getattr(frame.variable("gen"), "gi_frame", None)
            if generator_frame and (record := generator_frame.f_locals.get("new_frame")) is not None:
                yield record
