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
    runner: TrialRunner, split: Scatter, whole: TrialRun, gather: Mapping[str, int | str], rules: GatherRules
) -> bool:
    """False too where it cannot tell: this needs room for the activations, and backward is not held still."""
    if whole.mode.has_noise_to_replay:
        return False
    runner.keeps_activations = True
    try:
        with contextlib.suppress(CannotGather, RuntimeError):
            whole = runner.run(split, None)
            _backward(whole.chunk_result.result, whole)
            chunks = [runner.run(split, index) for index in range(len(split.sizes))]
            if not any(run.chunk_result.error for run in (whole, *chunks)):
                gatherer = RuleGatherer([run.chunk_result for run in chunks], split.sizes, gather, rules)
                _backward(gatherer.join([run.chunk_result.result for run in chunks], "output"), whole)
                return not are_close(
                    _summed(chunks), _summed([whole]), min(_SLACK * rules.tolerance, _LOOSEST)
                )
        return False
    finally:
        runner.restore()


def _backward(result: Any, run: TrialRun) -> None:
    # The caller's own tensors and the model's may pass through a result, and must get no gradient.
    theirs = set(map(id, run.chunk_result.originals.values())) | run.chunk_result.originals.keys()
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
