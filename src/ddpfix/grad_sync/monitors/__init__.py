"""Safeguards that watch a run for faults which the exchange of gradients cannot repair.

To add one, write a `Monitor` with its `Rule` in a file of its own, and list it in `MONITORS`. `skip=`,
`ddpfix rules` and the page of findings take their names from that list.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...comm.channel import END_OF_BACKWARD, Channel
from ...reporting import Finding
from .base import Monitor, Step
from .identical_batches import IdenticalBatches
from .identical_noise import IdenticalNoise
from .never_trained import NeverTrained
from .unexchanged_step import UnexchangedStep

__all__ = ["MONITORS", "MonitorSet", "Step"]

MONITORS: tuple[type[Monitor[Any]], ...] = (
    NeverTrained,
    IdenticalBatches,
    IdenticalNoise,
    UnexchangedStep,
)


class MonitorSet:
    """The monitors of one model. What they collect travels together, in one host message."""

    def __init__(self, skip: Collection[str]) -> None:
        self._monitors = [kind() for kind in MONITORS if kind.rule.name not in skip]

    def pre_forward(self, step_number: int, inputs: object) -> None:
        for monitor in self._monitors:
            monitor.pre_forward(step_number, inputs)

    def close(self) -> None:
        for monitor in self._monitors:
            monitor.close()

    def check(self, step: Step, channel: Channel) -> list[Finding]:
        """A collective. It is sent even if no monitor is due here, since `skip=` may differ between ranks."""
        due = {monitor.rule.name: monitor for monitor in self._monitors if monitor.is_due(step)}
        messages: dict[int, dict[str, object]] = {}
        if step.has_all_ranks:
            own = {name: value for name, each in due.items() if (value := each.collect(step)) is not None}
            gathered = channel.all_gather(own, f"monitors of step {step.number}", END_OF_BACKWARD)
            messages = dict(zip(channel.ranks, gathered, strict=True))
        findings = []
        for name, monitor in due.items():
            by_rank = {rank: message[name] for rank, message in messages.items() if name in message}
            if (finding := monitor.check(step, by_rank)) is not None:
                findings.append(finding)
                self._monitors.remove(monitor)
        return findings

    def post_optimizer_step(
        self, optimizer: torch.optim.Optimizer, unexchanged: Mapping[str, torch.Tensor]
    ) -> list[Finding]:
        findings = (monitor.post_optimizer_step(optimizer, unexchanged) for monitor in self._monitors)
        return [finding for finding in findings if finding is not None]
