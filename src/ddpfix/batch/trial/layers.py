"""Compares what each layer returned for each sample, whole and split.

A final loss is weak evidence: early in training it hardly depends on the input, and a mean averages
differences away.
"""

import enum
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from ..closeness import rows_agree, samples_of


class RowsKey(NamedTuple):
    """Outputs with one key hold rows that can be compared."""

    layer: Hashable
    dim: int
    row_shape: torch.Size


class _Output(NamedTuple):
    """A few numbers from each row of one output."""

    key: RowsKey
    samples: torch.Tensor
    draws_before: int  # how many random draws of the run, not replaced, came before it


class LayerOutputs:
    """The outputs of the operations that used a weight, in one run."""

    def __init__(self) -> None:
        self._outputs: list[_Output] = []

    def add(self, layer: Hashable, output: torch.Tensor, draws_before: int) -> None:
        if output.is_nested or output.layout is not torch.strided or not output.is_floating_point():
            return
        for dim in range(min(2, output.dim() - 1)):  # the batch is in dim 0, or in dim 1 if time comes first
            rows = output.detach().transpose(0, dim)
            if (samples := samples_of(rows)) is not None:
                self._outputs.append(_Output(RowsKey(layer, dim, rows.shape[1:]), samples, draws_before))

    def seen(self) -> set[Hashable]:
        return {output.key.layer for output in self._outputs}

    def rows(self, max_draws: int) -> dict[RowsKey, torch.Tensor]:
        groups = defaultdict(list)
        for key, samples, draws_before in self._outputs:
            if draws_before <= max_draws:
                groups[key].append(samples)
        return {key: torch.cat([each.to(parts[0].device) for each in parts]) for key, parts in groups.items()}


class Layers(enum.Enum):
    """What the layers' outputs show about a split."""

    DIFFERENT = enum.auto()  # some layer gave a sample another value
    REPEATED = enum.auto()  # every replica computed all that the whole batch did, so nothing is gained
    INCOMPLETE = enum.auto()  # some layer cannot be compared, as when each chunk is padded to its own length
    SAME = enum.auto()


def compare_layers(
    whole: dict[RowsKey, torch.Tensor], chunks: Sequence[dict[RowsKey, torch.Tensor]], tolerance: float
) -> Layers:
    repeated, compared = 0, set()
    for key, expected in whole.items():
        parts = [chunk.get(key) for chunk in chunks]
        agrees = rows_agree(parts, expected, tolerance)
        if agrees is None and all(part is not None and part.shape == expected.shape for part in parts):
            agrees = all(rows_agree([part], expected, tolerance) for part in parts)
            repeated += 1
        if agrees is False:
            return Layers.DIFFERENT
        if agrees:
            compared.add(key.layer)
    if any(key.layer not in compared for key in whole):
        return Layers.INCOMPLETE
    return Layers.REPEATED if whole and repeated == len(whole) else Layers.SAME
