"""The advice for a batch norm that sees only a few values on each rank."""

from functools import partial

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..ranks import own_warnings, run_ranks
from .models import CHANNELS, SHAPES, Shape, around, assert_same_state, norm_1d, trained

SMALL = SHAPES["1d"]
CASES = {
    "two samples": (SMALL, ddpfix.prepare, 2),
    "strict": (SMALL, partial(ddpfix.prepare, strict=True), 2),
    "in a wrapper": (SMALL, lambda model: DistributedDataParallel(ddpfix.prepare(model)), 2),
    "pooled images": (Shape(lambda: around(nn.BatchNorm2d(CHANNELS)), extent=(1, 1)), ddpfix.prepare, 3),
    "the remedy": (SMALL, partial(ddpfix.prepare, sync_batch_norm=True), 2),
    "skipped": (SMALL, partial(ddpfix.prepare, skip="small-batch-norm"), 2),
    "enough samples": (SMALL, ddpfix.prepare, 4),
    "two images": (Shape(lambda: around(nn.BatchNorm2d(CHANNELS)), extent=(4, 4)), ddpfix.prepare, 2),
    "frozen": (Shape(lambda: around(norm_1d().eval())), ddpfix.prepare, 2),
    "instance norm": (Shape(lambda: around(nn.InstanceNorm1d(CHANNELS)), extent=(2,)), ddpfix.prepare, 2),
}
ADVISED = ("two samples", "strict", "in a wrapper", "pooled images")


@pytest.fixture(scope="module")
def results():
    def train(rank, shape, wrap, size):
        with own_warnings() as caught:
            state = trained(shape, wrap, (size, size), rank, steps=6)
        return state, [str(each.message) for each in caught if str(each.message).startswith("ddpfix")]

    return run_ranks(lambda rank: {name: train(rank, *case) for name, case in CASES.items()}, group=True)[0]


@pytest.mark.parametrize("name", ADVISED)
def test_it_is_said_once_with_the_line_to_paste(results, name):
    (warning,) = results[name][1]
    assert "small-batch-norm  norm" in warning and "ddpfix.prepare(model, sync_batch_norm=True)" in warning


@pytest.mark.parametrize("name", [name for name in CASES if name not in ADVISED])
def test_look_alikes_are_quiet(results, name):
    assert results[name][1] == []


def test_the_remedy_gives_the_one_device_state(results):
    assert_same_state(results["the remedy"][0], trained(SMALL, sizes=[4], steps=6))
