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


def unguarded_parts(model: nn.Module, busy: Collection[str]) -> list[str]:
    """The paths of the largest parts with no module of a busy class. A lone layer is not worth it."""
    modules = dict(model.named_modules())
    noisy = {""}
    for path in (path for path, module in modules.items() if type(module).__qualname__ in busy):
        while path not in noisy:
            noisy.add(path)
            path = path.rpartition(".")[0]
    # A ModuleList is never called, so its children stand for it.
    noisy |= {
        path
        for path, module in modules.items()
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and path.rpartition(".")[0] in noisy
    }
    return [
        path
        for path, module in modules.items()
        if path not in noisy and path.rpartition(".")[0] in noisy and children_of(module)
    ]


@contextlib.contextmanager
def suspended_in(
    parts: Sequence[nn.Module], modes: list[TorchFunctionMode], device: torch.device
) -> Iterator[None]:
    parts = [
        part for part in parts if CALL not in vars(part) and not isinstance(part, torch.jit.ScriptModule)
    ]
    try:
        for part in parts:
            vars(part)[CALL] = functools.partial(_rest, getattr(part, CALL), modes, device)
        yield
    finally:
        for part in parts:
            vars(part).pop(CALL, None)


def _rest(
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
