"""This rank's part of an iterable data set.

A stream has no indices, so the ranks compare its first samples, read under one random state. If those are
equal, every rank reads the whole stream and collates only its own part. If not, the stream splits itself, and
the ranks tell each other at each batch whether they have one, so that all end together.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ...epochs.record import BatchSize, Epoch
from ...utils import random_state
from ..peers import Peers, is_alone
from .fingerprint import whole_digest
from .overlap import MAX_COMPARED, Overlap
from .same_draws import FollowingStream, draws_set_aside
from .samplers import position, slice_of

_MIN_COMPARED = 4


class _CollatedPart(NamedTuple):
    """One rank's collated samples."""

    batch: Any
    size: BatchSize
    digests: list[int]  # of the samples, while `Overlap` needs them


class StreamShare:
    """Reads a stream through a plain copy of the loader, so workers see the user's own data set."""

    def __init__(self, loader_id: int, split_batches: bool) -> None:
        self.loader_id, self._split_batches = loader_id, split_batches
        self.running: Epoch | None = None
        self.was_read = False
        self._splits_itself: bool | None = None  # known from the first iteration on
        self._draws = False  # its first samples drew from a global generator of this process
        self._iterations = 0
        self._lengths: list[int] | None = None  # of each rank's stream, if it splits itself and has one
        self._reader: DataLoader[Any] | None = None  # kept for its persistent workers

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "running": None, "_reader": None}

    def length(self, loader: DataLoader[Any]) -> int:
        """Until the first iteration, the stream is taken not to split itself."""
        rounded, ranks = math.floor if loader.drop_last else math.ceil, position()[1]
        if self._lengths is None:
            return rounded(len(loader.dataset) / self._samples_to_read(loader, 0, ranks))  # type: ignore[arg-type]
        counts = [
            rounded(length / self._samples_to_read(loader, rank, ranks))
            for rank, length in enumerate(self._lengths)
        ]
        return min(counts) if loader.drop_last else max(counts)

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        epoch = self.running or Epoch(self.loader_id, loader, self)
        self.was_read = True
        generator = self._generator_for_reader(loader)
        dataset = self._compare_first_samples(loader) if self._splits_itself is None else loader.dataset
        self._iterations += 1
        if not (self._splits_itself or _needs_loader(loader)):
            key, step = (
                f"ddpfix/stream/{self.loader_id}/{self._iterations}",
                self._samples_to_read(loader, *position()),
            )
            dataset = FollowingStream(dataset, key, step, keeps_drawing=self._draws)
        parts: Iterator[_CollatedPart] = iter(self._reader_for(loader, dataset, generator))
        if self._splits_itself:
            parts = _until_all_end(parts, loader.drop_last, Overlap() if self._iterations == 1 else None)
        return _announced(parts, epoch)

    def _samples_to_read(self, loader: DataLoader[Any], rank: int, ranks: int) -> int:
        """For one of this rank's batches."""
        size = loader.batch_size or 1
        if self._splits_itself:
            return slice_of(range(size), rank, ranks)[1].samples if self._split_batches else size
        return size if self._split_batches else size * ranks

    def _generator_for_reader(self, loader: DataLoader[Any]) -> torch.Generator:
        """A copy to seed the workers from. The script's own advances as it does under DataLoader."""
        own = loader.generator or torch.default_generator
        generator: torch.Generator = random_state.copy_of(own)
        if self._reader is None:  # persistent workers are seeded once
            torch.empty((), dtype=torch.int64).random_(generator=own)
        return generator

    def _reader_for(
        self, loader: DataLoader[Any], dataset: Any, generator: torch.Generator
    ) -> DataLoader[Any]:
        rank, ranks = position()
        reader = _plain_copy(loader) if self._reader is None else self._reader
        self._reader = reader if loader.persistent_workers else None
        part = (0, 1) if self._splits_itself else (rank, ranks)
        if loader.num_workers and not self._splits_itself and not is_alone():
            # The workers of every rank have to shuffle alike.
            state = Peers("shard").all_gather(bytes(generator.get_state().tolist()), "the workers' seed")[0]
            generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))
        collate = _CollatePart(loader.collate_fn, *part, is_batched=loader.batch_sampler is not None)
        collate.shares_draws = bool(loader.num_workers) and not self._splits_itself
        if self._splits_itself and self._iterations == 1 and rank < 2:
            collate.digests_left = MAX_COMPARED
        vars(reader).update(
            dataset=dataset,
            batch_sampler=repeat(range(self._samples_to_read(loader, rank, ranks))),
            collate_fn=collate,
            generator=generator,
        )
        return reader

    def _compare_first_samples(self, loader: DataLoader[Any]) -> Any:
        """A collective. Returns the data set to read in this iteration."""
        peers, dataset = Peers("shard"), loader.dataset
        count = max(loader.batch_size or 1, _MIN_COMPARED)
        states = peers.all_gather(None if peers.rank else random_state.host_states(), "the random state")[0]
        assert states is not None
        with random_state.borrowed(states):
            state = random_state.RandomState([])
            if _needs_loader(loader):
                first = _first_digests(loader, count)
            else:  # it may be possible to read it only once
                dataset = _Resumed(dataset, count)
                first = _digests(dataset.first)
            draws = state.has_changed()
        length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        samples, have_drawn, lengths = zip(
            *peers.all_gather((first, draws, length), "the first samples"), strict=True
        )
        self._splits_itself, self._draws = any(each != samples[0] for each in samples), any(have_drawn)
        if self._splits_itself and None not in lengths:
            self._lengths = list(lengths)
        return dataset


