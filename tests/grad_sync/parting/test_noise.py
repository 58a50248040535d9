"""Ranks that draw the same noise."""

import torch
import torch.nn.functional as F

import ddpfix

from ...ranks import run_ranks
from ...training import stack
from .scripts import Run, observed


def draw_noise(rank):
    noises = [
        lambda x: torch.randn_like(x),
        lambda x: x.new_empty(x.shape).normal_(),
        lambda x: torch.randint(100, (len(x), 1), device=x.device) / 100,
        lambda x: torch.bernoulli(torch.full_like(x, 0.5)),
        lambda x: F.dropout(x) * torch.rand(()).item(),
    ]

    def script(run, noise):
        model = run.prepare(stack(1), strict=True)
        if run.is_fixed:
            torch.manual_seed(torch.initial_seed() + ddpfix.rank())
        run.fit(model, loss=lambda x, _: model(x + noise(x)).square().mean())

    return [
        observed(lambda run, noise=noise: script(run, noise), Run((rank,), is_fixed, "cuda"))[1]
        for is_fixed in (False, True)
        for noise in noises
    ], "normal_" in vars(torch.Tensor)


def test_the_same_noise_on_all_ranks_is_named_and_dropout_is_not():
    for said, is_patched in run_ranks(draw_noise, group=True, on_gpus=True):
        assert [len(each) for each in said] == [1, 1, 1, 1, 0] + [0] * 5
        assert "identical-noise" in said[0][0]
        assert "torch.randn_like(x)" in said[0][0]
        assert not is_patched
