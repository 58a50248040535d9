"""Noise for each sample differs between replicas, and a draw for the whole batch is the one-device draw."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ddpfix

from .parity import Net, batch, model_of, plain_loss, split_right, train, whole_with_warning

pytestmark = pytest.mark.usefixtures("two_gpus")
uniform, rand = random.uniform, np.random.rand


def seeded(forward):
    def build():
        random.seed(0)
        np.random.seed(0)
        model = model_of(forward)()
        model.python, model.numpy = random.Random(1), np.random.default_rng(1)
        model.torch = torch.Generator().manual_seed(1)
        return model

    return build


FOR_THE_BATCH = {
    "random": lambda net, x: random.random(),
    "imported by name": lambda net, x: uniform(1, 2),
    "numpy's by name": lambda net, x: float(rand()),
    "distribution": lambda net, x: torch.distributions.Beta(2.0, 2.0).sample().item(),
    "numpy": lambda net, x: float(np.random.beta(2, 2)),
    "seeded numpy": lambda net, x: np.random.seed(3) or float(np.random.rand()),
    "cpu": lambda net, x: torch.rand(()).item(),
    "cpu permutation": lambda net, x: torch.randperm(8).to(x),
    "gpu": lambda net, x: torch.rand(8, device=x.device),
    "like a weight": lambda net, x: torch.randn_like(net.first.bias),
    "dropout of a weight": lambda net, x: functional.dropout(net.first.bias),
    "own Random": lambda net, x: net.python.random(),
    "own Generator": lambda net, x: float(net.numpy.random()),
    "own torch.Generator": lambda net, x: torch.rand((), generator=net.torch),
}


@pytest.mark.parametrize("name", FOR_THE_BATCH)
@pytest.mark.parametrize("options", [{}, {"split": {"x": 0}}], ids=["guessed", "named"])
def test_a_draw_for_the_whole_batch_is_the_one_device_draw(name, options):
    def loss(model, index):
        return plain_loss(model, index), random.random(), float(np.random.rand()), torch.rand(1)

    draw = FOR_THE_BATCH[name]
    split_right(seeded(lambda net, x: net.first(x) * draw(net, x)), loss, **options)


FOR_EACH_SAMPLE = {
    "gpu": lambda net, x: torch.randn_like(x),
    "dropout": lambda net, x: functional.dropout(torch.ones(len(x), 64, device=x.device)),
    "in a checkpoint": lambda net, x: checkpoint(torch.randn_like, x, use_reentrant=False),
    "cpu": lambda net, x: torch.randn(x.shape).to(x),
    "random": lambda net, x: x.new_tensor([[random.random()] for _ in x]),
    "numpy": lambda net, x: torch.from_numpy(np.random.rand(len(x), 1)).to(x),
    "own torch.Generator": lambda net, x: torch.randn(x.shape, generator=net.torch).to(x),
    "own Generator": lambda net, x: torch.from_numpy(net.numpy.random((len(x), 1))).to(x),
}


@pytest.mark.filterwarnings("ignore:ddpfix. unchecked-split")
@pytest.mark.parametrize("name", FOR_EACH_SAMPLE)
def test_every_sample_gets_noise_of_its_own_beside_a_shared_coin(name):
    def forward(net, x):
        coin = torch.rand(()).item() + random.random()
        return FOR_EACH_SAMPLE[name](net, x), x.new_full((len(x),), coin)

    def results():
        torch.manual_seed(0)
        model = ddpfix.prepare(seeded(forward)().cuda())
        found = [model(torch.ones(8, 8).cuda()) for _ in range(3)]
        assert ddpfix.report(model).devices.endswith("GPUs")
        return found

    noise, coins = zip(*results(), strict=True)
    assert len(torch.cat(noise).unique(dim=0)) == 24
    assert [len(each.unique()) for each in (*coins, torch.cat(coins))] == [1, 1, 1, 3]
    assert torch.equal(torch.cat(noise), torch.cat([each[0] for each in results()]))


def test_noise_that_changes_nothing_does_not_excuse_a_mismatch():
    def forward(net, x):
        mixed = (net.first(x) + x.mean(0)).flatten()
        return mixed[torch.randperm(len(mixed), device=x.device)].square().mean()

    whole_with_warning(model_of(forward), lambda model, index: model(batch(index)))


MIXING = {
    "gate": lambda x: torch.where(torch.rand(len(x), 1, device=x.device) < 0.5, x.flip(0), x),
    "shuffle": lambda x: x + x[torch.rand(len(x), device=x.device).argsort()],
    "mask": lambda x: x.lerp(x.flip(0), torch.bernoulli(x.new_full((1, 8), 0.5))),
}


@pytest.mark.parametrize("name", MIXING)
def test_noise_that_mixes_the_samples_runs_whole(name):
    whole_with_warning(model_of(lambda net, x: net.first(MIXING[name](x))))


def test_a_coin_that_begins_later_is_shared_too():
    def loss(model, index):
        model.chance = 0.1 + index / 5
        return plain_loss(model, index), random.random()

    split_right(
        seeded(lambda net, x: net.first(x) * (random.random() if net.chance > 0.4 else 1)), loss, steps=5
    )


def test_noise_does_not_excuse_a_layer_that_differs_before_it():
    def forward(net, x):
        hidden = net.first(x - x.mean(0))
        return hidden + torch.poisson(torch.ones_like(hidden))

    assert ["runs-whole" in each for each in train(model_of(forward), wrap=ddpfix.prepare).warnings] == [True]


def _seeded_for_a_moment(net, x):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        order = torch.randperm(8)
    return net.first(x[:, order])


def _own_seed(net, x):
    return net.first(x + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x))


@pytest.mark.parametrize("forward", [_seeded_for_a_moment, _own_seed])
def test_numbers_that_forward_fixes_with_a_seed_are_kept(forward):
    whole_with_warning(model_of(forward))


class Translator(nn.Module):
    """Time-major, with one coin for each step of the decoder."""

    def __init__(self):
        super().__init__()
        random.seed(0)
        self.embed, self.encoder = nn.Embedding(7, 6), nn.GRU(6, 6)
        self.cell, self.head = nn.GRUCell(6, 6), nn.Linear(6, 7)

    def forward(self, source, target):
        state, token, scores = self.encoder(self.embed(source))[1][0], target[0], []
        for step in range(len(target)):
            state = self.cell(self.embed(token), state)
            scores.append(self.head(state))
            token = target[step] if random.random() < 0.5 else scores[-1].argmax(1)
        return torch.stack(scores)


@pytest.mark.parametrize("options", [{}, {"split": {"source": 1, "target": 1}, "gather": {"output": 1}}])
def test_time_major_decoder_with_teacher_forcing(options):
    def loss(model, index):
        source, target = torch.randint(7, (2, 6, 4)).cuda()
        return functional.cross_entropy(model(source, target).flatten(0, 1), target.flatten())

    split_right(Translator, loss, **options)


def test_the_remedies_for_an_unchecked_split():
    model = model_of(lambda net, x: Net.forward(net, x + torch.poisson(torch.ones_like(x))))
    (warning,) = train(model, wrap=ddpfix.prepare).warnings
    for option, value, gpus in (("skip", ("unchecked-split",), 2), ("strategy", "none", 0)):
        assert f"{option}={value!r}".replace("'", '"') in warning
        run = train(model, wrap=lambda model, options={option: value}: ddpfix.prepare(model, **options))
        assert (run.warnings, min(len(run.gpus), 2)) == ([], gpus)
