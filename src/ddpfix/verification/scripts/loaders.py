"""Gives the run on one GPU the samples that all devices had together, with the same augmentation."""

import numbers
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...reporting import Location
from ...reporting.locations import is_installed, is_torch_or_stdlib, stack
from ...torch_private.loading import FETCHERS, INDEX_SAMPLER
from ...utils import random_state
from ..repeatable import replace
from .events import BatchRead, DatasetKey, Iteration, IterationKey, ScriptTask, send, this_process

Phase = Literal["loading", "collating"]
_SEEDS_OF_RANK = 2**20


class LoaderRecorder:
    """Sends the indices that each DataLoader reads. In the reference, it replaces them by the task's."""

    def __init__(self, task: ScriptTask) -> None:
        self._task = task
        self._thread = threading.local()
        self._datasets: dict[tuple[str, int], list[object]] = {}
        self._counts: Counter[tuple[DatasetKey, Location | None]] = Counter()
        self._unread = dict(task.batches)
        self._recent: set[IterationKey] = set()
        self._is_recent_used = False
        self._seeds: dict[int, list[int]] = {}  # by the size of a batch, since loaders read ahead
        self.has_read = False
        own_sampler = getattr(DataLoader, INDEX_SAMPLER).fget
        setattr(
            DataLoader, INDEX_SAMPLER, property(lambda loader: _Indices(self, loader, own_sampler(loader)))
        )
        for fetcher in FETCHERS:
            replace(fetcher, "fetch", self._fetch)

    @property
    def phase(self) -> Phase | None:
        return getattr(self._thread, "phase", None)

    def use_recent(self) -> set[IterationKey]:
        """The iterations that the batch at hand is from. It may go to a frozen model, and then to another."""
        self._is_recent_used = True
        return self._recent

    def sample_seeds(self, size: int) -> list[int] | None:
        """A number for each sample of a batch of that size, which is the same in every run."""
        if self.phase == "collating":
            indices = self._thread.indices or ()
            return [_seed_of([index]) for index in indices] if len(indices) == size else None
        # In forward, a replica has an unknown part of the batch, and the noise may be for the weights.
        codes = (frame.f_code for frame in stack())
        if any(each.co_name == "forward" and not is_torch_or_stdlib(each.co_filename) for each in codes):
            return None
        return self._seeds.get(size)

    def length(self, dataset: Any) -> int | None:
        """Of the next iteration to be replaced, since a schedule may be sized by it."""
        key = self._key_of(dataset)
        iterations = (*self._unread.items(), *reversed(self._task.batches.items()))
        return next((iteration.length for each, iteration in iterations if each.dataset == key), None)

    def batches(self, dataset: Any, sampler: Any) -> Iterator[Any]:
        key, length = self._next_iteration(dataset), _length(sampler)
        given, own = self._unread.pop(key, Iteration(None)) if key else Iteration(None), iter(sampler)
        for number in count():
            batch = self._in_phase("loading", next, own, None)  # even if unused, so that it draws as usual
            own_size = len(batch) if isinstance(batch, list) else 0
            if number < len(given.batches):
                batch = _one_device_batch(batch, given, number)
                self._seeds[len(batch)] = _seeds_of_rest(_plain_indices(batch) or [], given, number)
            elif number == given.length or (batch is None and key is not None):
                return
            elif key is None and isinstance(batch, list):
                batch = batch * self._task.stream_factor
            self.has_read = True
            if key is None:
                send(BatchRead(None, None, [], own_size))
            elif (indices := _plain_indices(batch)) is not None:
                self._note_read(key, len(indices))
                send(BatchRead(key, length, indices, own_size))
            yield batch

    def _note_read(self, key: IterationKey, size: int) -> None:
        self._recent, self._is_recent_used = {key} if self._is_recent_used else {key, *self._recent}, False
        if not self._task.is_reference:
            _, rank, ranks = this_process()
            gathered = [seed for each in range(ranks) for seed in _seeds_on_rank(each, size)]
            self._seeds.setdefault(len(gathered), gathered)
            self._seeds[size] = _seeds_on_rank(rank, size)

    def _key_of(self, dataset: Any) -> DatasetKey | None:
        if isinstance(dataset, IterableDataset):
            return None
        kind = type(dataset).__qualname__, _length(dataset) or 0
        known = self._datasets.setdefault(kind, [])
        if not any(each is dataset for each in known):
            known.append(dataset)
        return DatasetKey(*kind, [each is dataset for each in known].index(True))

    def _next_iteration(self, dataset: Any) -> IterationKey | None:
        if (key := self._key_of(dataset)) is None:
            return None
        # A framework takes other paths on several GPUs, so only the script's own line is the same.
        lines = (Location(frame.f_code.co_filename, frame.f_lineno) for frame in stack())
        line = next(
            (each for each in lines if not (is_installed(each.file) or is_torch_or_stdlib(each.file))), None
        )
        self._counts[key, line] += 1
        return IterationKey(key, line, self._counts[key, line])

    def _fetch(self, fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        dataset, collate = fetcher.dataset, fetcher.collate_fn
        fetcher.collate_fn = partial(self._in_phase, "collating", collate)
        self._thread.indices = _plain_indices(indices)  # None for a stream
        if not isinstance(dataset, IterableDataset):
            fetcher.dataset = _SeededSamples(dataset)
        try:
            return self._in_phase("loading", fetch, fetcher, indices)
        finally:
            fetcher.dataset, fetcher.collate_fn = dataset, collate

    def _in_phase(self, phase: Phase, function: Callable[..., Any], *args: Any) -> Any:
        outer, self._thread.phase = self.phase, phase
        try:
            return function(*args)
        finally:
            self._thread.phase = outer


class _Indices:
    """Takes the place of the sampler that a DataLoader reads and takes its length from."""

    def __init__(self, recorder: LoaderRecorder, loader: DataLoader[Any], sampler: Any) -> None:
        self._recorder, self._dataset, self._sampler = recorder, loader.dataset, sampler

    def __iter__(self) -> Iterator[Any]:
        return self._recorder.batches(self._dataset, self._sampler)

    def __len__(self) -> int:
        return self._recorder.length(self._dataset) or len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)


