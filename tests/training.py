"""Shared by the tests that write their own small training scripts."""

import torch
from torch import nn

import ddpfix

from .cases import Case
from .cases.case import WIDTH
from .oracle import assert_same_weights, fit, plain_sgd, reference_weights, trained_weights, weights_of
from .ranks import launch, succeeded

TINY_BUCKETS = {"bucket_cap_mb": 1e-6}  # one to a tensor


def batch(index, rank, rows=4):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(100 * index + rank))


def stack(depth=3):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def train(model, rank, steps=6):
    return one_device(model, [rank], steps)


def one_device(model, ranks, steps=6):
    """What `train` has to give on these ranks: their batches are joined into one."""

    def step(model, index, _):
        model(torch.cat([batch(index, rank) for rank in ranks])).square().mean().backward()

    return weights_of(fit(model, step, steps=steps, optimizer=plain_sgd(model)))


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def assert_trains_right(build, wrap=ddpfix.prepare, ranks=2, report_on=lambda model: model, **settings):
    """`build()` gives (model, step), as in the sample cases. Returns each rank's report."""
    case = Case(build.__name__, "reduction", ("ddp",), "cpu", build)

    def run(rank):
        models = []
        weights = trained_weights(case, lambda model: models.append(model) or wrap(model), rank)
        return weights, ddpfix.report(report_on(models[0]))

    outcomes = succeeded(launch(run, ranks=ranks, **settings))
    reference = {name: each for name, each in reference_weights(case, ranks).items() if each.size}
    for outcome in outcomes:
        assert_same_weights({name: each for name, each in outcome.value[0].items() if each.size}, reference)
    return [outcome.value[1] for outcome in outcomes]


def finding(report, name):
    (found,) = [each for each in report.findings if each.name == name]
    return found


def names(report):
    return {each.name for each in report.findings}


def warned(outcome, name):
    return [warning for warning in outcome.warnings if warning.startswith(f"ddpfix: {name}")]
