"""One order of samples for all ranks: that of the first rank's sampler.

Every rank runs its own sampler, untouched, so its generators advance as they do on one device. But the ranks'
generators may differ, so the first rank publishes its indices and the others use those.
"""

import copy
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ...comm import launcher
from ...utils.random_state import copy_of, is_generator, reseed
from .attributes import PassesAttributes
from .first_rank import from_first_rank

_CHUNK_INDICES = 1 << 16
_REMEMBERED_EPOCHS = 64
_TORCH_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class SharedOrder(PassesAttributes, DistributedSampler[Any]):
    """Yields the whole of `source`, in the same order on every rank, and holds only a chunk of it at a time.

    `exact_step`: if given, the order has to be that of one device, which reads this many indices at a time.
    `is_shared`: False if the first rank's indices would not fit the others' data sets.
    """

    _wrapped = "source"

    def __init__(self, source: Any, loader_id: int, *, exact_step: int | None, is_shared: bool) -> None:
        self.loader_id, self.epoch = loader_id, 0
        self._exact_step = exact_step
        self._is_shared = is_shared and not _is_sequential(source)
        self._iterations = 0
        self._is_epoch_set = False
        generator = getattr(source, "generator", None)
        self._seed = (
            generator.initial_seed() if isinstance(generator, torch.Generator) else torch.initial_seed()
        )
        self._start_states: dict[int, torch.Tensor] = {}  # of the source's generator, in epochs that ended
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_epoch_set = epoch, True
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)

    def next_shared_number(self) -> int | None:
        """The number of the next iteration, if the ranks have to agree on it."""
        return self._iterations + 1 if self._is_shared else None

    def __iter__(self) -> Iterator[Any]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        self._iterations += 1
        name = f"ddpfix/order/{self.loader_id}/{self._iterations}"
        if hasattr(self.source, "set_epoch") and self._exact_step is None:
            self.source.set_epoch(epoch)
        source, start_state = self._source_for(epoch)
        if not self._is_shared or not launcher.has_group():
            yield from map(_snapshot, source)
            return
        chunks = self._chunks(source)
        for number in count():
            items, is_last = from_first_rank(f"{name}/{number}", next(chunks, ([], True)))
            yield from items
            if is_last:
                break
        for _ in islice(chunks, 1):  # a sampler may draw once more as it ends
            pass
        if start_state is not None:
            self._start_states[epoch] = start_state
            self._start_states.pop(epoch - _REMEMBERED_EPOCHS, None)

    def _source_for(self, epoch: int) -> tuple[Any, torch.Tensor | None]:
        """The sampler to read, and the state from which this epoch can be drawn again."""
        source = self.source
        if self._is_epoch_set and epoch in self._start_states:
            return _replaying(source, self._start_states[epoch]), None
        if self._is_epoch_set and self._exact_step is None:
            return _seeded(source, random.Random(f"{self._seed} {self.loader_id} {epoch}")), None
        if type(source) in _TORCH_SAMPLERS:
            return source, (source.generator or torch.default_generator).get_state()
        return source, None

    def _chunks(self, source: Any) -> Iterator[tuple[list[Any], bool]]:
        """Runs of the source's items, each with whether it is known to be the last."""
        total = len(source) if type(source) in _TORCH_SAMPLERS else None
        limit = self._exact_step if self._exact_step and not _draws_at_start(source) else _CHUNK_INDICES
        chunk, size = [], 0
        for read, item in enumerate(source, 1):
            chunk.append(_snapshot(item))
            size += len(item) if isinstance(item, list) else 1
            if size >= limit or read == total:
                yield chunk, read == total
                chunk, size = [], 0
        yield chunk, True


def _is_sequential(source: Any) -> bool:
    return type(source.sampler if type(source) is BatchSampler else source) in (SequentialSampler, range)


def _draws_at_start(source: Any) -> bool:
    """Whether reading ahead leaves every generator of the script's as it is on one device."""
    if type(source) is RandomSampler and source.generator is not None:
        return not source.replacement and source.num_samples <= len(source.data_source)
    return type(source) in _TORCH_SAMPLERS


def _snapshot(item: Any) -> Any:
    """A batch sampler may refill and yield the same list, and a view would be pickled with all its base."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    return list(item) if isinstance(item, list) else item


def _replaying(source: Any, state: torch.Tensor) -> Any:
    """A copy of one of torch's samplers that draws what the sampler drew from this state."""
    replay = copy.copy(source)
    replay.generator = torch.Generator(source.generator.device if source.generator else "cpu")
    replay.generator.set_state(state)
    if type(source) is RandomSampler and source.generator is None:  # it draws only a seed from the global one
        replay.generator.manual_seed(
            int(torch.empty((), dtype=torch.int64).random_(generator=replay.generator))
        )
    return replay


def _seeded(sampler: Any, seeds: random.Random, depth: int = 2) -> Any:
    """A copy with generators of its own, or the sampler itself if it holds none."""
    changes = {}
    for name, held in getattr(sampler, "__dict__", {}).items():
        if is_generator(held) or (
            name == "generator" and held is None and isinstance(sampler, _TORCH_SAMPLERS)
        ):
            changes[name] = torch.Generator() if held is None else copy_of(held)
            reseed(changes[name], seeds.getrandbits(32))
        elif depth and isinstance(held, Sampler) and (inner := _seeded(held, seeds, depth - 1)) is not held:
            changes[name] = inner
    if changes:
        sampler = copy.copy(sampler)
        vars(sampler).update(changes)
    return sampler