class _SeededSamples:
    """A data set whose random augmentation depends on the sample's index alone."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        with random_state.RandomState([]).restored_afterwards():
            return _seeded(self._dataset.__getitem__, index)

    def __getitems__(self, indices: Any) -> Any:
        with random_state.RandomState([]).restored_afterwards():
            if not (read_many := getattr(self._dataset, "__getitems__", None)):
                return [_seeded(self._dataset.__getitem__, index) for index in indices]
            parts = [_seeded(read_many, [index]) for index in indices]
            if all(isinstance(part, list) and len(part) == 1 for part in parts):
                return [sample for (sample,) in parts]
            return read_many(indices)  # it collates too


def _seeded(read: Callable[[Any], Any], index: Any) -> Any:
    seed = _seed_of(index if isinstance(index, list) else [index])
    for generator in random_state.global_generators():
        random_state.reseed(generator, seed)
    return read(index)


def _seed_of(indices: list[Any]) -> int:
    return zlib.crc32(repr(_plain_indices(indices)).encode())


def _seeds_on_rank(rank: int, size: int) -> list[int]:
    return [rank * _SEEDS_OF_RANK + place for place in range(size)]


def _seeds_of_rest(indices: list[Any], given: Iteration, number: int) -> list[int]:
    """The seeds of the samples that `_one_device_batch` has left."""
    batch, seeds = given.batches[number], given.seeds[number]
    return seeds if indices == batch else [seeds[batch.index(index)] for index in indices]


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _plain_indices(batch: Any) -> list[Any] | None:
    """None unless it is a batch of numbers or strings."""
    if not hasattr(batch, "__iter__") or isinstance(batch, str) or getattr(batch, "ndim", 1) != 1:
        return None
    indices = [
        int(each) if isinstance(each, numbers.Integral) or (torch.is_tensor(each) and not each.ndim) else each
        for each in batch
    ]
    return indices if all(type(each) in (int, str) for each in indices) else None


def _one_device_batch(own: Any, given: Iteration, number: int) -> Any:
    """A batch of `given`, without the samples that were repeated to even out the devices."""
    batch, indices = given.batches[number], _plain_indices(own)
    if indices and batch[: len(indices)] == indices and set(batch) == set(indices):
        return own
    earlier = [index for each in given.batches[:number] for index in each]
    if number + 1 == given.length and len(seen := set(earlier)) == len(earlier):
        return list(dict.fromkeys(index for index in batch if index not in seen)) or batch
    return batch


def whole_batches(by_rank: Sequence[Iteration], *, in_turn: bool = False) -> Iteration:
    """What one device reads, if it has at each step what all ranks have: as one batch, or each in turn."""
    length = by_rank[0].length
    whole = Iteration(length and length * len(by_rank) if in_turn else length)
    for batches in zip(*(each.batches for each in by_rank), strict=False):
        parts = list(enumerate(batches))
        if not in_turn and all(batch == batches[0] for batch in batches):
            parts = parts[:1]
        for joined in ([part] for part in parts) if in_turn else [parts]:
            whole.batches.append([index for _, batch in joined for index in batch])
            whole.seeds.append([seed for rank, batch in joined for seed in _seeds_on_rank(rank, len(batch))])
    return whole
