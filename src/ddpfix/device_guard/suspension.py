"""Turns ddpfix's modes off inside the parts of a model that need none, so that they pay nothing."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..torch_private.modules import CALL, active_modes, children_of
from ..utils.trees import tensors_in


def unguarded_parts(model: nn.Module, guarded_classes: Collection[str]) -> list[str]:
    """The paths of the largest subtrees that hold no module of a guarded class.

    A single layer is left out: turning the modes off and on would cost as much as it saves.
    """
    modules = dict(model.named_modules())
    guarded = {""}
    for path in (path for path, module in modules.items() if type(module).__qualname__ in guarded_classes):
        while path not in guarded:
            guarded.add(path)
            path = path.rpartition(".")[0]
    # A ModuleList is never called, so its children stand for it.
    guarded |= {
        path
        for path, module in modules.items()
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and path.rpartition(".")[0] in guarded
    }
    return [
        path
        for path, module in modules.items()
        if path not in guarded and path.rpartition(".")[0] in guarded and children_of(module)
    ]


@contextlib.contextmanager
def suspended_in(
    parts: Sequence[nn.Module], modes: list[TorchFunctionMode], device: torch.device
) -> Iterator[None]:
    """In this block, a call of one of `parts` runs without `modes` if its inputs are all on `device`."""
    parts = [
        part for part in parts if CALL not in vars(part) and not isinstance(part, torch.jit.ScriptModule)
    ]
    try:
        for part in parts:
            vars(part)[CALL] = functools.partial(_call_without_modes, getattr(part, CALL), modes, device)
        yield
    finally:
        for part in parts:
            vars(part).pop(CALL, None)


def _call_without_modes(
    call: Callable[..., Any],
    modes: list[TorchFunctionMode],
    device: torch.device,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    has_stray = any(each.device != device for each in tensors_in((args, kwargs)))
    if has_stray or active_modes()[-len(modes) :] != modes:
        return call(*args, **kwargs)
    for mode in reversed(modes):
        mode.__exit__(None, None, None)
    try:
        return call(*args, **kwargs)
    finally:
        for mode in modes:
            mode.__enter__()
