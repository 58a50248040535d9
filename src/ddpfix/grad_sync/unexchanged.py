"""The last net: an optimizer has stepped on gradients that never left their rank."""

import torch

from ..reporting import calling_line
from ..reporting.wording import listed
from .evidence import common_module
from .model_state import ModelState
from .rules import UNEXCHANGED_STEP


def warn_of_unexchanged_step(member: ModelState, optimizer: torch.optim.Optimizer) -> None:
    """After the step, since Lightning accumulates inside `step(closure)`."""
    was_idle, member.is_idle = member.is_idle, True
    root = member.root()
    if root is None or member.terms.group.size() == 1:
        return
    if was_idle and member.params.has_newcomers(root):  # they had no hooks, and no call came through us
        member.refresh()
        suspects = member.unequal
    elif member.has_unsent_gradients:
        suspects = set(member.params.names)
    else:
        return
    stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    names = [
        name
        for name, parameter in zip(member.params.names, member.params.parameters, strict=True)
        if name in suspects and id(parameter) in stepped and parameter.grad is not None
    ]
    if names and UNEXCHANGED_STEP.name not in member.terms.skip:
        member.has_unsent_gradients = False
        member.terms.reporter.add(
            UNEXCHANGED_STEP.finding(
                common_module(names),
                calling_line(),
                problem=f"The step came before {listed(names)} were exchanged. {UNEXCHANGED_STEP.why}",
                action="the step was not undone.",
                parameters=names,
            )
        )
