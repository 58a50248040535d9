"""Warns of a copy of the weights, such as an average's, that was made before the first broadcast."""

import gc
from collections.abc import Mapping, Sequence

import torch

from ..comm.collectives import checksums, is_readable
from ..reporting import Finding, Rule, calling_line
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


def find_early_copy(weights: Mapping[str, torch.Tensor], before: Sequence[int]) -> Finding | None:
    """After a broadcast. `before` has the checksums that the weights had."""
    after = checksums(list(weights.values()))
    changed = {
        name: old for name, old, new in zip(weights, before, after, strict=True) if old not in (new, 0)
    }
    if not changed:
        return None
    name = max(changed, key=lambda name: weights[name].numel())
    if not _has_copy(weights[name], changed[name]):
        return None
    gc.collect()
    if not _has_copy(weights[name], changed[name]):
        return None
    problem = f"A copy of {name} was made before the first rank's weights came. {COPIED_BEFORE_BROADCAST.why}"
    return COPIED_BEFORE_BROADCAST.finding(
        "", calling_line(), problem=problem, action="the copy was left as it is."
    )


def _has_copy(weight: torch.Tensor, checksum: int) -> bool:
    plain = (
        each
        for each in instances_of(torch.Tensor)
        if not torch.nn.parameter.is_lazy(each) and is_readable(each)
    )
    return checksum in checksums(
        [each for each in plain if (each.shape, each.dtype) == (weight.shape, weight.dtype)]
    )
