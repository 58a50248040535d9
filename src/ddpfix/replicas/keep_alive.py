"""Frees a rebound replica as soon as backward has no more use for it.

Rebinding makes reference cycles, which would keep a copy of the weights until the collector runs.
They cannot be broken when forward ends, since a checkpoint runs the replica's code again.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_private.modules import at_end_of_backward, backward_keeps_graph


class ReplicaKeepAlive:
    """Breaks a replica's cycles when the last reference to it goes. See [Note: Life of a replica]."""

    def __init__(self, cycle_breakers: list[Callable[[], None]]) -> None:
        self._cycle_breakers = cycle_breakers

    def attach_to(self, result: torch.Tensor) -> torch.Tensor:
        """`result`, with a graph that holds this object until a backward pass through it has ended."""
        if result.grad_fn is None or not torch.is_grad_enabled():
            return result
        # The clone makes a node that the replica cannot reach, even if it stored its own result.
        result, held = result.clone(), [self]

        def release(gradients: Any) -> None:
            if not backward_keeps_graph():
                at_end_of_backward(held.clear)

        result.grad_fn.register_prehook(release)  # type: ignore[union-attr]
        return result

    def __del__(self) -> None:
        for step in self._cycle_breakers:
            step()
