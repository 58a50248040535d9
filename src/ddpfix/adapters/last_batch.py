"""Finds the repeated samples with which Accelerate fills the ranks' last batches of an epoch."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from ..epochs.record import BatchSize
from ..utils.trees import tensors_in


class RankBatch(NamedTuple):
    """One rank's batch, as a step should see it."""

    inputs: Any  # what the step runs on. If it has repeats, they are all of it, or copies of its one sample.
    size: BatchSize  # of `inputs`
    counted: Any  # without any repeat, for Trainer's count of the labels

    @classmethod
    def whole(cls, batch: Any) -> "RankBatch":
        return cls(batch, BatchSize(_rows_of(batch)), batch)


def padded_size(accelerator: Any, loader: Any, batch: Any) -> BatchSize | None:
    """This rank's part of the batch that `loader` has just given. None if no rank's part has repeats."""
    state, ranks = accelerator.gradient_state, accelerator.num_processes
    if not state.end_of_dataloader:
        return None
    shard = getattr(loader, "batch_sampler", None)
    sampler = getattr(shard, "batch_sampler", None)
    if type(loader).__name__ == "DataLoaderDispatcher":
        size, left = _rows_of(batch), state.remainder
    elif type(sampler) is BatchSampler and not sampler.drop_last and getattr(shard, "even_batches", False):
        size = loader.total_batch_size // ranks
        left = len(sampler.sampler) % loader.total_batch_size  # type: ignore[arg-type]
    else:
        return None
    if not 0 < left < size * ranks:
        return None
    own = min(max(left - accelerator.process_index * size, 0), size)
    return BatchSize(size, size - own)


def without_repeats(batch: Any, size: BatchSize, may_cut: bool) -> RankBatch | None:
    """None if the repeats have to stay beside the rank's own samples."""
    own, rows = size.samples - size.repeats, _rows_of(batch)
    if not size.repeats:
        return RankBatch.whole(batch)
    if not isinstance(batch, MutableMapping):
        return None
    if not own:  # it runs all the same, with no weight
        return RankBatch(batch, BatchSize(rows, rows), _selected(batch, [], rows))
    # A collator that packs the samples into one row, or gives each of them several, hides their bounds.
    if not may_cut or any(len(each) != size.samples for each in tensors_in(batch) if each.dim()):
        return None
    counted = _selected(batch, [*range(own)], rows)
    if own == 1:  # `squeeze()` and batch norm fail on one sample, which the script may never have met
        return RankBatch(_selected(batch, [0, 0], rows), BatchSize(2, 1), counted)
    return RankBatch(counted, BatchSize(own), counted)


def _rows_of(batch: Any) -> int:
    return next((len(each) for each in tensors_in(batch) if each.dim()), 1)


def _selected(value: Any, indices: list[int], rows: int) -> Any:
    if isinstance(value, Mapping):
        result: Any = copy.copy(value)
        result.update({key: _selected(part, indices, rows) for key, part in value.items()})
        return result
    if isinstance(value, list | tuple):
        if any(True for _ in tensors_in(value)):
            return [_selected(part, indices, rows) for part in value]
        return [value[index] for index in indices] if len(value) == rows else value
    shape = getattr(value, "shape", ())  # of a tensor or a NumPy array
    return value[indices] if shape and (isinstance(value, torch.Tensor) or shape[0] == rows) else value
