"""The right result of a case: what one device gives."""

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


def trained_weights(case, wrap, rank=0):
    """Train `wrap(model)` as one process or one rank does."""
    torch.manual_seed(0)
    model, step = case.build()
    model = wrap(model)
    optimizer = optimizer_for(model)
    for index in range(STEPS):
        optimizer.zero_grad()
        step(model, index, rank)
        optimizer.step()
    return weights_of(model)


def reference_weights(case, ranks=1):
    """Train on one device, averaging over the ranks' batches. Without GPUs, that is the CPU."""
    on_gpu = case.home == "cuda" and torch.cuda.is_available()
    token = DATA_ON_GPU.set(on_gpu)
    try:
        torch.manual_seed(0)
        model, step = case.build()
        if on_gpu:
            model.cuda()
        optimizer = optimizer_for(model)
        for index in range(STEPS):
            optimizer.zero_grad()
            for rank in range(ranks):
                step(model, index, rank)
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad /= ranks
            optimizer.step()
        return weights_of(model)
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
