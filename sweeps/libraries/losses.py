"""Losses that several subjects share."""

import torch
from torch import nn
from torch.nn import functional

from ..subject import Batch, Loss

WORDS = 50
LENGTH = 8
Built = tuple[nn.Module, Loss]


def squared_error(output: torch.Tensor, batch: Batch) -> torch.Tensor:
    return functional.mse_loss(output, batch.floats(*output.shape[1:]))


def word_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    return functional.cross_entropy(logits.transpose(1, 2), batch.integers(0, WORDS, logits.shape[1]))


def regression(*shape: int) -> Loss:
    return lambda model, batch: squared_error(model(batch.floats(*shape)), batch)


def language_modelling(length: int = LENGTH) -> Loss:
    return lambda model, batch: word_loss(model(batch.integers(1, WORDS, length)), batch)
