"""A script that serves one device and several ranks, for the tests to run both ways."""

import linecache
import re

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ddpfix

from ..oracle import assert_same_weights, weights_of
from ..ranks import launch, succeeded

CLASSES = 4


def samples(count):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 5, 3, generator=generator)
    return TensorDataset(inputs, torch.randint(CLASSES, (count, 5), generator=generator))


def train(loss_of, *, count=17, device="cpu", wrap=ddpfix.prepare, batches=iter):
    """Two epochs in batches of 8, so the last batch has one sample. Returns the weights and each loss."""
    torch.manual_seed(0)
    loader = ddpfix.shard(DataLoader(samples(count), 8, shuffle=True), split_batches=True)
    model = wrap(nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, CLASSES)).to(device))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.3), []
    for _ in range(2):
        for inputs, labels in batches(loader):
            optimizer.zero_grad()
            loss = loss_of(model, inputs.to(device), labels.to(device))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return weights_of(model), losses


def assert_same_training(by_rank, expected):
    for weights, losses in by_rank:
        assert losses == by_rank[0][1]
        torch.testing.assert_close(losses, expected[1], rtol=1e-4, atol=1e-5)
        assert_same_weights(weights, expected[0])


def source_of(warning, file):
    """The line of `file` that a rank's warning names. A rank has its function without the source."""
    return linecache.getline(file, int(re.search(r":(\d+)\n", warning)[1]))


def quietly(function, **settings):
    """What each rank returned. None may have had a warning from ddpfix."""
    outcomes = succeeded(launch(function, **settings))
    warnings = [text for outcome in outcomes for text in outcome.warnings if "ddpfix" in text]
    assert not warnings, "\n".join(warnings)
    return [outcome.value for outcome in outcomes]
