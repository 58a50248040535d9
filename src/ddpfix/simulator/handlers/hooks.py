"""Hooks on tensors, which the engine calls with gradients that have no tag yet."""

from typing import Any

import torch
from torch import Tensor

from ..gradients import in_backward
from ..machine import Place
from ..tags import place_of, tag
from .signature import Args, Func, Kwargs, OpHandler


def _register_hook(func: Func, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args
    place_when_registered, is_leaf = place_of(tensor), tensor.is_leaf

    def arrive(gradient: Tensor | None) -> Place:
        # A leaf may have moved since. Holding it here would be a cycle, so ask its node.
        leaf = getattr(torch._C._current_autograd_node(), "variable", None) if is_leaf else None
        place = place_of(leaf) if isinstance(leaf, Tensor) else place_when_registered
        tag(gradient, place)
        return place

    return func(tensor, in_backward(hook, arrive))


def _register_post_accumulate_grad_hook(func: Func, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = args
    return func(tensor, in_backward(hook, place_of))


HANDLERS: dict[str, OpHandler] = {
    "register_hook": _register_hook,
    "register_post_accumulate_grad_hook": _register_post_accumulate_grad_hook,
}
