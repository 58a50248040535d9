"""A model that a sweep trains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn


class Batch(NamedTuple):
    """Draws one batch, which is the same wherever the same `Batch` is asked."""

    rows: int
    is_ragged: bool  # the two halves hold different numbers of rows and of labels
    device: str
    generator: torch.Generator

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, (self.rows, *shape), generator=self.generator).to(self.device)

    def floats(self, *shape: int) -> torch.Tensor:
        return torch.randn(self.rows, *shape, generator=self.generator).to(self.device)

    def lengths(self, longest: int) -> torch.Tensor:
        """On the CPU, as `pack_padded_sequence` wants them."""
        padding = torch.arange(self.rows) if self.is_ragged else torch.arange(self.rows) % 2 * 2
        return longest - padding

    def mask(self, longest: int) -> torch.Tensor:
        return (torch.arange(longest) < self.lengths(longest)[:, None]).to(self.device)


# Calls the model, whatever wraps it, and returns the loss.
Loss = Callable[[nn.Module, Batch], torch.Tensor]


@dataclass(frozen=True)
class Subject:
    name: str
    kind: str
    build: Callable[[], tuple[nn.Module, Loss]]


class Excluded(Exception):
    """The subject cannot be judged, for a reason that lies in it or in the sweep."""
