"""What a monitor is, and what it is given."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from ...reporting import Finding, Rule
from ..param_table import ParamTable

Collected = TypeVar("Collected")


class Step(NamedTuple):
    """One model on one rank when backward ends, before its gradients and buffers are made equal."""

    number: int
    root: nn.Module
    params: ParamTable
    buffers: Mapping[str, torch.Tensor]  # those that every rank has
    gradients: bytes  # each parameter's `GradKind` over all ranks: zero if none has a gradient for it
    reached: Sequence[
        int
    ]  # the parameters that this rank's pass gave a gradient, which a hook may have taken
    has_all_ranks: bool  # False under `Join`, once a rank has run out of batches


class Monitor(Generic[Collected]):
    """Watches one model's training for one fault that the exchange of gradients cannot repair.

    On each check step (see `schedule.py`), `collect` runs on every rank, and then `check` gets what all ranks
    collected. A monitor only reads: it changes no tensor, and calls no collective of its own.
    """

    rule: ClassVar[Rule]  # its name in `skip=` turns the monitor off

    def pre_forward(self, step_number: int, inputs: object) -> None:
        """Before each call that trains, on check steps."""

    def is_due(self, step: Step) -> bool:
        """Whether to collect and check. Nothing is collected unless `step.has_all_ranks`."""
        return step.has_all_ranks

    def collect(self, step: Step) -> Collected | None:
        """A small value that can be pickled, or None to send nothing."""
        return None

    def check(self, step: Step, by_rank: Mapping[int, Collected]) -> Finding | None:
        """`by_rank` is by global rank, in the group's order. After a finding, the monitor runs no more."""
        return None

    def post_optimizer_step(
        self, optimizer: torch.optim.Optimizer, unexchanged: Mapping[str, torch.Tensor]
    ) -> Finding | None:
        """After any optimizer's step, if some parameters may hold gradients that were not exchanged."""
        return None

    def close(self) -> None:
        """When the model's exchange ends."""
