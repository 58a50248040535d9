"""Runs the same few steps on one GPU and through `prepare`, and compares all that a script can see."""

import warnings
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

import ddpfix

from .work import gpus_at_work


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def model_of(forward):
    return type("Model", (Net,), {"forward": forward})


def batch(index, *shape):
    return torch.randn(shape or (6, 8), generator=torch.Generator().manual_seed(index)).cuda()


def plain_loss(model, index):
    return model(batch(index)).square().mean()


@dataclass
class Run:
    model: nn.Module
    seen: list
    warnings: list
    gpus: set

    @property
    def findings(self):
        return {finding.name for finding in ddpfix.report(self.model).findings}


def train(build, loss=plain_loss, wrap=lambda model: model, device="cuda", steps=3):
    """`loss(model, index)` gives the loss, or a tuple of it and whatever else should be compared."""
    torch.manual_seed(0)
    seen = []
    with warnings.catch_warnings(record=True) as caught, gpus_at_work() as working:
        warnings.simplefilter("always")
        model = wrap(build().to(device))
        for index in range(steps):
            model.zero_grad()
            result = loss(model, index)
            (result[0] if isinstance(result, tuple) else result).backward()
            gradients = [parameter.grad for parameter in model.parameters()]
            seen.append(_frozen([result, gradients, list(model.state_dict().values())]))
            torch.optim.SGD(model.parameters(), lr=0.1).step()
    ours = [str(each.message) for each in caught if str(each.message).startswith("ddpfix")]
    return Run(model, seen, ours, working())


def _frozen(value):
    leaves = tree_flatten(value)[0]
    return [each.detach().cpu().clone() if isinstance(each, torch.Tensor) else each for each in leaves]


def assert_same(actual, expected):
    for ours, theirs in zip(actual.seen, expected.seen, strict=True):
        for value, reference in zip(ours, theirs, strict=True):
            if isinstance(reference, torch.Tensor | float):
                torch.testing.assert_close(value, reference, rtol=2e-4, atol=2e-5, equal_nan=True)
            else:
                assert value == reference


def split_right(build, loss=plain_loss, steps=3, **options):
    """The one-device result, from two GPUs or more, with no warning."""
    run = train(build, loss, lambda model: ddpfix.prepare(model, **options), steps=steps)
    assert_same(run, train(build, loss, steps=steps))
    assert run.warnings == []
    assert len(run.gpus) > 1
    return run


def whole_with_warning(build, loss=plain_loss, steps=3):
    """The one-device result, and one warning, which is returned."""
    run = train(build, loss, ddpfix.prepare, steps=steps)
    assert_same(run, train(build, loss, steps=steps))
    (warning,) = run.warnings
    assert "runs-whole" in warning
    return warning
