"""Keeps ddpfix's own bookkeeping out of `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ..torch_private.modules import is_dynamo_loaded

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, without its second of imports for scripts that never compile."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not disabled:
            if not is_dynamo_loaded():
                return function(*args, **kwargs)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return cast(Function, call)
