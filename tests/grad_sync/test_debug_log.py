"""`DDPFIX_LOG=debug` names each collective before it can block."""

import contextlib
import io
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddpfix
from ddpfix.torch_private.reducer import collectives_so_far

from ..cases.case import WIDTH
from ..ranks import run_ranks
from ..training import TINY_BUCKETS, batch, stack

DEBUG = {"DDPFIX_LOG": "debug"}
COLLECTIVES = ("all-reduce", "broadcast", "all-gather")


class EveryRoute(nn.Module):
    """Buckets, buffers, a sparse gradient, and a layer that is first used after the buckets are laid out."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, WIDTH, sparse=True)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.late = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, step):
        x = self.norm(x + self.table(torch.arange(len(x))))
        return self.late(x) if step else x


@contextlib.contextmanager
def logged(rank):
    """The lines of this rank's log, without their prefix, once the block has ended."""
    lines = []
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        yield lines
    lines += re.findall(rf"^\[ddpfix \S+ rank {rank}\] (.*)$", stream.getvalue(), re.MULTILINE)


def train_every_route(rank):
    before = collectives_so_far(dist.group.WORLD)
    with logged(rank) as lines:
        model = ddpfix.prepare(EveryRoute(), **TINY_BUCKETS)
        for step in range(3):
            model.zero_grad()
            model(batch(step, rank), step).square().mean().backward()
    return lines, collectives_so_far(dist.group.WORLD) - before


def test_every_collective_is_logged_in_one_order_on_all_ranks():
    (first, count), (second, _) = run_ranks(train_every_route, group=True, env=DEBUG)

    collectives = [line for line in first if line.startswith(COLLECTIVES)]
    assert len(collectives) == count
    assert collectives == [line for line in second if line.startswith(COLLECTIVES)]
    for start in (
        "broadcast from rank 0: EveryRoute (new), step 1, new weights",
        "broadcast from rank 0: EveryRoute (model 0), step 1, buffers",
        "all-gather: EveryRoute (model 0), step 1, the sparse gradient of table.weight",
        "all-reduce: EveryRoute (model 0), step 2, late.bias and late.weight outside the buckets",
        "layout: EveryRoute (model 0), step 2, bucket 4 of 4",
        "all-reduce: EveryRoute (model 0), step 3, bucket 1 of 4",
    ):
        assert any(line.startswith(start) for line in first), start


def test_the_last_line_says_where_a_rank_waits():
    def run(rank):
        with logged(rank) as lines:
            model = ddpfix.prepare(stack())
            model(batch(0, rank)).sum().backward()
            if rank == 0:  # the other rank has left
                with pytest.raises(RuntimeError, match="rank 1 did not reach the end of backward"):
                    model(batch(1, rank)).sum().backward()
        return lines[-1]

    waiting, gone = run_ranks(run, group=20, env=DEBUG)
    assert re.match(r"host message \d+ at the end of backward: .* Sequential \(model 0\), step 2 ", waiting)
    assert gone == "exchanged: Sequential (model 0), step 1"


def test_nothing_is_logged_by_default():
    assert [lines for lines, _ in run_ranks(train_every_route, group=True, env={"DDPFIX_LOG": None})] == [
        [],
        [],
    ]
