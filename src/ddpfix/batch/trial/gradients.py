"""Compares the gradients of a call, whole and split, where the model has a backward of its own."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...utils.trees import tensors_in
from ..closeness import are_close
from ..gather.learned import GatherRules, RuleGatherer
from ..gather.ops import CannotGather
from ..scatter import Scatter
from .runner import TrialRun, TrialRunner

_SLACK = 20  # sums over the batch cancel, so gradients round worse than results
_LOOSEST = 0.2


def gradients_differ(
    runner: TrialRunner,
    scatter: Scatter,
    whole: TrialRun,
    overrides: Mapping[str, int | str],
    rules: GatherRules,
) -> bool:
    """Also False where it cannot tell: this needs room for the activations, and backward may draw noise."""
    if whole.mode.has_noise_to_replay:
        return False
    runner.keeps_activations = True
    try:
        with contextlib.suppress(CannotGather, RuntimeError):
            whole = runner.run(scatter, None)
            _backward(whole.chunk.result, whole)
            chunks = [runner.run(scatter, index) for index in range(len(scatter.sizes))]
            if not any(run.chunk.error for run in (whole, *chunks)):
                gatherer = RuleGatherer([run.chunk for run in chunks], scatter.sizes, overrides, rules)
                _backward(gatherer.gather([run.chunk.result for run in chunks], "output"), whole)
                return not are_close(
                    _summed(chunks), _summed([whole]), min(_SLACK * rules.tolerance, _LOOSEST)
                )
        return False
    finally:
        runner.restore()


def _backward(result: Any, run: TrialRun) -> None:
    # The caller's own tensors and the model's may pass through a result, and must get no gradient.
    theirs = set(map(id, run.chunk.originals.values())) | run.chunk.originals.keys()
    ends = [each for each in tensors_in(result) if each.grad_fn is not None and id(each) not in theirs]
    steps = (torch.arange(each.numel(), device=each.device) % 1009 for each in ends)
    torch.autograd.backward(
        ends, [step.cos().reshape(end.shape).to(end.dtype) for step, end in zip(steps, ends, strict=True)]
    )


def _summed(runs: Sequence[TrialRun]) -> torch.Tensor:
    """A sample of every weight's gradient, in one tensor, so that those near zero set no scale."""
    samples = []
    for copies in zip(*(run.weights for run in runs), strict=True):
        parts = [each.grad.to_dense().to(copies[0].device) for each in copies if each.grad is not None]
        total = sum(parts, torch.zeros_like(copies[0])).flatten()
        samples.append(total[:: 1 + len(total) // 1000].abs().float())
    return torch.cat(samples)
