"""Shapes of code from other libraries, each of which once went wrong. `sweeps/` runs the originals."""

import copy
import os

import torch
from torch import nn
from torch.nn import functional

import ddpfix

from ..conftest import gpus
from ..oracle import assert_same_weights, differing_weights, fit, plain_sgd, weights_of
from ..ranks import run_ranks
from .work import gpus_at_work


def batch(step):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(step)).cuda()


def trained(model, loss=lambda model, x: model(x).square().mean()):
    def step(model, index, rank):
        loss(model, batch(index)).backward()

    return weights_of(fit(model, step, steps=3, optimizer=plain_sgd(model)))


def assert_splits_rightly(build):
    """Returns the prepared model."""
    torch.manual_seed(0)
    plain = build().cuda()
    start, reference = weights_of(plain), trained(plain)
    assert differing_weights(start, reference) == list(reference)
    torch.manual_seed(0)
    model = ddpfix.prepare(build().cuda())
    with gpus_at_work() as working:
        assert_same_weights(trained(model), reference)
    assert {0, 1} <= working()
    assert all(finding.patched for finding in ddpfix.report(model).findings)
    return model


class RunsAgainInBackward(torch.autograd.Function):
    """As an adjoint solver does: only the weights that it is handed get a gradient."""

    @staticmethod
    def forward(context, layer, x, *weights):
        context.layer, context.x, context.weights = layer, x, weights
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            x = context.x.detach().requires_grad_()
            return None, *torch.autograd.grad(context.layer(x), (x, *context.weights), gradient)


class KnowsStockReplicas(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        if getattr(self.second, "_is_replica", False):
            weights = [each for each in vars(self.second).values() if torch.is_tensor(each)]
        else:
            weights = list(self.second.parameters())
        return RunsAgainInBackward.apply(self.second, self.first(x), *weights)


def test_code_that_looks_for_a_replicas_weights_finds_them(two_gpus):
    assert_splits_rightly(KnowsStockReplicas)


class ReplacesItsFlag(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("has_run", torch.tensor(0.0))

    def forward(self, x):
        if not self.has_run:
            self.has_run = torch.tensor(1.0)  # on the CPU
        return super().forward(x)


def test_buffer_replaced_by_a_cpu_tensor(two_gpus):
    model = assert_splits_rightly(lambda: nn.Sequential(ReplacesItsFlag()))
    assert model[0].has_run == 1


class DropsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.layer.raw_weight = self.layer.weight
        del self.layer.weight

    def forward(self, x):
        self.layer.weight = functional.dropout(self.layer.raw_weight, 0.5)
        return self.layer(x)


def test_weight_dropout_is_split(two_gpus):
    model = ddpfix.prepare(DropsWeights().cuda())
    start = weights_of(model)
    with gpus_at_work() as working:
        end = trained(model)
    assert {0, 1} <= working()
    assert differing_weights(end, start) == list(start)
    assert all(finding.patched for finding in ddpfix.report(model).findings)


class TrainsThroughAMethod(nn.Linear):
    def loss(self, x):
        return functional.linear(x, self.weight, self.bias).square().mean()


def test_method_that_leaves_gpus_idle_is_mentioned(two_gpus):
    plain = TrainsThroughAMethod(4, 4).cuda()
    model = ddpfix.prepare(copy.deepcopy(plain))
    assert_same_weights(*(trained(each, lambda model, x: model.loss(x)) for each in (model, plain)))
    assert any(note.startswith("loss() runs on the first GPU") for note in ddpfix.report(model).notes)


def test_worker_process_without_a_group_gets_no_false_findings():
    def work(rank):
        with gpus(2):
            model = assert_splits_rightly(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
            return ddpfix.report(model).findings

    no_launcher = dict.fromkeys(
        ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"]
    )
    with gpus(2):  # skips here, where there is no way to have two
        visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    assert run_ranks(work, ranks=1, env=no_launcher | visible) == [()]
