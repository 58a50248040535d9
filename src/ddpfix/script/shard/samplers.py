"""This rank's part of an order that all ranks share."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler

from ...comm import launcher
from ...epochs.record import BatchSize, Epoch
from .attributes import PassesAttributes
from .order import SharedOrder

Item = TypeVar("Item")


def position() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    if launcher.has_group():
        return dist.get_rank(), dist.get_world_size()
    if launcher.number("RANK") is None or launcher.number("WORLD_SIZE") is None:
        raise RuntimeError(
            "A loader from ddpfix.shard was used before init_process_group. Use it afterwards."
        )
    return launcher.number("RANK") or 0, launcher.number("WORLD_SIZE") or 1


def slice_of(batch: Sequence[Item], rank: int, ranks: int) -> tuple[Sequence[Item], BatchSize]:
    """A rank's contiguous part, as `tensor_split` cuts it. A rank that would get none repeats a sample."""
    size, rest = divmod(len(batch), ranks)
    if not size and 0 < rest <= rank:
        return batch[rank % rest : rank % rest + 1], BatchSize(1, repeats=1)
    start = rank * size + min(rank, rest)
    own = batch[start : start + size + (rank < rest)]
    return own, BatchSize(len(own))


class EpochShare(PassesAttributes, DistributedSampler[Any]):
    """Yields this rank's part of an epoch, and announces each batch to the epoch that is `running`.

    It is a DistributedSampler, so that Lightning does not split the loader again.
    """

    def __init__(self, loader_id: int) -> None:
        self.loader_id = loader_id
        self.running: Epoch | None = None
        self.was_read = False
        self.batched_by: BatchSampler | None = None  # the loader's, if this yields single samples

    def __iter__(self) -> Iterator[Any]:
        # A generator starts an epoch only once it is read. DataLoader makes iterators that it never reads.
        epoch, self.running = self.running or Epoch(self.loader_id, self, self), None
        self.was_read = True
        for items, size in self._batches(epoch):
            epoch.announced.append(size)
            yield from items

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "running": None}

    def _batches(self, epoch: Epoch) -> Iterator[tuple[Sequence[Any], BatchSize]]:
        """For each batch, what to yield and its size."""
        raise NotImplementedError


class _OrderShare(EpochShare):
    """A share of a `SharedOrder`, which keeps the count of epochs."""

    def __init__(self, order: SharedOrder) -> None:
        super().__init__(order.loader_id)
        self.order = order

    @property
    def epoch(self) -> int:  # type: ignore[override]
        return self.order.epoch

    def set_epoch(self, epoch: int) -> None:
        self.order.set_epoch(epoch)


class BatchSlices(_OrderShare):
    """A slice of each batch that one device would get."""

    _wrapped = "batches"

    def __init__(self, batches: Any, order: SharedOrder) -> None:
        super().__init__(order)
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def _batches(self, epoch: Epoch) -> Iterator[tuple[Sequence[Any], BatchSize]]:
        rank, ranks = position()
        epoch.shared_number = self.order.next_shared_number()
        for batch in self.batches:
            own, size = slice_of(batch if hasattr(batch, "__getitem__") else list(batch), rank, ranks)
            yield [own], size


class DealtShare(_OrderShare):
    """Every nth item. The last round is dropped, or filled up with the first items."""

    _wrapped = "order"

    def __init__(self, order: SharedOrder, drops_rest: bool) -> None:
        self.drop_last = drops_rest
        super().__init__(order)

    def __len__(self) -> int:
        total, ranks = len(self.order), position()[1]
        return total // ranks if self.drop_last else -(-total // ranks)

    def _batches(self, epoch: Epoch) -> Iterator[tuple[Sequence[Any], BatchSize]]:
        epoch.shared_number = self.order.next_shared_number()
        return _in_batches(self._dealt(), self.batched_by)

    def _dealt(self) -> Iterator[tuple[Any, bool]]:
        (rank, ranks), order = position(), iter(self.order)
        first = items = list(islice(order, ranks))
        while len(items) == ranks:
            yield items[rank], False
            items = list(islice(order, ranks))
        if items and not self.drop_last:
            is_repeat = rank >= len(items)
            yield first[(rank - len(items)) % len(first)] if is_repeat else items[rank], is_repeat


class OwnDistributedShare(EpochShare):
    """Calls `set_epoch` on the user's DistributedSampler before each epoch, so that it reshuffles."""

    _wrapped = "source"

    def __init__(self, source: DistributedSampler[Any], loader_id: int) -> None:
        super().__init__(loader_id)
        self.epoch = self._epoch_given = source.epoch
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def _batches(self, epoch: Epoch) -> Iterator[tuple[Sequence[Any], BatchSize]]:
        source: Any = self.source
        # The script may go on calling set_epoch on its own sampler, to resume for instance.
        self._epoch_given = self.epoch if source.epoch == self._epoch_given else source.epoch
        self.epoch = self._epoch_given + 1
        source.set_epoch(self._epoch_given)
        own = len(source)
        if type(source) is DistributedSampler:  # it fills up the last round as `DealtShare` does
            own = len(range(source.rank, len(source.dataset), source.num_replicas))  # type: ignore[arg-type]
        return _in_batches(((item, turn >= own) for turn, item in enumerate(source)), self.batched_by)


def _in_batches(
    items: Iterable[tuple[Any, bool]], batching: BatchSampler | None
) -> Iterator[tuple[Sequence[Any], BatchSize]]:
    """Groups items, each with whether it is a repeat, as the loader will. Without `batching`, singly."""
    items = iter(items)
    while group := list(islice(items, 1 if batching is None else batching.batch_size)):
        batch, repeats = [item for item, _ in group], sum(is_repeat for _, is_repeat in group)
        each = len(batch[0]) if batching is None and isinstance(batch[0], list) else 1
        yield batch, BatchSize(len(batch) * each, repeats * each)
