"""The right result of any training, which is what one device gives, and the comparison with it."""

import torch

from .cases import STEPS, optimizer_for
from .cases.case import DATA_ON_GPU


def weights_of(model):
    """By name, as NumPy arrays, so that they outlive simulated GPUs and cross processes."""
    weights = {name.removeprefix("module."): each.detach().cpu() for name, each in model.named_parameters()}
    return {
        name: each.to(torch.promote_types(each.dtype, torch.float64)).numpy().copy()
        for name, each in weights.items()
    }


def fit(model, step, *, ranks=(0,), steps=STEPS, optimizer=None):
    """The tests' training loop. `step(model, index, rank)` runs forward and backward on one batch.

    Each optimizer step uses the mean gradient of the batches of `ranks`. So a rank passes its own number,
    and the one-device reference passes them all. Returns the model.
    """
    optimizer = optimizer or optimizer_for(model)
    for index in range(steps):
        optimizer.zero_grad()
        for rank in ranks:
            step(model, index, rank)
        if len(ranks) > 1:
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= len(ranks)
        optimizer.step()
    return model


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def fit_case(case, wrap, ranks=(0,)):
    """Build the case from seed 0 and train `wrap(model)`. Returns the model."""
    torch.manual_seed(0)
    model, step = case.build()
    return fit(wrap(model), step, ranks=ranks)


def trained_weights(case, wrap, rank=0):
    """Train `wrap(model)` as one process or one rank does."""
    return weights_of(fit_case(case, wrap, [rank]))


def reference_weights(case, ranks=1):
    """Train on one device, averaging over the ranks' batches. Without GPUs, that is the CPU."""
    on_gpu = case.home == "cuda" and torch.cuda.is_available()
    token = DATA_ON_GPU.set(on_gpu)
    try:
        return weights_of(fit_case(case, lambda model: model.cuda() if on_gpu else model, range(ranks)))
    finally:
        DATA_ON_GPU.reset(token)


def differing_weights(actual, reference):
    """The names of the parameters that are not right."""
    assert actual.keys() == reference.keys()
    return [
        name
        for name, expected in reference.items()
        if not abs(actual[name] - expected).max() <= 2e-5 + 2e-4 * abs(expected).max()
    ]


def assert_same_weights(actual, reference):
    assert differing_weights(actual, reference) == []
