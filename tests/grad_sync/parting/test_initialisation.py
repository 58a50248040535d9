"""Layers that set their weights from the first batch."""

import torch
from torch import nn

import ddpfix

from ...cases.case import WIDTH
from ...oracle import assert_same_weights
from ...ranks import run_ranks
from ...training import stack
from .scripts import Run, observed


class Centred(nn.Module):
    """Takes its shift from the first batch that it sees."""

    def __init__(self, whole=lambda x: x):
        super().__init__()
        self.shift, self.is_ready, self.whole = nn.Parameter(torch.zeros(WIDTH)), False, whole

    def forward(self, x):
        if not self.is_ready:
            self.shift.data.copy_(-self.whole(x.detach()).mean(0))
            self.is_ready = True
        return x + self.shift


def test_weights_that_forward_initialises_end_equal():
    def at_once(run):
        return run.fit(run.prepare(nn.Sequential(Centred(), nn.LazyLinear(WIDTH), Centred(), stack(1))))

    def before_training(run):
        model = run.prepare(nn.Sequential(Centred(), stack(1)))
        with torch.no_grad():
            model(run.batch(9))
        return run.fit(model)

    def late(run):
        model = run.prepare(nn.Sequential(stack(1), Centred()), skip=("never-trained",))
        return run.fit(model, 20, loss=lambda x, index: model[: 1 + (index > 9)](x).square().mean())

    def from_the_whole_batch(run):
        return run.fit(run.prepare(nn.Sequential(Centred(ddpfix.gather), stack(1))))

    scripts = at_once, before_training, late, from_the_whole_batch
    first, second = run_ranks(lambda rank: [observed(each, Run((rank,))) for each in scripts], group=20)
    for script, (weights, said), (others, _) in zip(scripts, first, second, strict=True):
        assert ["ddpfix.gather(x)" in each for each in said] == [True] * (script is not from_the_whole_batch)
        assert_same_weights(weights, others)
    assert_same_weights(first[-1][0], observed(from_the_whole_batch, Run((0, 1)))[0])
