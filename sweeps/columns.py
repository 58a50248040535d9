"""The ways to train on simulated GPUs, each in processes of its own."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import ddpfix
from ddpfix.simulator import batch_dependent_rounding

from .processes import Failure, in_processes
from .training import Recipe, Run, train

LIMIT = 120  # seconds, after which a run has hung


@dataclass(frozen=True)
class Column:
    """One way to train. `--columns` knows it by its name, and the kept results by its title."""

    name: str
    title: str
    gpus: int
    ranks: int
    wrap: Callable[[nn.Module], nn.Module]
    rounds_by_batch: bool = False

    @property
    def is_ours(self) -> bool:
        return self.wrap is ddpfix.prepare


COLUMNS = (
    Column("2-gpus", "ddpfix, 2 GPUs", 2, 1, ddpfix.prepare),
    Column("3-gpus", "ddpfix, 3 GPUs", 3, 1, ddpfix.prepare),
    Column("4-gpus", "ddpfix, 4 GPUs", 4, 1, ddpfix.prepare),
    Column("2-ranks", "ddpfix, two ranks", 2, 2, ddpfix.prepare),
    Column("stock-dp", "stock DataParallel", 2, 1, nn.DataParallel),
    Column("stock-ddp", "stock DDP", 2, 2, nn.parallel.DistributedDataParallel),
)


@dataclass(frozen=True)
class Trained:
    """What one rank ended with."""

    run: Run
    findings: tuple[ddpfix.Finding, ...]


def train_column(column: Column, recipe: Recipe) -> list[Trained | Failure]:
    with tempfile.TemporaryDirectory() as folder:
        return in_processes(lambda rank: _train_rank(column, recipe, rank, folder), column.ranks, LIMIT)


def train_on_one_gpu(column: Column, recipe: Recipe) -> Run | Failure:
    """A second reference, since a GPU draws other noise than the CPU, and may round differently."""

    def run(_: int) -> Run:
        with _simulated(1, column.rounds_by_batch):
            return train(recipe, "cuda", range(column.ranks))

    return in_processes(run, 1, LIMIT)[0]


@contextlib.contextmanager
def _simulated(gpus: int, rounds_by_batch: bool) -> Iterator[None]:
    rounding = batch_dependent_rounding if rounds_by_batch else contextlib.nullcontext
    with ddpfix.simulate(gpus=gpus), rounding():
        torch.backends.cudnn.allow_tf32 = False  # its error is above what the comparison with the CPU allows
        yield


def _train_rank(column: Column, recipe: Recipe, rank: int, folder: str) -> Trained:
    wrapped = []

    def wrap(model: nn.Module) -> nn.Module:
        if column.ranks > 1:  # only now, since builders that save a model do so on the first rank alone
            _join_group(rank, column.ranks, folder)
        wrapped.append(column.wrap(model))
        return wrapped[0]

    with _simulated(column.gpus, column.rounds_by_batch):
        torch.cuda.set_device(rank)
        run = train(recipe, "cuda", [rank], wrap)
        return Trained(run, ddpfix.report(wrapped[0]).findings if column.is_ours else ())


def _join_group(rank: int, ranks: int, folder: str) -> None:
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    dist.init_process_group(
        "nccl", f"file://{folder}/store", timedelta(seconds=LIMIT / 2), world_size=ranks, rank=rank
    )
