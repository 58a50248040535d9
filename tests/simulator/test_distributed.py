"""Stock DistributedDataParallel and collectives, in real processes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from ..cases import CASES
from ..oracle import fit_case
from ..ranks import launch, run_ranks


def on_own_gpu(function, backend="nccl"):
    def run(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group(backend)
        result = function(rank)
        dist.barrier()
        return result

    return run_ranks(run, on_gpus=True)


def train(name, rank=None, **ddp_kwargs):
    """As `rank` under DDP, or with no rank, on one GPU that averages over both ranks' batches."""
    if rank is None:
        model = fit_case(CASES[name], lambda model: model.cuda(), ranks=[0, 1])
    else:
        model = fit_case(CASES[name], lambda model: DDP(model.cuda(), [rank], **ddp_kwargs), ranks=[rank])
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def accepts_cpu_tensors(group=None):
    try:
        dist.all_reduce(torch.ones(1), group=group)
    except RuntimeError as error:
        assert "No backend type associated with device type cpu" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "backend, name, takes_cpu",
    [
        ("nccl", "nccl", False),
        ("gloo", "gloo", True),
        (None, "undefined", False),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", True),
    ],
)
def test_ddp_trains_to_the_weights_of_one_gpu(backend, name, takes_cpu):
    def run(rank):
        torch.testing.assert_close(train("healthy", rank), train("healthy"))
        objects = [None, None]
        dist.all_gather_object(objects, {"rank": rank})
        beside = dist.new_group(backend="gloo")
        return dist.get_backend(), accepts_cpu_tensors(), accepts_cpu_tensors(beside), objects

    assert on_own_gpu(run, backend) == 2 * [(name, takes_cpu, True, [{"rank": 0}, {"rank": 1}])]


def test_ddp_trains_with_detailed_debugging():
    def run(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        torch.testing.assert_close(train("healthy", rank), train("healthy"))
        objects = [None, None]
        dist.all_gather_object(objects, rank)
        return objects

    assert run_ranks(run, on_gpus=True) == 2 * [[0, 1]]


def test_ddp_goes_wrong_as_reported():
    def run(rank):
        with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
            train("output_left_out_of_loss", rank)
        with pytest.raises(RuntimeError, match="Expected to mark a variable ready only once"):
            train("parameter_used_outside_forward", rank, find_unused_parameters=True)
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            DDP(nn.Linear(2, 2))
        return train("unfrozen_after_wrapping", rank)

    assert not torch.allclose(*on_own_gpu(run), atol=1e-3)


@pytest.mark.parametrize(
    "backend, message",
    [("nccl", "Duplicate GPU detected : rank 0 and rank 1"), ("gloo", "to be on the same device")],
)
def test_all_ranks_on_the_first_gpu(backend, message):
    def run(rank):
        dist.init_process_group(backend)
        train("model_and_batch_sent_to_first_gpu", rank)

    assert message in launch(run, on_gpus=True)[1].error


def test_collectives_keep_tensors_on_their_gpu():
    def run(rank):
        mine, stacked = torch.tensor([rank, 4.0]).cuda(), torch.empty(2, 2).cuda()
        dist.all_gather_single(stacked, mine)
        future = dist.all_reduce(mine, dist.ReduceOp.AVG, async_op=True).get_future()
        doubled = future.then(lambda done: done.value()[0] * torch.full((2,), 2, device="cuda")).wait()
        return stacked.tolist(), doubled.tolist(), doubled.device.index

    assert on_own_gpu(run) == [([[0, 4], [1, 4]], [1, 8], rank) for rank in (0, 1)]


def test_a_group_can_be_bound_to_a_gpu():
    def run(rank):
        dist.init_process_group(device_id=torch.device("cuda", rank))
        group, total = dist.new_group([0, 1]), torch.ones(1, device=rank)
        dist.all_reduce(total, group=group)
        dist.barrier()
        result = dist.get_backend(group), group.bound_device_id.index, total.item()
        dist.destroy_process_group()
        return result

    assert run_ranks(run, on_gpus=True) == [("nccl", rank, 2) for rank in (0, 1)]


def test_sync_batch_norm_normalizes_over_both_ranks():
    def step(norm, rows):
        torch.manual_seed(0)
        x, slope = torch.randn(2, 5, 3, 4).cuda()
        nn.init.normal_(norm.weight)
        x = x[rows].requires_grad_()
        output = norm.cuda()(x)
        (output.tanh() * slope[rows]).sum().backward()
        return output, x.grad, norm.running_var, torch.stack([norm.weight.grad, norm.bias.grad])

    def run(rank):
        rows = slice(2) if rank == 0 else slice(2, 5)
        output, gradient, variance, trained = step(nn.BatchNorm1d(3), slice(5))
        synced = step(nn.SyncBatchNorm(3), rows)
        dist.all_reduce(synced[-1])
        torch.testing.assert_close(synced, (output[rows], gradient[rows], variance, trained))
        return synced[1].device.index

    assert on_own_gpu(run) == [0, 1]


def test_comm_hooks_get_buckets_on_the_gpu():
    def run(rank):
        power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        results = []
        for state, hook in ((None, default_hooks.fp16_compress_hook), (power, powerSGD_hook.powerSGD_hook)):
            model = DDP(nn.Linear(8, 8, bias=False).cuda(), gradient_as_bucket_view=True)
            model.register_comm_hook(state, hook)
            for _ in range(4):
                model.zero_grad()
                model(torch.full((1, 8), 1.0 + rank).cuda()).sum().backward()
            gradient = model.module.weight.grad
            results.append((gradient.device.index, round(gradient.mean().item(), 3)))
        return results

    assert on_own_gpu(run) == [2 * [(rank, 1.5)] for rank in (0, 1)]


def test_the_reducer_can_be_fed_by_hand():
    def run(rank):
        layer = nn.Linear(2, 1, bias=False).cuda()
        ddp = DDP(layer, gradient_as_bucket_view=True)
        ddp.reducer._remove_autograd_hooks()

        def feed(_, gradients):
            assert gradients[0].device == layer.weight.device
            ddp.reducer.prepare_for_backward([])
            ddp.reducer._autograd_hook(0)

        accumulator = torch.autograd.graph.get_gradient_edge(layer.weight).node
        accumulator.register_hook(feed)
        layer(torch.full((2,), 1.0 + rank).cuda()).backward()
        return layer.weight.grad.device.index, layer.weight.grad.tolist()

    assert on_own_gpu(run) == [(rank, [[1.5, 1.5]]) for rank in (0, 1)]
