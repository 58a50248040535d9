"""Tells when something else has already chosen this model's devices."""

import os

import torch.distributed as dist
from torch import nn

from ..reporting.locations import stack

_DRIVERS = (
    "accelerate.",
    "lightning.",
    "lightning_fabric.",
    "pytorch_lightning.",
    "torch.nn.parallel.",
    "transformers.pipelines.",
    "transformers.trainer",
)


def is_one_rank() -> bool:
    """A rank has one GPU, even when it is the only rank."""
    return "LOCAL_RANK" in os.environ or (dist.is_available() and dist.is_initialized())


def chose_one_device(model: nn.Module) -> bool:
    if vars(model).get("_is_accelerate_prepared"):
        return True
    return any(str(frame.f_globals.get("__name__")).startswith(_DRIVERS) for frame in stack())
