"""The samples that `shard` repeats, so that every rank has a batch, must not enter the statistics."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import ddpfix

from ..ranks import run_ranks
from .models import CHECKPOINTS, SHAPES, Shape, around, assert_same_state, batch, norm_1d


def one_ahead(loader):
    """As a prefetcher does."""
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def flattened(self, h):
    return self.norm(h.movedim(1, -1).flatten(0, 1)).unflatten(0, (len(h), -1)).movedim(-1, 1)


def once(model, x):
    return model(x)


def twice(model, x):
    return model(x) * model(x.sin())


def children(model, x):
    return model.last(model.norm(model.first(x).tanh()))


MODELS = {
    "1d": (SHAPES["1d"], once),
    "2d": (SHAPES["2d"], once),
    "a layer twice": (SHAPES["called twice"], once),
    "the model twice": (SHAPES["1d"], twice),
    "children": (SHAPES["1d"], children),
    "rows for tokens": (Shape(lambda: around(norm_1d(), flattened), extent=(3,)), once),
    **{name: (CHECKPOINTS[name], once) for name in ("layer, reentrant", "layer, non-reentrant")},
}
# Three ranks get 14 samples in batches of 6, so the last batch has two.
LOADERS = {
    "split": lambda data, ranks: ddpfix.shard(DataLoader(data, 6), split_batches=True),
    "for each rank": lambda data, ranks: ddpfix.shard(DataLoader(data, 6 // ranks)),
}
CASES = [
    *((model, "split", iter) for model in MODELS),
    *((model, "split", one_ahead) for model in MODELS if model != "the model twice"),
    *((model, "for each rank", iter) for model in ("1d", "2d", "a layer twice")),
]


def train(name, loader, batches, ranks=1, count=14):
    torch.manual_seed(0)
    shape, call = MODELS[name]
    model = ddpfix.prepare(shape.build(), sync_batch_norm=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = LOADERS[loader](batch(0, count, shape.extent), ranks)
    for _ in range(2):
        for x in batches(loader):
            optimizer.zero_grad()
            ddpfix.gather(call(model, x)).square().mean().backward()
            optimizer.step()
    return model.state_dict()


@pytest.fixture(scope="module")
def states():
    return run_ranks(lambda rank: [train(*case, ranks=3) for case in CASES], ranks=3, limit=200)


@pytest.mark.parametrize("index", range(len(CASES)), ids=[f"{a}-{b}-{c.__name__}" for a, b, c in CASES])
def test_a_last_batch_with_fewer_samples_than_ranks(states, index):
    for by_case in states:
        assert_same_state(by_case[index], train(*CASES[index]))


def test_a_repeat_beside_samples_of_the_ranks_own():
    run = partial(train, "1d", "for each rank", iter, count=16)
    for state in run_ranks(lambda rank: run(ranks=3), ranks=3):
        assert_same_state(state, run())


def test_zipped_loaders_and_a_layer_after_gather():
    def run(rank=0):
        torch.manual_seed(0)
        encoder, head = (ddpfix.prepare(SHAPES["1d"].build(), sync_batch_norm=True) for _ in range(2))
        extent = SHAPES["1d"].extent
        short, even = (LOADERS["split"](batch(count, count, extent), 3) for count in (14, 18))
        for first, second in zip(short, even, strict=True):
            encoder(first), encoder(second), head(ddpfix.gather(second))
        return encoder.state_dict(), head.state_dict()

    for states in run_ranks(run, ranks=3):
        for state, expected in zip(states, run(), strict=True):
            assert_same_state(state, expected)
