"""Adapts the objects that Trainer and Accelerate put around a prepared model. All of it can be undone."""

from .frameworks import FrameworkAdapter
from .trainer import leave_later_models, prepare_later_models

__all__ = ["FrameworkAdapter", "leave_later_models", "prepare_later_models"]
