"""`shard`: one DataLoader, split between the ranks."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..comm import launcher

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
    if not launcher.is_waiting_for_framework():
        launcher.default_group(None)
    sharded = copy.copy(loader)
    # Past DataLoader's __setattr__, which refuses a new sampler. Persistent workers belong to the original.
    vars(sharded).update(_samplers_for(loader), _iterator=None)
    return sharded


def _is_split_already(loader: DataLoader[Any]) -> bool:
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    return is_accelerates or any(isinstance(each, _Epochs) for each in (loader.sampler, loader.batch_sampler))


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
        share: _Epochs = _Epochs(source)
    else:
        share = _Share(source, _shared_seed(source), drops_rest=bool(getattr(batches, "drop_last", False)))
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
    if not launcher.can_send_from(torch.device("cpu"), None):
        gpu = torch.cuda.current_device() or launcher.number("LOCAL_RANK")
        gpu = (dist.get_rank() if gpu is None else gpu) % torch.cuda.device_count()
        with torch.cuda.device(gpu):
            dist.broadcast_object_list(seeds, device=torch.device("cuda", gpu))
    else:
        dist.broadcast_object_list(seeds, device=torch.device("cpu"))
    return seeds[0]


class _Epochs(DistributedSampler[Any]):
    """Counts the epochs by itself. Being a DistributedSampler, Lightning does not split it again."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.epoch = self._epoch_given = source.epoch

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        # A generator, since DataLoader makes iterators that it never uses.
        epoch, self.epoch = self.epoch, self.epoch + 1
        yield from self._order(epoch)

    def _order(self, epoch: int) -> Iterable[Any]:
        # The script may go on calling set_epoch on its own sampler, to resume for instance.
        if self.source.epoch != self._epoch_given:
            epoch, self.epoch = self.source.epoch, self.source.epoch + 1
        self.source.set_epoch(epoch)
        self._epoch_given = epoch
        return self.source


class _Share(_Epochs):
    """Every rank draws the whole order with the same random numbers, and keeps its own part."""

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
            # A batch sampler may hand out one list again and again.
            order = [list(item) if isinstance(item, list) else item for item in self.source]
        rank, ranks = _position()
        return (order[(rank + ranks * turn) % len(order)] for turn in range(self._share_of(len(order))))


def _position() -> tuple[int, int]:
    if launcher.has_group():
        return dist.get_rank(), dist.get_world_size()
    if launcher.number("RANK") is None or launcher.number("WORLD_SIZE") is None:
        raise RuntimeError(
            "A loader from ddpfix.shard was used before init_process_group. Use it afterwards."
        )
    return launcher.number("RANK") or 0, launcher.number("WORLD_SIZE") or 1


@contextlib.contextmanager
def _seeded(seed: int, sampler: Any) -> Iterator[None]:
    """Every source of randomness that a sampler may draw from, put back afterwards."""
    sources: list[Any] = [torch.default_generator, random, *_generators_in(sampler)]
    if "numpy" in sys.modules:
        sources.append(sys.modules["numpy"].random)
    with contextlib.ExitStack() as undo:
        for source in sources:
            if isinstance(source, torch.Generator):
                undo.callback(source.set_state, source.get_state())
                source.manual_seed(seed)
            elif hasattr(getattr(source, "bit_generator", None), "state"):
                bits = source.bit_generator
                undo.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
            elif hasattr(source, "getstate"):
                undo.callback(source.setstate, source.getstate())
                source.seed(seed)
            else:
                undo.callback(source.set_state, source.get_state())
                source.seed(seed)
        yield


def _generators_in(sampler: Any, depth: int = 2) -> Iterator[Any]:
    for held in getattr(sampler, "__dict__", {}).values():
        is_numpys = type(held).__module__.startswith("numpy.random") and hasattr(held, "shuffle")
        if is_numpys or isinstance(held, torch.Generator | random.Random):
            yield held
        elif depth and isinstance(held, torch.utils.data.Sampler):
            yield from _generators_in(held, depth - 1)
