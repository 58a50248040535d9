"""Backward passes that run in the caller's thread and in a device's at once, or that end in the device's."""

import threading
import time

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ddpfix
from ddpfix.grad_sync.model_state import ModelState

from ..cases.case import WIDTH
from ..device_thread import OnDevice, add_device, needs_device_thread, to_device, to_host
from ..oracle import assert_same_weights, fit, plain_sgd, weights_of
from ..ranks import launch, run_ranks
from ..training import TINY_BUCKETS, batch, finding, one_device, seeded, stack

pytestmark = needs_device_thread


def trained(model, step, ranks):
    return weights_of(fit(model, step, ranks=ranks, optimizer=plain_sgd(model)))


def zero_that_backward_reaches_last():
    """Its gradient arrives late and in the device's thread, so the pass ends there."""
    leaf = OnDevice(torch.zeros(())).requires_grad_()
    leaf.register_hook(lambda _: time.sleep(0.05))
    return to_host(leaf)


class TwoResults(nn.Module):
    def __init__(self, send=lambda x: x):
        super().__init__()
        self.side, self.main, self.send = nn.Linear(WIDTH, WIDTH), stack(), send

    def forward(self, x):
        return self.main(x), self.send(self.side(x))


def test_hooks_in_two_threads_take_turns():
    def step(model, index, rank):
        main, side = model(batch(index, rank))
        side = to_host(side) if isinstance(side, OnDevice) else side
        (main.square().mean() + side.square().mean()).backward()

    def run(rank):
        add_device()
        threads, running, most = set(), [], []

        def slowly(function):
            def call(*args):
                running.append(None)
                most.append(len(running))
                time.sleep(0.005)
                running.pop()
                return function(*args)

            return call

        def note_thread(x):
            return to_device(x, lambda: threads.add(threading.get_ident()))

        ModelState.on_output_gradient = slowly(ModelState.on_output_gradient)
        model = ddpfix.prepare(seeded(lambda: TwoResults(note_thread)), **TINY_BUCKETS)
        model.register_comm_hook(None, lambda state, bucket: slowly(allreduce_hook)(state, bucket))
        return trained(model, step, [rank]), threads - {threading.get_ident()}, max(most)

    for weights, other_threads, most in run_ranks(run, group=30):
        assert_same_weights(weights, trained(seeded(TwoResults), step, range(2)))
        assert (len(other_threads), most) == (1, 1)


def test_a_nested_pass_that_ends_in_another_thread_is_not_taken_for_the_outermost():
    def run(rank):
        add_device()

        def block(x):
            return model[2:](x) + (zero_that_backward_reaches_last() if rank else 0)

        def step(model, index, rank):
            checkpoint(block, model[:2](batch(index, rank)), use_reentrant=True).square().mean().backward()

        model = ddpfix.prepare(seeded(stack))
        return trained(model, step, [rank])

    for weights in run_ranks(run, group=10):
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def use_a_weight_directly(rank):
    add_device()
    model = ddpfix.prepare(nn.Linear(WIDTH, WIDTH, bias=False))
    loss = zero_that_backward_reaches_last() + (batch(0, rank) @ model.weight).sum()
    loss.backward()
    return ddpfix.report(model)


def test_a_finding_made_in_the_devices_thread_has_the_line_of_backward():
    for report in run_ranks(use_a_weight_directly, group=True):
        assert finding(report, "forward-bypassed").source == "loss.backward()"


def stall_after_one_step(rank):
    add_device()
    model = ddpfix.prepare(DistributedDataParallel(stack())).eval()  # so the ranks meet after backward
    (zero_that_backward_reaches_last() + model(batch(0, rank)).sum()).backward()
    if rank == 1:
        return time.sleep(3)
    model(batch(1, rank)).sum().backward()


def test_a_rank_that_first_met_the_others_in_the_devices_thread_still_says_where_it_is():
    error = launch(stall_after_one_step, group=3)[0].error
    assert "Rank 1 is at " in error
    assert "time.sleep(3)" in error
