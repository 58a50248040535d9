"""Optimizers from torch's `_apply_optimizer_in_backward`, which have to step on averaged gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..torch_private import reducer as private


class OptimizersInBackward:
    """Takes over from their hooks, as stock DDP does, and steps them when the exchange has ended."""

    def __init__(self) -> None:
        self._parameters: list[torch.Tensor] = []
        self._hooks: list[tuple[dict[int, Any], int, Callable[..., Any]]] = []  # table, key and hook
        self._seen = 0

    def take_over(self, parameters: Sequence[torch.Tensor]) -> None:
        """When backward begins. The script may add such optimizers at any time."""
        if (count := private.parameters_stepped_in_backward()) != self._seen:
            self.release()
            self._seen, self._parameters = count, list(filter(private.optimizers_in_backward, parameters))
            for parameter in self._parameters:
                for table, key in private.hooks_that_step(parameter):
                    self._hooks.append((table, key, table[key]))
                    table[key] = lambda *gradients: None

    def step(self) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                for optimizer in private.optimizers_in_backward(parameter):
                    optimizer.step()
                parameter.grad = None

    def release(self) -> None:
        for table, key, hook in self._hooks:
            if key in table:  # a stock wrapper removes them
                table[key] = hook
        self._parameters, self._hooks, self._seen = [], [], 0
