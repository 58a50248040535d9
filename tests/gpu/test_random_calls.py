"""Random nested arguments and results, at batch sizes 1 to 9, give the one-device result."""

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import ddpfix

from ..conftest import gpus

Pair = namedtuple("Pair", "left right")


@dataclass
class Record:
    left: object
    right: object


CONTAINERS = [
    (lambda a, b: (a, b), list),
    (lambda a, b: [a, b], list),
    (Pair, list),
    (Record, lambda held: [held.left, held.right]),
    (lambda a, b: {"a": a, "b": b}, lambda held: list(held.values())),
    (lambda a, b: UserDict(a=a, b=b), lambda held: list(held.values())),
]
# How to make an argument from the batch size and the width, and how forward uses it.
ARGUMENTS = [
    (lambda size, width: torch.randn(size, width).cuda(), lambda x, value: x + value),
    (lambda size, width: torch.randn(size).cuda(), lambda x, value: x * value[:, None]),
    (lambda size, width: torch.randn(width).cuda(), lambda x, value: x + value),
    (lambda size, width: torch.randn(width, width).cuda(), lambda x, value: x @ value / 3),
    (lambda size, width: torch.randn(width, 2).cuda(), lambda x, value: x + value.sum()),
    (lambda size, width: torch.rand(()), lambda x, value: x * value),
    (lambda size, width: torch.randn(size).tolist(), lambda x, value: x + x.new_tensor(value)[:, None]),
    (lambda size, width: torch.randn(width).tolist(), lambda x, value: x + x.new_tensor(value)),
    (lambda size, width: None, lambda x, value: x),
]
RESULTS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x.mean(),
    lambda x: x.square().sum(),
    lambda x: x.mean(0),
    lambda x: x[x > 0],
    lambda x: x.argmax(1).tolist(),
    lambda x: x.new_ones(x.shape[1]),
    len,
    lambda x: "text",
    lambda x: None,
]


def random_tree(chance, leaves, depth):
    if depth == 0 or chance.random() < 0.3:
        return "leaf", chance.choice(leaves)
    return "branch", chance.choice(CONTAINERS), *(random_tree(chance, leaves, depth - 1) for _ in range(2))


def grown(tree, leaf):
    return leaf(tree[1]) if tree[0] == "leaf" else tree[1][0](*(grown(each, leaf) for each in tree[2:]))


def leaves_of(tree, value):
    if tree[0] == "leaf":
        return [(tree[1], value)]
    assert type(value) is type(tree[1][0](0, 0))
    return [
        leaf for each, part in zip(tree[2:], tree[1][1](value), strict=True) for leaf in leaves_of(each, part)
    ]


def check_random_model(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    width, arguments, results = (
        chance.randint(2, 6),
        random_tree(chance, ARGUMENTS, 2),
        random_tree(chance, RESULTS, 2),
    )

    class Model(nn.Linear):
        def forward(self, x, extras):
            for (_, use), value in leaves_of(arguments, extras):
                x = use(x, value)
            x = super().forward(x)
            return grown(results, lambda result: result(x))

    plain, model = Model(width, width).cuda(), ddpfix.prepare(Model(width, width).cuda())
    model.load_state_dict(plain.state_dict())
    # At first, every argument of length `width` looks like a batch.
    for size in (width, *chance.sample(range(1, 10), 4), width):
        call = torch.randn(size, width).cuda(), grown(arguments, lambda leaf, size=size: leaf[0](size, width))
        found = []
        for each in (model, plain):
            values = [value for _, value in leaves_of(results, each(*call))]
            losses = [value.asinh().sum() for value in values if getattr(value, "requires_grad", False)]
            gradients = torch.autograd.grad(sum(losses), each.parameters()) if losses else ()
            found.append([value for value in (*values, *gradients) if not isinstance(value, str)])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:ddpfix")
@pytest.mark.parametrize(
    "seeds", [(*range(30), 43, 133), pytest.param(range(30, 1000), marks=pytest.mark.long)]
)
@pytest.mark.timeout(1800)
def test_each_call_gives_the_one_device_result(seeds):
    for seed in seeds:
        with gpus(2 + seed % 3):
            check_random_model(seed)
