"""What one GPU can show of DDP: gloo ranks that share it, and a NCCL group of one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..cases.case import WIDTH
from ..conftest import gpus
from ..oracle import assert_same_weights, fit, plain_sgd, weights_of
from ..ranks import launch, run_ranks, succeeded
from ..training import TINY_BUCKETS, batch, seeded
from .waiting import graphed, on_side_stream, without_waiting

pytestmark = pytest.mark.one_gpu

_SLOW_CYCLES = 50_000_000  # some tens of milliseconds, which is far longer than the host needs for a pass
ALONE_ON_NCCL = {"ranks": 1, "on_gpus": True, "group": True, "env": {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}}


def convolutions(norm=nn.BatchNorm1d):
    layers = nn.Unflatten(1, (2, -1)), nn.Conv1d(2, 4, 3, padding=1), norm(4), nn.Tanh(), nn.Conv1d(4, 2, 1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(WIDTH, WIDTH)).cuda()


def on_one_device(build, step, ranks=(0,), steps=6):
    with gpus(1):
        model = seeded(build)
        return weights_of(fit(model, step, ranks=ranks, steps=steps, optimizer=plain_sgd(model)))


def plain_step(model, index, rank):
    model(batch(index, rank).cuda()).square().mean().backward()


def assert_right(outcomes, expected):
    for outcome in succeeded(outcomes):
        assert_same_weights(outcome.value, expected)
        assert [each for each in outcome.warnings if each.startswith("ddpfix")] == []


# Two gloo ranks


def test_two_ranks_train_a_convolution_on_a_side_stream():
    def run(rank):
        dist.init_process_group("gloo")
        with on_side_stream():
            model = ddpfix.prepare(seeded(convolutions, rank), **TINY_BUCKETS)
            fit(model, plain_step, ranks=[rank], steps=14, optimizer=plain_sgd(model))
        return weights_of(model)

    assert_right(launch(run, on_gpus=1), on_one_device(convolutions, plain_step, range(2), steps=14))


def two_branches():
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)).cuda()


def loss_of(layers, x):
    return layers[1](layers[0](x).tanh()).square().mean()


@pytest.mark.parametrize("as_views", [False, True], ids=["copies", "views"])
def test_a_bucket_waits_for_each_stream_that_wrote_one_of_its_gradients(as_views):
    """A bucket holds both gradients of the slow stream, and is completed by one of the default stream."""

    def run(rank):
        dist.init_process_group("gloo")
        side, default, waits = torch.cuda.Stream(), torch.cuda.current_stream(), set()
        wait_stream = torch.cuda.Stream.wait_stream

        def record(waiting, other):
            waits.add((waiting == default, other == default))
            wait_stream(waiting, other)

        def delay_on_side_stream(gradient):
            torch.cuda.set_stream(side)  # autograd has done so already, except on simulated GPUs
            torch.cuda._sleep(_SLOW_CYCLES)

        def step(model, index, rank):
            x = batch(index, rank).cuda()
            fast = loss_of(model[:2], x)
            with on_side_stream(side):
                slow = loss_of(model[2:], x)
            torch.cuda.Stream.wait_stream = record
            (fast + slow).backward()
            torch.cuda.Stream.wait_stream = wait_stream

        three_weights = 3 * 4 * WIDTH**2 / 2**20
        model = seeded(two_branches)
        for layer in model[:2]:
            layer.weight.register_hook(lambda _: torch.cuda.set_stream(default))
        for layer in model[2:]:
            layer.weight.register_hook(delay_on_side_stream)
        ddpfix.prepare(model, bucket_cap_mb=three_weights, gradient_as_bucket_view=as_views)
        return weights_of(fit(model, step, ranks=[rank], optimizer=plain_sgd(model))), waits

    def one_stream(model, index, rank):
        x = batch(index, rank).cuda()
        (loss_of(model[:2], x) + loss_of(model[2:], x)).backward()

    for weights, waits in run_ranks(run, on_gpus=1):
        assert_same_weights(weights, on_one_device(two_branches, one_stream, range(2)))
        assert waits == {(True, False), (False, True)}


# One NCCL rank. ddpfix takes over a wrapper in a group of any size, so its whole exchange runs.


def wrapped(model):
    ddpfix.prepare(wrapper := DistributedDataParallel(model, device_ids=[0], **TINY_BUCKETS))
    assert ddpfix.report(model).engine == "DistributedDataParallel"
    return wrapper


class Steps:
    """Trains on the batches of `plain_step`, in one tensor that a graph can capture."""

    def __init__(self, model, count, rank=0):
        self._batches = [batch(index, rank).cuda() for index in range(count)]
        self._model, self._optimizer, self._x = model, plain_sgd(model), self._batches[0].clone()

    def step(self):
        self._optimizer.zero_grad()
        self._model(self._x).square().mean().backward()
        self._optimizer.step()

    def run(self, count, step=None):
        for _ in range(count):
            self._x.copy_(self._batches.pop(0))
            (step or self.step)()


def test_after_three_steps_the_host_never_waits_for_the_gpu():
    def run(rank):
        steps = Steps(model := wrapped(seeded(convolutions)), 20)
        steps.run(3)
        with without_waiting():
            steps.run(17)
            with pytest.raises(RuntimeError, match="synchronizing"):
                next(model.parameters()).sum().item()
        return weights_of(model)

    assert_right(launch(run, **ALONE_ON_NCCL), on_one_device(convolutions, plain_step, steps=20))


def train_with_a_graph(rank, wrap, warm_up):
    torch.cuda.set_device(rank)
    with on_side_stream():
        model = seeded(convolutions)
        steps = Steps(wrap(model), warm_up + 12, rank)
        steps.run(warm_up)
    replay = graphed(steps.step)
    steps.run(6, replay)
    steps.run(3)
    steps.run(3, replay)
    return weights_of(model)


@pytest.mark.parametrize("warm_up", [1, 11])
def test_a_graph_captures_a_whole_step(warm_up):
    outcomes = launch(train_with_a_graph, wrapped, warm_up, **ALONE_ON_NCCL)
    assert_right(outcomes, on_one_device(convolutions, plain_step, steps=warm_up + 12))