def _needs_loader(loader: DataLoader[Any]) -> bool:
    """Only a worker may be able to open the stream, and only a loader makes a DataPipe split itself."""
    return bool(loader.num_workers) or isinstance(loader.dataset, IterDataPipe)


def _plain_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    plain: DataLoader[Any] = object.__new__(DataLoader)
    vars(plain).update(vars(loader))
    return plain


def _first_digests(loader: DataLoader[Any], count: int) -> list[int]:
    probe = _plain_copy(loader)
    vars(probe).update(
        batch_sampler=repeat(range(count)),
        drop_last=False,
        collate_fn=_digests,
        generator=torch.Generator().manual_seed(0),
        persistent_workers=False,
        pin_memory=False,
    )
    return next(iter(probe), [])


def _digests(samples: list[Any]) -> list[int]:
    return [whole_digest(sample) for sample in samples]


class _Resumed(IterableDataset[Any]):
    """A stream whose first samples have been read already."""

    def __init__(self, dataset: Any, count: int) -> None:
        self._rest = iter(dataset)
        self.first = list(islice(self._rest, count))

    def __iter__(self) -> Iterator[Any]:
        return chain(self.first, self._rest)


@dataclass
class _CollatePart:
    """Collates one rank's slice of the samples, and gives its size with it. It runs in the workers."""

    collate: Callable[[Any], Any]
    rank: int
    ranks: int
    is_batched: bool
    shares_draws: bool = False  # with a stream that has to stay alike on all ranks
    digests_left: int = 0

    def __call__(self, samples: list[Any]) -> _CollatedPart:
        own, size = slice_of(samples, self.rank, self.ranks)
        digests = _digests(samples[: self.digests_left])
        self.digests_left -= len(digests)
        with draws_set_aside() if self.shares_draws else contextlib.nullcontext():
            return _CollatedPart(self.collate(own if self.is_batched else own[0]), size, digests)


def _announced(parts: Iterator[_CollatedPart], epoch: Epoch) -> Iterator[Any]:
    for batch, size, _ in parts:
        epoch.announced.append(size)
        yield batch


def _until_all_end(
    parts: Iterator[_CollatedPart], drops_rest: bool, overlap: Overlap | None
) -> Iterator[_CollatedPart]:
    """A rank whose stream has ended repeats its last batch, or under `drop_last` ends it for all."""
    last = None
    while not is_alone():
        part, peers = next(parts, None), Peers("shard")
        digests = peers.all_gather(part and part.digests, "whether the stream goes on")
        has_batch = [each is not None for each in digests]
        has_ended = not any(has_batch) or (drops_rest and not all(has_batch))
        if overlap is not None:
            overlap.add(peers, [each or () for each in digests], has_ended)
        if has_ended:
            return
        if last is None and not all(has_batch):  # some rank has no batch to repeat
            last = peers.all_gather(part, "a batch for a rank that has none")[has_batch.index(True)]
        last = part or last
        assert last is not None
        yield part or last._replace(size=BatchSize(last.size.samples, repeats=last.size.samples))
    yield from parts
