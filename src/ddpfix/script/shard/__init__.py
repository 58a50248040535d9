"""`shard`: one DataLoader, split between the ranks.

- `order.py`: all ranks follow the order of the first rank's sampler.
- `samplers.py`: this rank's part of that order. `stream.py` does the same for an iterable data set,
  with `same_draws.py` and `overlap.py`.
- `loader.py`: the copy of the loader, which records each batch that it delivers.
- `fingerprint.py`: whether the ranks have the same data.
"""

from itertools import count
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ...comm import launcher
from ..peers import Peers
from .fingerprint import have_same_length
from .loader import is_sharded, sharded_copy
from .order import SharedOrder
from .samplers import BatchSlices, DealtShare, EpochShare, OwnDistributedShare
from .stream import StreamShare

Loader = TypeVar("Loader", bound=DataLoader[Any])

_loader_ids = count()  # the same on all ranks, since all call `shard` in the same order


def shard(loader: Loader, *, split_batches: bool = False) -> Loader:
    """A loader like this one that gives each rank its own share, in the same number of batches.

    Call it on every rank. A loader that shuffles does so as on one device, with no `set_epoch`. To even out
    the shares a few samples are repeated, which `gather` leaves out. With one rank, the result is `loader`.

    Args:
        split_batches: if True, `batch_size` is the whole batch's, and each rank gets a slice of the batch
            that one device would get. If False, it is each rank's.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"ddpfix.shard takes a torch DataLoader, but `loader` is a {type(loader).__name__}. "
            "Use ddpfix.shard(DataLoader(dataset, batch_size=...))."
        )
    if not isinstance(split_batches, bool):
        raise TypeError(f"ddpfix.shard: `split_batches` takes True or False, not {split_batches!r}.")
    if not launcher.has_several_ranks() or is_sharded(loader):
        return loader
    _check_can_split(loader, split_batches)
    peers = None if launcher.is_waiting_for_framework() else Peers("shard")
    source, batches = _source_of(loader), loader.batch_sampler
    is_same_data = peers is None or have_same_length(peers, loader, source, split_batches)
    loader_id = next(_loader_ids)
    if isinstance(loader.dataset, IterableDataset):
        return sharded_copy(loader, StreamShare(loader_id, split_batches))

    # The user's own batch sampler yields whole batches. Any other source yields samples.
    is_plain = isinstance(batches, BatchSampler) and source is not batches
    batching = (
        (batches.batch_size, batches.drop_last) if isinstance(batches, BatchSampler) and is_plain else None
    )
    exact_step = (batching[0] if batching else 1) if split_batches else None
    order = SharedOrder(source, loader_id, exact_step=exact_step, is_shared=is_same_data)
    if split_batches:
        slices = BatchSlices(BatchSampler(order, *batching) if batching else order, order)
        if batches is None:
            return sharded_copy(loader, slices, sampler=slices)
        return sharded_copy(loader, slices, batch_sampler=slices, **({"sampler": order} if batching else {}))

    share: EpochShare
    if isinstance(source, DistributedSampler):
        share = OwnDistributedShare(source, loader_id)
    else:
        share = DealtShare(order, drops_rest=bool(getattr(batches, "drop_last", False)))
    if batching:
        share.batched_by = BatchSampler(share, *batching)
        return sharded_copy(loader, share, sampler=share, batch_sampler=share.batched_by)
    return sharded_copy(loader, share, **{"sampler" if batches is None else "batch_sampler": share})


def _check_can_split(loader: DataLoader[Any], split_batches: bool) -> None:
    source = _source_of(loader)
    held = getattr(source, "__dict__", {}).values() if source is loader.batch_sampler else ()
    if any(isinstance(each, DistributedSampler) for each in held):
        raise ValueError(
            f"{type(source).__name__} draws from a DistributedSampler, so the loader is split "
            "already. Leave ddpfix.shard out, or give it a plain sampler."
        )
    if split_batches and isinstance(source, DistributedSampler):
        raise ValueError(
            "ddpfix.shard: split_batches=True needs the batches of one device, but a DistributedSampler has "
            "split them already. Leave that sampler out, and pass shuffle=True to the DataLoader."
        )
    if split_batches and loader.batch_sampler is None and not isinstance(source, BatchSampler):
        raise ValueError(
            "ddpfix.shard: split_batches=True cannot slice the items of a loader with batch_size=None. Let "
            "the DataLoader make the batches, or leave split_batches out to give each rank whole items."
        )


def _source_of(loader: DataLoader[Any]) -> Any:
    """What yields the indices, or whole batches of them where the batching is the user's own."""
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if type(batches) is BatchSampler else batches
