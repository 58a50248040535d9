"""Process groups that are destroyed, made again, or given a longer timeout, and jobs that restart."""

import contextlib
import gc
import os
import socket
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix
from ddpfix.grad_sync import process_state

from ..cases.case import WIDTH
from ..oracle import assert_same_weights
from ..ranks import LOOPBACK, free_port, launch, run_ranks
from ..training import batch, one_device, seeded, stack, train


def with_batch_norm(model):
    return ddpfix.prepare(model.append(nn.BatchNorm1d(WIDTH)), sync_batch_norm=True)


def after_its_wrapper(model):
    train(DistributedDataParallel(ddpfix.prepare(model)), dist.get_rank(), steps=2)
    return model


SETUPS = [
    ddpfix.prepare,
    lambda model: ddpfix.prepare(model, process_group=dist.new_group()),
    lambda model: ddpfix.prepare(model, skip=("supervised-reduction",)),
    after_its_wrapper,
    with_batch_norm,
]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_fold_frees_its_port_threads_and_descriptors_while_the_model_lives():
    ports = [free_port() for _ in range(len(SETUPS) + 1)]

    def in_use():
        with socket.socket() as probe:
            is_listening = probe.connect_ex((LOOPBACK, int(os.environ["MASTER_PORT"]))) == 0
        return is_listening, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    def run(rank):
        kept, after = [], []
        for port, setup in zip(ports, [DistributedDataParallel, *SETUPS], strict=True):
            os.environ["MASTER_PORT"] = str(port)
            dist.init_process_group("gloo")
            model = setup(stack())
            train(model, rank, steps=2)
            loss = model(batch(0, rank)).sum()
            loss.backward()
            if setup is not DistributedDataParallel:
                kept += model, loss
            del model, loss
            dist.barrier()
            dist.destroy_process_group()
            gc.collect()
            deadline = time.monotonic() + 5
            while (in_use()[0] or (after and in_use() != after[0])) and time.monotonic() < deadline:
                time.sleep(0.05)
            after.append(in_use())
        return after

    for stock, *ours in run_ranks(run, env={"TORCHELASTIC_USE_AGENT_STORE": None}):
        assert ours == [stock] * len(SETUPS)


def test_one_model_trains_through_several_groups_on_torchruns_store():
    def run(rank):
        model = ddpfix.prepare(seeded(stack, rank))
        for fold in range(3):
            time.sleep(0.3 * (rank == fold % 2))  # the other rank finds the last fold's keys
            ddpfix.shard(torch.utils.data.DataLoader(range(4)))
            weights = train(model[:] if fold == 1 else model, rank, steps=2)
            dist.barrier()
            dist.destroy_process_group()
        return weights

    reference = seeded(stack)
    expected = [one_device(reference, range(2), steps=2) for _ in range(3)][-1]
    for weights in run_ranks(run, limit=40):
        assert_same_weights(weights, expected)


@pytest.mark.parametrize("dead", [0, 1])
def test_a_restart_trains_after_a_rank_died_before_prepare(tmp_path, dead):
    def run(rank, dies):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        # gloo's own stale addresses would make any restart unreliable, so only its keys are new.
        group_store = dist.PrefixStore(str(dies), store)
        timeout = timedelta(seconds=2 if dies else 30)
        dist.init_process_group("gloo", store=group_store, rank=rank, world_size=2)
        dist.distributed_c10d._set_pg_timeout(timeout)
        dist.distributed_c10d._world.pg_map[dist.group.WORLD] = "gloo", store
        if dies and rank == dead:
            os._exit(1)
        return train(ddpfix.prepare(seeded(stack, rank)), rank)

    assert f"rank {dead} did not reach" in launch(run, True)[1 - dead].error
    for weights in run_ranks(run, False):
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_a_timeout_that_is_raised_later_is_honoured():
    def run(rank):
        model = ddpfix.prepare(seeded(stack))
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=60))
        time.sleep(4 * rank)
        return train(model, rank)

    for weights in run_ranks(run, group=3):
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def save_on_the_last_rank(rank):
    model = ddpfix.prepare(stack())
    if rank == 2:
        channel = process_state.PROCESS.group_state(dist.group.WORLD).channel_on(torch.device("cpu"))
        channel.all_gather(0, "a number", "a checkpoint", remedy="Save on all ranks.")
    model(batch(0, rank)).sum().backward()


def test_host_messages_from_different_points_do_not_pair_up():
    for outcome in launch(save_on_the_last_rank, ranks=3, group=True):
        heading, first, second, *remedies = outcome.error.splitlines()
        assert "the ranks wait in different collectives" in heading
        assert "ranks 0 and 1: the end of backward" in first
        assert ".backward()" in first
        assert "rank 2: a checkpoint" in second
        assert "Save on all ranks." in remedies


def all_reduce_on_one_rank(rank):
    model, other = ddpfix.prepare(stack()), dist.new_group(timeout=timedelta(seconds=30))
    if rank == 1:
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(1), group=other)
        return
    model(batch(0, rank)).sum().backward()


def test_a_rank_in_a_collective_of_the_scripts_is_shown_there():
    error = launch(all_reduce_on_one_rank, group=4)[0].error
    assert "Rank 1 waits in a different collective, torch.distributed.all_reduce, at " in error
    assert "dist.all_reduce(torch.ones(1), group=other)" in error
    assert "ran out of batches" not in error
