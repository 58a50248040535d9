"""Runs one script on a rank, or on one device with all ranks' samples.

A script takes a `Run`, and `run.is_fixed` chooses between the fault and the remedy that its warning offers.
"""

from dataclasses import dataclass

import torch
from torch import nn

import ddpfix

from ...oracle import weights_of
from ...ranks import own_warnings
from ...training import batch, stack

ROWS = 6


@dataclass
class Run:
    ranks: tuple[int, ...]  # whose samples this process gets
    is_fixed: bool = True
    device: str = "cpu"

    def prepare(self, model, **keywords):
        return ddpfix.prepare(model.to(self.device), **keywords) if len(self.ranks) == 1 else model

    def batch(self, index):
        return torch.cat([batch(index, rank, ROWS) for rank in self.ranks]).to(self.device)

    def shared(self, value):
        """The remedy of most warnings."""
        return ddpfix.mean(value) if self.is_fixed else value

    def fit(self, model, steps=4, loss=None, optimizer=None, step=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(steps):
            optimizer.zero_grad()
            x = self.batch(index)
            value = loss(x, index) if loss else model(x).square().mean()
            value.backward()
            step(optimizer, x, index) if step else optimizer.step()
        return weights_of(model)


def observed(script, run):
    """The script's result, and ddpfix's warnings."""
    with own_warnings() as caught:
        torch.manual_seed(0)
        result = script(run)
    return result, [text for each in caught if (text := str(each.message)).startswith("ddpfix")]


class Holding(nn.Module):
    """A layer, some plain attributes, and `forward` as a function of the module and its input."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.body, self.function, self.calls = stack(1), forward, 0
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        self.calls += 1
        return self.function(self, x)
