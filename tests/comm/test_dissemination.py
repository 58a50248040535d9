"""Host messages take a logarithmic number of rounds, and a healthy step's have a fixed size."""

import math
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ddpfix
from ddpfix.comm import dissemination
from ddpfix.comm.channel import Channel

from ..ranks import run_ranks
from ..training import batch, stack


def all_gather_in_threads(values):
    """What each rank gets, and the messages that it sent."""
    size = len(values)
    inboxes = {(rank, 2**power): queue.Queue() for rank in range(size) for power in range(size.bit_length())}

    def run(rank):
        sent = []

        def shift(data, distance):
            sent.append(data)
            inboxes[(rank - distance) % size, distance].put(data)
            return inboxes[rank, distance].get(timeout=20)

        return dissemination.all_gather(values[rank], rank, size, shift), sent

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("kinds", [1, 2, 1000])
def test_every_rank_gets_every_value_in_logarithmic_rounds(kinds):
    chance = random.Random(kinds)
    for size in range(1, 34):
        values = [b"x" * chance.randrange(kinds) for _ in range(size)]
        for received, sent in all_gather_in_threads(values):
            assert received == values
            assert len(sent) == math.ceil(math.log2(size))


def test_messages_of_any_length_cross_five_ranks():
    lengths = [*range(2 * dissemination.FRAME_BYTES), 3_000_000]

    def run(rank):
        channel = Channel(dist.group.WORLD, torch.device("cpu"))
        for length in lengths:
            for is_usually_equal in (False, True):
                values = [b"x" * length + b"y" * (other == length % 7) for other in range(5)]
                gathered = channel.all_gather(values[rank], "", "here", is_usually_equal=is_usually_equal)
                assert gathered == values
        return channel.is_on_host

    assert run_ranks(run, ranks=5, group=True) == [True] * 5


def test_a_healthy_step_sends_one_frame_in_each_round():
    def run(rank):
        model, sizes, send = ddpfix.prepare(stack(depth=40)), [], dist.ProcessGroupGloo.send

        def counted(gloo, tensors, *args):
            sizes.append(tensors[0].nbytes)
            return send(gloo, tensors, *args)

        for step in range(8):
            model(batch(step, rank)).sum().backward()
        with mock.patch.object(dist.ProcessGroupGloo, "send", counted):
            for step in range(8, 14):
                model(batch(step, rank)).sum().backward()
        return sizes

    assert run_ranks(run, ranks=3, group=True) == [[dissemination.FRAME_BYTES] * 2 * 6] * 3
