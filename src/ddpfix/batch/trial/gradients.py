"""Compares the gradients of a call, whole and split, where equal results do not imply equal gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...utils.trees import tensors_in
from ..closeness import are_close
from ..errors import ends_use_of_gpus
from ..gather.learned import GatherRules, RuleGatherer
from ..scatter import Scatter
from .runner import TrialRun, TrialRunner

_SLACK = 20  # sums over the batch cancel, so gradients round worse than results
_LOOSEST = 0.2


class GradientsMatch:
    """The chunks' gradients add up to the whole batch's."""


class GradientsDiffer:
    """They add up to something else."""


@dataclass(frozen=True)
class Inconclusive:
    """The comparison could not be made. It needs room for the activations, for one thing."""

    reason: str


def compare_gradients(
    runner: TrialRunner, scatter: Scatter, overrides: Mapping[str, int | str], rules: GatherRules
) -> GradientsMatch | GradientsDiffer | Inconclusive:
    try:
        whole = _run(runner, scatter, None)
        _backward(whole.chunk.result, whole)
        expected = _summed([whole])
        for weight in whole.weights:
            weight.grad = None
        runs = [_run(runner, scatter, index) for index in range(len(scatter.sizes))]
        gatherer = RuleGatherer([run.chunk for run in runs], scatter.sizes, overrides, rules)
        _backward(gatherer.gather([run.chunk.result for run in runs], "output"), whole)
        tolerance = min(_SLACK * rules.tolerance, _LOOSEST)
        return GradientsMatch() if are_close(_summed(runs), expected, tolerance) else GradientsDiffer()
    except Exception as error:  # the model's own backward may raise anything
        if ends_use_of_gpus(error):
            raise
        return Inconclusive(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}")
    finally:
        runner.restore()


def _run(runner: TrialRunner, scatter: Scatter, index: int | None) -> TrialRun:
    run = runner.run(scatter, index, keeps_activations=True)
    if run.chunk.error is not None:
        raise RuntimeError(str(run.chunk.error))
    return run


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
    samples = [torch.zeros(0, device=runs[0].chunk.device)]
    for copies in zip(*(run.weights for run in runs), strict=True):
        parts = [each.grad.to_dense().to(copies[0].device) for each in copies if each.grad is not None]
        total = sum(parts, torch.zeros_like(copies[0])).flatten()
        samples.append(total[:: 1 + len(total) // 1000].abs().float())
    return torch.cat(samples)
