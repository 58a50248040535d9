"""`shard`: one DataLoader, split between the ranks."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..comm import launcher
from ..reporting import debug
from ..utils.random_state import global_generators, is_generator, reseed, saved_state

Loader = TypeVar("Loader", bound=DataLoader[Any])


def shard(loader: Loader) -> Loader:
    """A loader like this one that gives each rank its own share, in the same number of batches.

    Call it on every rank. A loader that shuffles does so anew in each epoch, with no `set_epoch`.
    To even out the shares, a few samples are repeated, or dropped under `drop_last=True`.
    With one rank, the result is `loader` itself.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"ddpfix.shard takes a torch DataLoader, but `loader` is a {type(loader).__name__}. "
            "Use ddpfix.shard(DataLoader(dataset, batch_size=...))."
        )
    if not launcher.has_several_ranks() or _is_split_already(loader):
        return loader
    _check_can_split(loader)
    debug.configure()  # a script may call this before `prepare`
    if not launcher.is_waiting_for_framework():
        launcher.default_group(None)
    sharded = copy.copy(loader)
    # DataLoader's __setattr__ refuses a new sampler. `_iterator` holds the original's persistent workers.
    vars(sharded).update(_samplers_for(loader), _iterator=None)
    return sharded


def _is_split_already(loader: DataLoader[Any]) -> bool:
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    return is_accelerates or any(
        isinstance(each, _EpochSampler) for each in (loader.sampler, loader.batch_sampler)
    )


def _check_can_split(loader: DataLoader[Any]) -> None:
    if isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            f"ddpfix.shard cannot split {type(loader.dataset).__name__}, an iterable data set: it has no "
            "indices. Let each rank's data set yield its own part, as in `itertools.islice(samples, rank, "
            "None, ranks)`, leave shard out, and train inside `with model.join():` in case the parts differ."
        )
    sampler = _source_of(loader)
    if not isinstance(sampler, Sized):
        raise ValueError(
            f"ddpfix.shard cannot split {type(sampler).__name__}: it has no __len__, so it may never end. "
            "Give it one, or split it by rank yourself and train inside `with model.join():`."
        )
    if type(loader.batch_sampler) is not BatchSampler and _distributed_sampler_in(loader.batch_sampler):
        raise ValueError(
            f"{type(loader.batch_sampler).__name__} draws from a DistributedSampler, so the loader is split "
            "already. Leave ddpfix.shard out, or give it a plain sampler."
        )


def _distributed_sampler_in(batch_sampler: Any) -> bool:
    return any(
        isinstance(held, DistributedSampler) for held in getattr(batch_sampler, "__dict__", {}).values()
    )


def _source_of(loader: DataLoader[Any]) -> Any:
    """What yields the indices, or whole batches of them where the batching is the user's own."""
    batches = loader.batch_sampler
    if batches is None:
        return loader.sampler
    return batches.sampler if type(batches) is BatchSampler else batches


def _samplers_for(loader: DataLoader[Any]) -> dict[str, Any]:
    source, batches = _source_of(loader), loader.batch_sampler
    if isinstance(source, DistributedSampler):
        share: _EpochSampler = _EpochSampler(source)
    else:
        share = _ShardSampler(
            source, _shared_seed(source), drops_rest=bool(getattr(batches, "drop_last", False))
        )
    if batches is None:
        return {"sampler": share}
    if source is batches:
        return {"batch_sampler": share}
    assert isinstance(batches, BatchSampler)
    return {"sampler": share, "batch_sampler": BatchSampler(share, batches.batch_size, batches.drop_last)}


def _shared_seed(sampler: Any) -> int:
    """The first rank's, so that ranks which were seeded differently still shuffle alike."""
    generator = getattr(sampler, "generator", None)
    seeds = [generator.initial_seed() if isinstance(generator, torch.Generator) else torch.initial_seed()]
    if not launcher.has_group():
        return 0
    if debug.is_on:
        debug.log("broadcast from rank 0: the seed of ddpfix.shard")
    if not launcher.can_send_from(torch.device("cpu"), None):
        gpu = torch.cuda.current_device() or launcher.number("LOCAL_RANK")
        gpu = (dist.get_rank() if gpu is None else gpu) % torch.cuda.device_count()
        with torch.cuda.device(gpu):
            dist.broadcast_object_list(seeds, device=torch.device("cuda", gpu))
    else:
        dist.broadcast_object_list(seeds, device=torch.device("cpu"))
    return seeds[0]


class _EpochSampler(DistributedSampler[Any]):
    """Calls `set_epoch` on the user's DistributedSampler before each epoch, so that it reshuffles.

    It is a DistributedSampler itself, so that Lightning does not split the loader again.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.epoch = self._epoch_given = source.epoch

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        # A generator counts the epoch only once it is read. DataLoader makes iterators that it never reads.
        epoch, self.epoch = self.epoch, self.epoch + 1
        yield from self._order(epoch)

    def _order(self, epoch: int) -> Iterable[Any]:
        # The script may go on calling set_epoch on its own sampler, to resume for instance.
        if self.source.epoch != self._epoch_given:
            epoch, self.epoch = self.source.epoch, self.source.epoch + 1
        self.source.set_epoch(epoch)
        self._epoch_given = epoch
        return self.source


class _ShardSampler(_EpochSampler):
    """One rank's part of any other sampler. All ranks draw the whole order from the same seed."""

    def __init__(self, source: Any, seed: int, drops_rest: bool) -> None:
        self.source, self.seed, self.epoch, self.drop_last = source, seed, 0, drops_rest

    def __len__(self) -> int:
        return self._share_of(len(self.source))

    def _share_of(self, total: int) -> int:
        ranks = _position()[1]
        return total // ranks if self.drop_last else -(-total // ranks)

    def _order(self, epoch: int) -> Iterable[Any]:
        if hasattr(self.source, "set_epoch"):
            self.source.set_epoch(epoch)
        with _seeded(random.Random(f"{self.seed} {epoch}").getrandbits(32), self.source):
            # Lists are copied, since a batch sampler may refill and yield the same one.
            order = [list(item) if isinstance(item, list) else item for item in self.source]
        rank, ranks = _position()
        return (order[(rank + ranks * turn) % len(order)] for turn in range(self._share_of(len(order))))


def _position() -> tuple[int, int]:
    """This rank, and the number of ranks."""
    if launcher.has_group():
        return dist.get_rank(), dist.get_world_size()
    if launcher.number("RANK") is None or launcher.number("WORLD_SIZE") is None:
        raise RuntimeError(
            "A loader from ddpfix.shard was used before init_process_group. Use it afterwards."
        )
    return launcher.number("RANK") or 0, launcher.number("WORLD_SIZE") or 1


@contextlib.contextmanager
def _seeded(seed: int, sampler: Any) -> Iterator[None]:
    """Seed every generator that the sampler may draw from, and restore their states afterwards."""
    with contextlib.ExitStack() as undo:
        for generator in (*global_generators(), *_generators_in(sampler)):
            undo.callback(saved_state(generator))
            reseed(generator, seed)
        yield


def _generators_in(sampler: Any, depth: int = 2) -> Iterator[Any]:
    for held in getattr(sampler, "__dict__", {}).values():
        if is_generator(held):
            yield held
        elif depth and isinstance(held, torch.utils.data.Sampler):
            yield from _generators_in(held, depth - 1)
