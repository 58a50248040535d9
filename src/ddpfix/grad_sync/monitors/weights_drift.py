"""Warns when the ranks no longer hold the same weights."""

from collections.abc import Mapping

import torch

from ...comm.collectives import checksums, is_plain
from ...reporting import Finding, Rule
from ...reporting.wording import ranks_phrase
from ..param_table import common_module
from .base import Monitor, Step, differing_ranks

WEIGHTS_DRIFT = Rule(
    name="weights-drift",
    what="The ranks no longer hold the same weights.",
    why="The gradients agree, so something else changed the weights on some ranks only.",
    example="if loss < 10: optimizer.step()",
    remedy="Step the optimizer and load checkpoints on all ranks alike, and do not write weights in forward.",
    patched=False,
)


class WeightsDrift(Monitor[list[int]]):
    """Compares a checksum of each weight. The finding names the first that differs, in the model's order."""

    rule = WEIGHTS_DRIFT

    def collect(self, step: Step) -> list[int]:
        return checksums(list(_weights(step).values()))

    def check(self, step: Step, by_rank: Mapping[int, list[int]]) -> Finding | None:
        differing = differing_ranks(list(_weights(step)), by_rank)
        names = [name for name in step.params.registration_order if name in differing]
        if not names:
            return None
        first = names[0]
        others = f", as do {len(names) - 1} more parameters" if len(names) > 1 else ""
        return self.rule.finding(
            common_module([first]),
            problem=f"At step {step.number}, {first} differs between rank {next(iter(by_rank))} and "
            f"{ranks_phrase(differing[first])}{others}. {self.rule.why}",
            action="the weights were left as they are, so the ranks now train different models.",
            parameters=names,
        )


def _weights(step: Step) -> dict[str, torch.Tensor]:
    pairs = zip(step.params.names, step.params.parameters, strict=True)
    return {name: weight for name, weight in pairs if is_plain(weight)}
