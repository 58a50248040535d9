"""Warns when an optimizer has stepped on gradients that never left their rank."""

from collections.abc import Mapping

import torch

from ...reporting import Finding, Rule, calling_line
from ...reporting.wording import listed
from ..param_table import common_module
from .base import Monitor

UNEXCHANGED_STEP = Rule(
    name="unexchanged-step",
    what="An optimizer stepped on gradients that were not exchanged.",
    why="Each rank applied its own gradient, so the weights now differ between ranks.",
    example="with model.no_sync():\n    model(x).backward()\noptimizer.step()",
    remedy="Run the last forward and backward before each step through model(...), outside no_sync().",
    patched=False,
)


class UnexchangedStep(Monitor[None]):
    """Each rank sees this by itself, so nothing is collected."""

    rule = UNEXCHANGED_STEP

    def post_optimizer_step(
        self, optimizer: torch.optim.Optimizer, unexchanged: Mapping[str, torch.Tensor]
    ) -> Finding | None:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        names = [name for name, each in unexchanged.items() if id(each) in stepped and each.grad is not None]
        if not names:
            return None
        return self.rule.finding(
            common_module(names),
            calling_line(),
            problem=f"The step came before {listed(names)} were exchanged. {self.rule.why}",
            action="the step was not undone.",
            parameters=names,
        )
