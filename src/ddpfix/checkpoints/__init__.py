"""Weights as people saved them: find the files, read them, match the keys, then change the model."""

from .loading import Loaded, load_checkpoint

__all__ = ["Loaded", "load_checkpoint"]
