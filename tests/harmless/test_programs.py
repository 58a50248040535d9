"""A script that is right without the line gives the same results, the same state and no new error with it."""

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..conftest import gpus
from ..ranks import run_ranks
from .programs import Script, assert_same

pytestmark = [pytest.mark.filterwarnings("ignore:ddpfix"), pytest.mark.timeout(1800)]


def seeds(quick, long):
    return pytest.mark.parametrize(
        "seeds", [range(quick), pytest.param(range(quick, long), marks=pytest.mark.long)]
    )


def check(script, stock, device):
    """With the line inside the wrapper or around it, by turns."""
    expected = script.run(stock, device)
    wraps = (lambda model: stock(ddpfix.prepare(model)), lambda model: ddpfix.prepare(stock(model)))
    assert_same(script.run(wraps[script.seed % 2], device), expected, script.seed)


@seeds(10, 150)
def test_on_the_cpu(seeds):
    for seed in seeds:
        check(Script(seed), lambda model: model, "cpu")


@seeds(30, 800)
def test_in_one_process_with_one_to_three_gpus(seeds):
    for seed in seeds:
        with gpus((2, 3, 2, 1, 3)[seed % 5]):
            check(Script(seed), lambda model: model, "cuda")


@seeds(6, 100)
def test_beside_stock_data_parallel(seeds, two_gpus):
    for seed in seeds:
        script = Script(seed, "DataParallel")
        check(script, nn.DataParallel, "cuda")


@seeds(6, 100)
def test_beside_stock_ddp(seeds):
    def train(rank):
        for seed in seeds:
            script = Script(seed, "DDP", rank)
            check(script, lambda model: DistributedDataParallel(model, find_unused_parameters=True), "cpu")
        return seed

    assert run_ranks(train, group=True, limit=600) == [seeds[-1]] * 2
