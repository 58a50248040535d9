"""Frees a rebound replica as soon as backward has no more use for it.

Rebinding makes reference cycles, which would keep a copy of the weights until the collector runs.
They cannot be broken when forward ends, since a checkpoint runs the replica's code again.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_private.modules import at_end_of_backward, backward_keeps_graph


class ReplicaKeepAlive:
    def __init__(self, undo: list[Callable[[], None]]) -> None:
        self._undo = undo

    def extend_over(self, result: torch.Tensor) -> torch.Tensor:
        """`result`, with a graph that keeps the replica whole."""
        if result.grad_fn is None or not torch.is_grad_enabled():
            return result
        # A node of its own, which the replica cannot reach even where it stored its result.
        result, held = result.clone(), [self]

        def release(gradients: Any) -> None:
            if not backward_keeps_graph():
                at_end_of_backward(held.clear)

        result.grad_fn.register_prehook(release)  # type: ignore[union-attr]
        return result

    def __del__(self) -> None:
        for step in self._undo:
            step()
