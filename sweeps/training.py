"""The training loop that every column shares."""

import contextlib
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

from ddpfix.simulator import count_work

from .subject import Batch, Excluded, Loss, Subject

ROWS = (4, 4, 5)  # the last batch is ragged
_STEP_LENGTH = 0.03
_COUNTED_STEP = 1  # in the first, a layer that initialises itself rightly runs on one GPU

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Recipe:
    subject: Subject
    rate: float = 0.0
    noise_seed: int = 0
    freezes_batch_norm: bool = False


@dataclass
class Run:
    weights: list[Weights] = field(default_factory=list)  # after each step
    work: Counter[str] = field(default_factory=Counter)


def built(recipe: Recipe) -> tuple[nn.Module, Loss]:
    _seed(0)
    model, loss = recipe.subject.build()
    model.train()
    if recipe.freezes_batch_norm:
        for layer in batch_norms(model):
            layer.eval()
    return model, loss


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]


def batch_for(step: int, rank: int, device: str) -> Batch:
    return Batch(ROWS[step], step == len(ROWS) - 1, device, torch.Generator().manual_seed(10 * step + rank))


def weights_of(model: nn.Module) -> Weights:
    return {name: each.detach().cpu().double().numpy().copy() for name, each in model.named_parameters()}


def learning_rate(model: nn.Module, loss: Loss) -> float:
    """One that gives every model a first step of the same length: well above rounding, and not chaotic."""
    loss(model, batch_for(0, 0, "cpu")).mean().backward()
    norm = sum(float(each.grad.square().sum()) for each in model.parameters() if each.grad is not None) ** 0.5
    if not 0 < norm < float("inf"):
        raise Excluded(f"its gradient's norm on one device is {norm}")
    return _STEP_LENGTH / norm


def train(
    recipe: Recipe,
    device: str,
    ranks: Sequence[int],
    wrap: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Run:
    """Each step averages the gradients of the batches of `ranks`."""
    model, loss = built(recipe)
    wrapped = wrap(model.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=recipe.rate, momentum=0.5)
    run = Run()
    for step in range(len(ROWS)):
        optimizer.zero_grad()
        for rank in ranks:
            _seed(1000 * recipe.noise_seed + 10 * step + rank)
            with count_work() if step == _COUNTED_STEP else contextlib.nullcontext(Counter()) as work:
                # Stock DataParallel returns one loss for each replica, and scripts take their mean.
                value = loss(wrapped, batch_for(step, rank, device)).mean()
            run.work += work
            (value / len(ranks)).backward()
        optimizer.step()
        run.weights.append(weights_of(model))
    return run


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
