"""CUDA graphs on two ranks."""

import atexit
import gc
import weakref

import torch
import torch.distributed as dist
from torch import nn

import ddpfix
from ddpfix.grad_sync.buckets import Buckets
from ddpfix.utils.instances import instances_of

from ..ranks import launch, run_ranks
from ..training import TINY_BUCKETS, batch, seeded, stack
from .test_one_gpu_ranks import (
    Steps,
    assert_right,
    convolutions,
    on_one_device,
    plain_step,
    train_with_a_graph,
)
from .waiting import graphed, on_side_stream

ON_NCCL = {"on_gpus": True, "group": True, "env": {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}}


def test_each_replay_averages_the_gradients():
    outcomes = launch(train_with_a_graph, lambda model: ddpfix.prepare(model, **TINY_BUCKETS), 1, **ON_NCCL)
    assert_right(outcomes, on_one_device(convolutions, plain_step, range(2), steps=13))


def test_noise_and_batch_norm_across_ranks_are_captured_while_they_are_watched():
    class Noisy(nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x))

    def run(rank):
        torch.cuda.set_device(rank)
        with on_side_stream():
            model = ddpfix.prepare(Noisy(convolutions()), sync_batch_norm=True)
            steps = Steps(model, 4, rank)
            steps.run(2)
        noise = graphed(lambda: (torch.randn(4, 8, device="cuda"), steps.step()))
        steps.run(2, noise)
        return [each.cpu() for each in model.state_dict().values()]

    torch.testing.assert_close(*run_ranks(run, **ON_NCCL), rtol=0, atol=0)


def test_one_rank_captures_calls_that_do_not_train():
    def run(rank):
        torch.cuda.set_device(rank)
        model, x, results = ddpfix.prepare(seeded(stack).cuda()), batch(0, 0).cuda(), []
        with on_side_stream(), torch.no_grad():
            expected = nn.Sequential(*model)(x)
        if rank == 0:
            graphed(torch.no_grad()(lambda: results.append(model(x))))()
            torch.testing.assert_close(results, [expected])
        return len(results)

    assert run_ranks(run, **ON_NCCL) == [1, 0]


def test_captured_buckets_outlive_a_new_layout():
    def run(rank):
        torch.cuda.set_device(rank)
        with on_side_stream():
            steps = Steps(model := ddpfix.prepare(seeded(stack).cuda()), 4, rank)
            steps.run(1)
        steps.run(1, graphed(steps.step))
        (captured,) = map(weakref.ref, instances_of(Buckets))
        model.append(nn.Linear(8, 8).cuda())
        steps.run(2)
        gc.collect()
        return captured() is not None, len(list(instances_of(Buckets)))

    assert run_ranks(run, **ON_NCCL) == [(True, 2)] * 2


def test_the_group_is_not_destroyed_at_exit_while_a_graph_may_hold_it():
    def run(rank):
        torch.cuda.set_device(rank)
        with on_side_stream():
            steps = Steps(ddpfix.prepare(stack().cuda()), 2, rank)
            steps.run(1)
        steps.run(1, graphed(steps.step))
        torch.cuda.synchronize()
        atexit._run_exitfuncs()
        return dist.is_initialized()

    assert run_ranks(run, **{**ON_NCCL, "group": None}) == [True, True]


def test_capturing_the_first_step_is_refused():
    def run(rank):
        torch.cuda.set_device(rank)
        with on_side_stream():
            plain = stack().cuda()
            Steps(plain, 1).run(1)  # cuBLAS cannot start in a capture
            steps = Steps(ddpfix.prepare(plain), 1, rank)
        steps.run(1, graphed(steps.step))

    for outcome in launch(run, **ON_NCCL):
        assert "Run one step before the capture" in outcome.traceback
