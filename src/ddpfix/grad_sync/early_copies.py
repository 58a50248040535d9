"""Warns of a copy of the weights, such as an average's, that was made before the first broadcast."""

import gc
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..comm.collectives import checksums, is_readable
from ..reporting import Finding, Location, Rule, calling_line
from ..utils.instances import instances_of

COPIED_BEFORE_BROADCAST = Rule(
    name="copied-before-broadcast",
    what="Weights were copied, and then the first broadcast changed them.",
    why="The copy, an EMA or a target network say, keeps this rank's own initial values, so it differs "
    "between ranks.",
    example="ema = copy.deepcopy(model)  # with a different seed on each rank",
    remedy="Call torch.manual_seed(0) on every rank before you build the model.",
    patched=False,
)


class OverwrittenWeight(NamedTuple):
    """The largest weight that a broadcast has changed, as it was before."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    checksum: int
    occurrences: int  # among the model's weights
    line: Location | None

    @classmethod
    def find(cls, weights: Mapping[str, torch.Tensor], before: Sequence[int]) -> "OverwrittenWeight | None":
        """After a broadcast. `before` has the checksums that the weights had."""
        triples = zip(weights, before, checksums(list(weights.values())), strict=True)
        changed = {name: old for name, old, new in triples if old not in (new, 0)}
        if not changed:
            return None
        name = max(changed, key=lambda name: weights[name].numel())
        weight, checksum = weights[name], changed[name]
        return cls(name, weight.shape, weight.dtype, checksum, before.count(checksum), calling_line())

    def find_copy(self) -> Finding | None:
        """At the end of the first step. By then the script may have prepared the copy, or loaded into it."""
        if not self._has_copy():
            return None
        gc.collect()
        if not self._has_copy():
            return None
        rule = COPIED_BEFORE_BROADCAST
        problem = f"A copy of {self.name} was made before the first rank's weights came. {rule.why}"
        return rule.finding("", self.line, problem=problem, action="the copy was left as it is.")

    def _has_copy(self) -> bool:
        """Layers are often cloned from one that stays alive. A copy of the model has every clone."""
        alike = [
            each
            for each in instances_of(torch.Tensor)
            if not torch.nn.parameter.is_lazy(each) and is_readable(each)
            if (each.shape, each.dtype) == (self.shape, self.dtype)
        ]
        return checksums(alike).count(self.checksum) >= self.occurrences
