"""Buckets leave while backward is still running."""

import pytest
import torch.distributed as dist
from torch import nn

import ddpfix
from ddpfix.torch_private.reducer import collectives_so_far

from ..oracle import assert_same_weights
from ..ranks import run_ranks
from ..training import TINY_BUCKETS, batch, one_device, seeded, stack, train


def sent_before_the_first_layer(models, x, rank, skips):
    """How many buckets have left when backward reaches the first layer."""
    hidden = models[0][0](x)
    sent = []
    hidden.register_hook(lambda _: sent.append(collectives_so_far(dist.group.WORLD)))
    for layer in [*models[0][1:], *(layer for model in models[1:] for layer in model)]:
        hidden = hidden if skips and rank == 0 and layer is models[-1][-2] else layer(hidden)
    before = collectives_so_far(dist.group.WORLD)
    hidden.square().mean().backward()
    return sent[0] - before


@pytest.mark.parametrize("skips", [False, True], ids=["all used", "last layer skipped on one rank"])
@pytest.mark.parametrize(("count", "expected"), [(1, 6), (2, 13)], ids=["one model", "two models"])
def test_buckets_leave_during_backward(count, expected, skips):
    def run(rank):
        models = [ddpfix.prepare(stack(4), **TINY_BUCKETS) for _ in range(count)]
        layers = [nn.ModuleList(model) for model in models]
        return [sent_before_the_first_layer(layers, batch(index, rank), rank, skips) for index in range(4)]

    for sent in run_ranks(run, group=True):
        assert sent == [0, expected, expected, expected]  # the first pass shows the order


def test_small_models_share_one_all_reduce():
    def build():
        return nn.Sequential(*(stack(depth=1) for _ in range(5)))

    def run(rank):
        model = nn.Sequential(*map(ddpfix.prepare, seeded(build)))
        train(model, rank, steps=3)
        before = collectives_so_far(dist.group.WORLD)
        return train(model, rank, steps=3), collectives_so_far(dist.group.WORLD) - before

    reference = seeded(build)
    one_device(reference, [0, 1], steps=3)
    expected = one_device(reference, [0, 1], steps=3)
    for weights, count in run_ranks(run, group=True):
        assert_same_weights(weights, expected)
        assert count == 3
