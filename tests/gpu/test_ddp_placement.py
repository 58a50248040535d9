"""Where the model, its inputs and its optimizer's state end up under DDP, and what the host waits for."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ddpfix

from ..oracle import assert_same_weights, weights_of
from ..ranks import launch, run_ranks, succeeded
from ..training import batch, names, one_device, seeded, stack, train, warned
from .waiting import without_waiting


def device_of(model):
    return str(next(model.parameters()).device)


def fit(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), torch.zeros_like(x)).backward()
        optimizer.step()
    return weights_of(model)


def test_a_model_on_the_cpu_follows_its_inputs_with_the_optimizers_state():
    def run(rank):
        model = seeded(stack, rank)
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=1)
        ddpfix.prepare(model)
        before = device_of(model), dist.is_initialized()
        weights = fit(model, (batch(index, rank).cuda() for index in range(3)), optimizer)
        return weights, before, device_of(model), dist.get_backend()

    reference = seeded(stack)
    optimizer = torch.optim.Adagrad(reference.parameters(), initial_accumulator_value=1)
    expected = fit(
        reference, (torch.cat([batch(index, 0), batch(index, 1)]) for index in range(3)), optimizer
    )
    for rank, (weights, *rest) in enumerate(run_ranks(run, on_gpus=True)):
        assert_same_weights(weights, expected)
        assert rest == [("cpu", False), f"cuda:{rank}", "nccl"]


def test_strategy_ddp_moves_at_once_and_inputs_follow():
    def run(rank):
        model = ddpfix.prepare(seeded(stack, rank), strategy="ddp")
        return device_of(model), train(model, rank)

    for rank, (device, weights) in enumerate(run_ranks(run, on_gpus=True, group=True)):
        assert device == f"cuda:{rank}"
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_a_script_on_the_cpu_stays_there_and_is_told():
    for outcome in succeeded(launch(lambda rank: train(ddpfix.prepare(seeded(stack)), rank), on_gpus=True)):
        assert_same_weights(outcome.value, one_device(seeded(stack), range(2)))
        assert len(warned(outcome, "idle-gpus")) == 1


@pytest.mark.parametrize(
    "way", ["moved after prepare", "inside a wrapper", "wrapped afterwards", "no launcher"]
)
def test_everything_sent_to_the_first_gpu(way):
    def run(rank):
        model = seeded(stack)
        if way == "inside a wrapper":
            torch.cuda.set_device(rank)
            model = DistributedDataParallel(model.cuda(), device_ids=[rank]).to("cuda:0")
        model = ddpfix.prepare(model)
        if way != "inside a wrapper":
            model.to("cuda:0")
        if way == "wrapped afterwards":
            model = DistributedDataParallel(ddpfix.prepare(seeded(stack).to("cuda:0")), device_ids=[rank])
        weights = fit(model, (batch(index, rank).to("cuda:0") for index in range(6)))
        return weights, device_of(model), names(ddpfix.report(model))

    env = {"LOCAL_RANK": None} if way == "no launcher" else {}
    first, second = succeeded(launch(run, on_gpus=True, group=way != "moved after prepare", env=env))
    for outcome in (first, second):
        assert_same_weights(outcome.value[0], one_device(seeded(stack), range(2)))
    assert first.value[1:] == ("cuda:0", set())
    assert second.value[1:] == ("cuda:1", {"model-on-other-gpu", "batch-on-other-gpu"})
    assert len(warned(second, "batch-on-other-gpu")) == 1


def test_a_rank_gives_back_what_it_allocated_on_the_first_gpu():
    def run(rank, is_moved_first):
        model, emptied, empty_cache = stack(), [], torch.cuda.empty_cache
        torch.cuda.empty_cache = lambda: emptied.append(device_of(model)) or empty_cache()
        if is_moved_first:
            ddpfix.prepare(model.cuda())
        else:
            ddpfix.prepare(model).to("cuda:0")
        fit(model, (batch(index, rank).cuda() for index in range(2)))
        return emptied, torch.cuda.memory_reserved(0)

    for is_moved_first in (True, False):
        first, second = run_ranks(run, is_moved_first, on_gpus=True)
        assert first[0] == []
        assert second == (["cuda:1"], 0)


def test_a_group_whose_backend_torch_chose():
    def run(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group()
        rows = sorted(ddpfix.gather(torch.full((2000,), rank)).unique().tolist())  # too large for a message
        return fit(ddpfix.prepare(seeded(stack, rank)), (batch(i, rank).cuda() for i in range(6))), rows

    for weights, rows in run_ranks(run, on_gpus=True):
        assert_same_weights(weights, one_device(seeded(stack), range(2)))
        assert rows == [0, 1]


@pytest.mark.parametrize(
    ("backend", "device", "remedy"), [("nccl", "cpu", '.to("cuda")'), ("cpu:gloo", "cuda", '("nccl")')]
)
def test_a_group_that_cannot_send_from_the_models_device(backend, device, remedy):
    def run(rank):
        torch.cuda.set_device(rank)
        dist.init_process_group(backend)
        ddpfix.prepare(stack().to(device))(batch(0, rank).to(device))

    for outcome in launch(run, on_gpus=True):
        assert "cannot send from there" in outcome.error
        assert remedy in outcome.error


def test_more_ranks_than_gpus():
    env = {"LOCAL_WORLD_SIZE": "3"}
    for outcome in launch(lambda rank: train(ddpfix.prepare(stack().cuda()), rank), on_gpus=True, env=env):
        assert "each rank needs one of its own" in outcome.error


@pytest.mark.parametrize("group", [None, True], ids=["no group", "nccl"])
def test_shard_sparse_gradients_and_join_on_gpus(group):
    def run(rank):
        torch.manual_seed(rank)
        loader = ddpfix.shard(DataLoader(range(8), batch_size=2, shuffle=True))
        model = ddpfix.prepare(nn.Sequential(nn.Embedding(8, 8, sparse=True), nn.BatchNorm1d(8), stack()))
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), []
        with model.join():
            for rows in [*loader, *loader][: 3 + rank]:
                optimizer.zero_grad()
                model(rows.cuda()).square().mean().backward()
                optimizer.step()
                seen += rows.tolist()
        return weights_of(model), seen[:4]

    first, second = run_ranks(run, on_gpus=True, group=group)
    assert_same_weights(first[0], second[0])
    assert sorted(first[1] + second[1]) == list(range(8))


def test_once_every_layer_has_trained_nothing_is_read_from_a_gpu():
    def run(rank):
        model = ddpfix.prepare(nn.Sequential(stack(), nn.BatchNorm1d(8), stack()).cuda(), bucket_cap_mb=1e-6)
        for step, x in enumerate([batch(index, rank).cuda() for index in range(32)], start=1):
            with without_waiting() if step > 3 else contextlib.nullcontext():
                (model(x) if (step + rank) % 3 else model[0](x)).square().mean().backward()
        return [each.grad for each in model.parameters()]

    torch.testing.assert_close(*run_ranks(run, on_gpus=True), rtol=0, atol=0)
