"""Finds the repeated samples with which Accelerate fills the ranks' last batches of an epoch."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler

from ..utils.trees import tensors_in


class PaddedBatch(NamedTuple):
    """One rank's batch, whose first `own` samples are not repeats."""

    whole: Any
    trimmed: Any  # `whole` itself, if its samples cannot be told apart
    own: int


def rows_of(batch: Any) -> int:
    return next((len(each) for each in tensors_in(batch) if each.dim()), 1)


def own_samples(trainer: Any, batch: Any) -> int | None:
    """How many samples of the batch that was just fetched are not repeats. None if it has no repeats."""
    state, loader = trainer.accelerator.gradient_state, trainer.callback_handler.train_dataloader
    if not state.end_of_dataloader:
        return None
    shard = getattr(loader, "batch_sampler", None)
    sampler = getattr(shard, "batch_sampler", None)
    if type(loader).__name__ == "DataLoaderDispatcher" and state.remainder > 0:
        size, left = rows_of(batch), state.remainder
    elif type(sampler) is BatchSampler and not sampler.drop_last and getattr(shard, "even_batches", False):
        size = loader.total_batch_size // trainer.accelerator.num_processes
        left = len(sampler.sampler) % loader.total_batch_size or loader.total_batch_size  # type: ignore[arg-type]
    else:
        return None
    own = max(left - trainer.accelerator.process_index * size, 0)
    return own if own < size else None


def without_repeats(batch: Any, own: int) -> PaddedBatch:
    rows = rows_of(batch)
    # A collator that packs the samples into one row, or gives some of them several, hides their bounds.
    is_plain = rows > own and all(len(each) == rows for each in tensors_in(batch) if each.dim())
    is_mapping = isinstance(batch, MutableMapping)
    return PaddedBatch(batch, _first_rows(batch, own, rows) if is_plain and is_mapping else batch, own)


def _first_rows(value: Any, count: int, rows: int) -> Any:
    if isinstance(value, Mapping):
        trimmed: Any = copy.copy(value)
        trimmed.update({key: _first_rows(part, count, rows) for key, part in value.items()})
        return trimmed
    if isinstance(value, torch.Tensor):
        return value[:count] if value.dim() else value
    if isinstance(value, list | tuple) and any(True for _ in tensors_in(value)):
        return [_first_rows(part, count, rows) for part in value]
    return value[:count] if isinstance(value, list | tuple) and len(value) == rows else value
