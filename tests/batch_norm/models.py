"""Models with batch norm, and a loop that gives the same result however the batch is divided."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CHANNELS = 4


class Around(nn.Module):
    """`body(self, h)` between two linear layers, which act on the channels of an input of any rank."""

    def __init__(self, norm):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(CHANNELS, CHANNELS), norm, nn.Linear(CHANNELS, 2)
        for parameter in self.norm.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        return self.last(self.body(self.first(x).tanh().movedim(-1, 1)).tanh().movedim(1, -1))


def around(norm, body=lambda self, h: self.norm(h)):
    return type("Model", (Around,), {"body": body})(norm)


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x * 2).relu_()


class Functional(nn.Module):
    """No subclass of torch's layers, as in conditional batch norm."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(CHANNELS))
        self.register_buffer("running_mean", torch.zeros(CHANNELS))
        self.register_buffer("running_var", torch.ones(CHANNELS))

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.gain, training=self.training)


def helper(x):
    return F.batch_norm(x, None, None, training=True)


def squares(model, x):
    return model(x).float().square().sum()


def with_penalty(model, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(squares(model, x), x, create_graph=True)
    return gradient.square().sum()


def after_no_grad(model, x):
    with torch.no_grad():
        model(x + 1)
    return squares(model, x)


@dataclass
class Shape:
    build: Callable[[], nn.Module]
    loss: Callable = squares  # a sum over the samples
    extent: tuple[int, ...] = ()


def norm_1d(**keywords):
    return nn.BatchNorm1d(CHANNELS, **keywords)


def checkpointed(body, use_reentrant):
    return lambda self, h: checkpoint(lambda h: body(self, h).sin(), h, use_reentrant=use_reentrant)


def frozen_beside_training(self, h):
    self.norm[0].eval()
    return self.norm(h)


SHAPES = {
    "1d": Shape(lambda: around(norm_1d())),
    "1d over time": Shape(lambda: around(norm_1d()), extent=(3,)),
    "2d": Shape(lambda: around(nn.BatchNorm2d(CHANNELS)), extent=(2, 3)),
    "3d": Shape(lambda: around(nn.BatchNorm3d(CHANNELS)), extent=(2, 1, 3)),
    "cumulative": Shape(lambda: around(norm_1d(momentum=None))),
    "not affine": Shape(lambda: around(norm_1d(affine=False))),
    "no running statistics": Shape(lambda: around(norm_1d(track_running_stats=False))),
    "no running statistics, eval": Shape(lambda: around(norm_1d(track_running_stats=False)).eval()),
    "first layer": Shape(lambda: nn.Sequential(norm_1d(), nn.Linear(CHANNELS, 2))),
    "the model itself": Shape(norm_1d),
    "subclass": Shape(lambda: around(WithActivation(CHANNELS))),
    "functional": Shape(lambda: around(Functional())),
    "in a helper": Shape(lambda: around(nn.Identity(), lambda self, h: helper(h))),
    "called twice": Shape(lambda: around(norm_1d(), lambda self, h: self.norm(self.norm(h).sin()))),
    "frozen": Shape(lambda: around(nn.Sequential(norm_1d(), norm_1d()), frozen_beside_training)),
    "no_grad": Shape(lambda: around(norm_1d()), after_no_grad),
    "double backward": Shape(lambda: around(norm_1d()), with_penalty, extent=(3,)),
}
CHECKPOINTS = {
    f"{name}, {'reentrant' if is_reentrant else 'non-reentrant'}": Shape(
        lambda norm=norm, body=body, is_reentrant=is_reentrant: around(
            norm(), checkpointed(body, is_reentrant)
        )
    )
    for is_reentrant in (True, False)
    for name, norm, body in [
        ("layer", norm_1d, lambda self, h: self.norm(h)),
        ("cumulative", lambda: norm_1d(momentum=None), lambda self, h: self.norm(self.norm(h).sin())),
        ("helper", nn.Identity, lambda self, h: helper(h)),
    ]
}


def batch(step, size, extent=()):
    return torch.randn(size, *extent, CHANNELS, generator=torch.Generator().manual_seed(step))


def trained(shape, wrap=lambda model: model, sizes=(7,), rank=0, device="cpu", steps=3):
    """The final state dict. Each step's batch is divided into `sizes`, and this process has part `rank`."""
    torch.manual_seed(0)
    plain = shape.build().to(device)
    model, optimizer = wrap(plain), torch.optim.SGD(plain.parameters(), lr=0.05)
    for step in range(steps):
        optimizer.zero_grad()
        x = batch(step, sum(sizes), shape.extent).split(list(sizes))[rank].to(device)
        (shape.loss(model, x) * len(sizes) / sum(sizes)).backward()
        optimizer.step()
    return {name: each.cpu() for name, each in plain.state_dict().items()}


def assert_same_state(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)
