"""The loader that `shard` returns: a copy of the user's, which records each batch that it delivers."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from ...epochs.record import Epoch
from ...utils.subclassing import hidden_subclass, plain_of, set_class
from .samplers import EpochShare
from .stream import StreamShare

Loader = TypeVar("Loader", bound=DataLoader[Any])

_SHARE = "_ddpfix_share"


def is_sharded(loader: DataLoader[Any]) -> bool:
    is_accelerates = type(loader).__module__.startswith("accelerate.")
    is_rebuilt = isinstance(loader.sampler, EpochShare) or isinstance(loader.batch_sampler, EpochShare)
    return is_accelerates or is_rebuilt or _SHARE in vars(loader)


def sharded_copy(loader: Loader, share: EpochShare | StreamShare, **samplers: Any) -> Loader:
    sharded = copy.copy(loader)
    # DataLoader's __setattr__ refuses a new sampler. `_iterator` holds the original's persistent workers.
    # Batches have to come in the order in which they were announced, and in the same order on every rank.
    vars(sharded).update(samplers, _iterator=None, in_order=True, **{_SHARE: share})
    set_class(sharded, _sharded_class(plain_of(type(loader))))
    return sharded


@cache
def _sharded_class(plain: Any) -> type:
    """A subclass's own `__iter__` may change the batches or read ahead, so it runs between our two."""

    def iterate(self: DataLoader[Any]) -> Iterator[Any]:
        share = vars(self).get(_SHARE)  # a framework may have built another loader from this class
        batches = partial(_read if plain.__iter__ is DataLoader.__iter__ else plain.__iter__, self)
        return batches() if share is None else _RecordingIterator(batches, share, self)

    def reduce(self: DataLoader[Any], protocol: int) -> tuple[Any, ...]:
        return _new_loader, (plain,), vars(self)

    # These two come directly before DataLoader's own, so a subclass's `super()` reaches them.
    overrides: dict[type, dict[str, Any]] = {DataLoader: {"__iter__": _read, "__len__": _length}}
    overrides.setdefault(plain, {}).update(__iter__=iterate, __reduce_ex__=reduce)
    return hidden_subclass(plain, overrides)


def _new_loader(plain: type) -> object:
    return object.__new__(_sharded_class(plain))


def _read(loader: DataLoader[Any]) -> Any:
    """Takes the place of DataLoader's `__iter__` for an iterable data set."""
    share = vars(loader).get(_SHARE)
    return share.batches(loader) if isinstance(share, StreamShare) else DataLoader.__iter__(loader)


def _length(loader: DataLoader[Any]) -> int:
    share = vars(loader).get(_SHARE)
    return share.length(loader) if isinstance(share, StreamShare) else DataLoader.__len__(loader)


class _RecordingIterator:
    """Passes for the loader's own iterator. See [Note: Repeated samples]."""

    def __init__(
        self, start: Callable[[], Iterator[Any]], share: EpochShare | StreamShare, loader: DataLoader[Any]
    ) -> None:
        self._share, self._loader = share, loader
        self._epoch = share.running = Epoch(share.loader_id, loader, self)
        self._batches = iter(start())

    def __iter__(self) -> "_RecordingIterator":
        return self

    def __next__(self) -> Any:
        self._share.running = self._epoch  # a sampler starts only when it is first read
        try:
            batch = next(self._batches)
        except StopIteration:
            self._epoch.has_ended = True
            raise
        if not self._share.was_read:
            raise RuntimeError(
                f"ddpfix.shard cannot split {type(self._loader).__name__}: its __iter__ does not start "
                "DataLoader's, so every rank would get all batches. Use a plain DataLoader, with "
                "persistent_workers=True to keep its workers."
            )
        self._epoch.record_delivery()
        return batch

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)
