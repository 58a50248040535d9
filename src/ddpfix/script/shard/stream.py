"""This rank's part of an iterable data set.

A stream has no indices, so the ranks compare their first samples. If those are equal, every rank reads the
whole stream and collates only its own part. If not, the stream splits itself, and the ranks tell each other
at each batch whether they have one, so that all end together.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from ...epochs.record import BatchSize, Epoch
from ...utils import random_state
from ..peers import Peers, is_alone
from ..rules import DATASETS_DIFFER, advise
from .fingerprint import whole_digest
from .samplers import position, slice_of

_MIN_COMPARED = 4


class StreamShare:
    """Reads a stream through a plain copy of the loader, so workers see the user's own data set."""

    def __init__(self, loader_id: int, split_batches: bool) -> None:
        self.loader_id, self._split_batches = loader_id, split_batches
        self.running: Epoch | None = None
        self.was_read = False
        self._splits_itself: bool | None = None  # known from the first iteration on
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
        parts = iter(self._reader_for(loader, dataset, generator))
        if self._splits_itself:
            parts = _until_all_end(parts, loader.drop_last)  # type: ignore[assignment]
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
        vars(reader).update(
            dataset=dataset,
            batch_sampler=repeat(range(self._samples_to_read(loader, rank, ranks))),
            collate_fn=_CollatePart(loader.collate_fn, *part, is_batched=loader.batch_sampler is not None),
            generator=generator,
        )
        return reader

    def _compare_first_samples(self, loader: DataLoader[Any]) -> Any:
        """A collective. Returns the data set to read in this iteration."""
        peers, dataset = Peers("shard"), loader.dataset
        count = max(loader.batch_size or 1, _MIN_COMPARED)
        states = list(map(random_state.digest, random_state.global_generators()))
        # Only a worker may be able to open the stream, and only a loader makes a DataPipe split itself.
        if loader.num_workers or isinstance(dataset, IterDataPipe):
            probe = _plain_copy(loader)
            vars(probe).update(
                batch_sampler=repeat(range(count)),
                drop_last=False,
                collate_fn=_digests,
                generator=torch.Generator().manual_seed(0),
                persistent_workers=False,
                pin_memory=False,
            )
            first: list[int] = next(iter(probe), [])
        else:  # it may be possible to read it only once
            dataset = _Resumed(dataset, count)
            first = _digests(dataset.first)
        after = map(random_state.digest, random_state.global_generators())
        drawn_from = [state for state, later in zip(states, after, strict=False) if state != later]
        length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        samples, drawn, lengths = zip(
            *peers.all_gather((first, drawn_from, length), "the first samples"), strict=True
        )
        self._splits_itself = any(each != samples[0] for each in samples)
        if self._splits_itself and None not in lengths:
            self._lengths = list(lengths)
        if self._splits_itself and any(each != drawn[0] for each in drawn):
            problem = (
                "The ranks' streams begin with different samples, and draw from generators that were seeded "
                "differently. Unless the stream splits itself between the ranks, every rank reads all of it."
            )
            advise(DATASETS_DIFFER.finding("", peers.line, problem=problem, action="it is not split."))
        return dataset


def _plain_copy(loader: DataLoader[Any]) -> DataLoader[Any]:
    plain: DataLoader[Any] = object.__new__(DataLoader)
    vars(plain).update(vars(loader))
    return plain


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

    def __call__(self, samples: list[Any]) -> tuple[Any, BatchSize]:
        own, size = slice_of(samples, self.rank, self.ranks)
        return self.collate(own if self.is_batched else own[0]), size


def _announced(parts: Iterator[tuple[Any, BatchSize]], epoch: Epoch) -> Iterator[Any]:
    for batch, size in parts:
        epoch.announced.append(size)
        yield batch


def _until_all_end(
    parts: Iterator[tuple[Any, BatchSize]], drops_rest: bool
) -> Iterator[tuple[Any, BatchSize]]:
    """A rank whose stream has ended repeats its last batch, or under `drop_last` ends it for all."""
    last = None
    while not is_alone():
        part, peers = next(parts, None), Peers("shard")
        has_batch = peers.all_gather(part is not None, "whether the stream goes on")
        if not any(has_batch) or (drops_rest and not all(has_batch)):
            return
        if last is None and not all(has_batch):  # some rank has no batch to repeat
            last = peers.all_gather(part, "a batch for a rank that has none")[has_batch.index(True)]
        last = part or last
        assert last is not None
        yield part or (last[0], BatchSize(last[1].samples, repeats=last[1].samples))
    yield from parts
