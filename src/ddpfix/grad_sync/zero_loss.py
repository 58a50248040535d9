"""Notices backward on a new zero, as in `loss = torch.tensor(0.0, requires_grad=True)` for an empty batch.

Such a pass reaches no parameter, so no hook of autograd's runs, and the other ranks would wait for this one.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node

from ..comm.collectives import is_plain
from ..torch_private.reducer import running_node
from ..utils.autograd import nodes_behind
from ..utils.compiling import uncompiled
from ..utils.trees import tensors_in
from .backward import HOOK_LOCK


class BackwardInterceptor:
    """Wraps `torch.autograd.backward`, which `Tensor.backward` calls, until `remove`."""

    def __init__(
        self, passes_so_far: Callable[[], int], on_other_pass: Callable[[Any], None], enclosing: list[Node]
    ) -> None:
        """`on_other_pass` gets the losses of each call during which `passes_so_far` did not change.

        `enclosing` holds each node of a backward pass for as long as it runs a nested one.
        """
        original = self._original = torch.autograd.backward
        self._is_on = True

        @functools.wraps(original)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            before, node = passes_so_far(), _enter(enclosing)
            try:
                original(tensors, *args, **kwargs)
            finally:
                if node is not None:
                    with HOOK_LOCK:
                        enclosing.remove(node)
            if self._is_on and passes_so_far() == before:
                on_other_pass(tensors)

        torch.autograd.backward = self._wrapper = backward

    def remove(self) -> None:
        self._is_on = False
        if torch.autograd.backward is self._wrapper:  # somebody else may have wrapped ours
            torch.autograd.backward = self._original


@uncompiled
def _enter(enclosing: list[Node]) -> Node | None:
    if (node := running_node()) is not None:
        enclosing.append(node)
    return node


def is_new_zero(losses: object) -> bool:
    """Whether they are zero, and depend on nothing that trains: only on leaves that are zero too."""
    roots = list(tensors_in(losses))
    leaves = [root for root in roots if root.grad_fn is None]
    for node in nodes_behind(root.grad_fn for root in roots):
        if hasattr(node, "variable"):
            if isinstance(node.variable, nn.Parameter):
                return False
            leaves.append(node.variable)
    is_zero = (
        is_plain(each) and not isinstance(each, nn.Parameter) and not each.any() for each in leaves + roots
    )
    return bool(roots) and all(is_zero)
