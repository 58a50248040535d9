"""Which batches the sharded loaders have given to the script, and which of their samples are repeats.

[Note: Repeated samples]
Every rank needs a batch at every step, and many models fail on an empty one. So where the samples do not go
round, `shard` gives a rank one that is in use elsewhere. `gather` and `mean` leave those out, but they see
only tensors, and have to tell which batches a tensor stands for. Each rank therefore offers a few `Span`s,
the likeliest first: the batch that this line of the script is at, the batches since the line last ran, and
the whole epoch. The first span whose number of samples is the tensor's length on every rank is taken. If
there is none, as with tokens picked by a mask, a line that runs for each batch still leaves out a batch that
holds nothing but repeats.

Several loaders may be read together, zipped or one inside the other's loop. A value may then come from any
that has delivered since its line last ran, and a sample is left out only if all those loaders call it a
repeat.
"""

import contextlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

_RECENT_BATCHES = 64
_RECENT_LOADERS = 8
_FRAMEWORKS_LOADER = -1


class BatchSize(NamedTuple):
    """Of one rank's batch. The repeats are its last samples."""

    samples: int
    repeats: int = 0


class Span(NamedTuple):
    """Consecutive batches of one epoch, on one rank."""

    samples: int
    repeats: tuple[int, ...]  # positions among the samples
    is_current: bool = False  # the batch that the calling line is known to be at
    place_in_list: tuple[int, int] | None = None  # only for this item of a list with one item to a batch

    @property
    def is_all_repeats(self) -> bool:
        return 0 < self.samples == len(self.repeats)


class LoaderSpans(NamedTuple):
    """What one rank offers of one loader."""

    shared_number: int | None  # see `Epoch`
    is_plausible: bool  # if not, a value has to match a span's length to be taken for this loader's
    unasked_repeats: int  # see `Epoch`
    spans: list[tuple[Any, ...]]


# Each `LoaderSpans` and `Span` is sent as a plain tuple, which pickles smaller and faster.
SpansByLoader = dict[int, tuple[Any, ...]]

_deliveries = itertools.count(1)


@dataclass
class _Line:
    """One line of the script that has called `gather` or `mean` in an epoch."""

    lag: int  # by how many batches the loader was ahead at its first call, as under a prefetcher
    calls: int = 0
    batches_seen: int = 0
    samples_seen: int = 0
    keeps_pace: bool = True  # it has never been further behind than at first


class Epoch:
    """One iteration over a sharded loader. Its sampler announces each batch before the loader delivers it."""

    def __init__(self, loader_id: int, loader: object, iterator: object) -> None:
        self.announced: deque[BatchSize] = deque()  # workers load several batches ahead
        self.shared_number: int | None = None  # set where the order comes from the first rank
        self.has_ended = False
        self.batches = 0
        self.delivered_at = 0  # counts the batches of all loaders
        self.is_read_ahead = False  # by another thread, so `batches` depends on timing
        self.was_asked = False  # `gather` or `mean` has been called since it began
        self.loader = weakref.ref(loader)
        self.loader_id, self._iterator = loader_id, weakref.ref(iterator)
        self._was_asked_while_open = False
        self._samples = 0
        self._repeats: list[int] = []
        self._recent: deque[range] = deque(maxlen=_RECENT_BATCHES)
        self._lines: dict[str, _Line] = {}

    @property
    def is_open(self) -> bool:
        return not self.has_ended and self._iterator() is not None

    def record_delivery(self) -> None:
        size = self.announced.popleft() if self.announced else BatchSize(0)
        self.batches, self.delivered_at = self.batches + 1, next(_deliveries)
        self.is_read_ahead |= threading.current_thread() is not threading.main_thread()
        self._samples += size.samples
        self._recent.append(range(self._samples - size.samples, self._samples))
        self._repeats += range(self._samples - size.repeats, self._samples)
        if self.batches == 1:  # the script has had what it wants of these, so they could only match by chance
            for loader_id, epoch in list(_EPOCHS.items()):
                if epoch.was_asked and not epoch.is_open:
                    _EPOCHS.pop(loader_id, None)
        _EPOCHS.pop(self.loader_id, None)
        _EPOCHS[self.loader_id] = self
        if len(_EPOCHS) > _RECENT_LOADERS:
            _EPOCHS.pop(min(_EPOCHS.items(), key=lambda item: item[1].is_open)[0])

    def spans_for(self, where: str) -> list[Span]:
        """Records a call from this line. Ranks that have had as many batches give as many spans."""
        self.was_asked = True
        self._was_asked_while_open |= self.is_open
        last = self._span(self._recent[-1])._replace(place_in_list=(self.batches - 1, self.batches))
        return [*self.spans_of_line(where), self._span(range(self._samples)), last]

    def spans_of_line(self, where: str) -> list[Span]:
        """Like `spans_for`, but only those that follow from when the line has run."""
        if self.is_open and where not in self._lines:
            self._lines[where] = _Line(lag=self.batches - 1)
        line, spans = self._lines.get(where), []
        if line is None:
            return []
        lag = self.batches - 1 - line.calls
        line.keeps_pace &= lag <= line.lag
        if line.keeps_pace and line.lag and 0 <= lag < len(self._recent):
            spans.append(self._span(self._recent[-1 - lag])._replace(is_current=line.calls > 0))
        elif self.is_open and (line.calls or not line.lag):
            spans.append(self._span(self._recent[-1])._replace(is_current=not line.lag))
        if self.batches - line.batches_seen > (0 if line.lag else 1):
            spans.append(self._span(range(line.samples_seen, self._samples)))
        line.calls, line.batches_seen, line.samples_seen = line.calls + 1, self.batches, self._samples
        return spans

    def unasked_repeats(self) -> int:
        """How many repeats the script has had from a loop that has ended with no `gather` or `mean` in it."""
        return 0 if self.is_open or self._was_asked_while_open else len(self._repeats)

    def _span(self, samples: range) -> Span:
        repeats = []
        for position in reversed(self._repeats):
            if position < samples.start:
                break
            if position < samples.stop:
                repeats.append(position - samples.start)
        return Span(len(samples), tuple(reversed(repeats)))


@dataclass
class _Place:
    """A line of the script, or a batch norm layer, over all epochs."""

    last_delivery: int = 0  # before its last call
    loaders: frozenset[int] = frozenset()  # that were plausible then
    only_loader: int | None = None  # the last that was alone in delivering between two calls

    def plausible_loaders(self, epochs: list[Epoch]) -> frozenset[int]:
        """Records a call. `epochs` has the likeliest first."""
        newest_open = [epoch for epoch in epochs[:1] if epoch.is_open]
        # What the script made of an ended epoch is behind it once another loop has moved on.
        horizon = max((epoch.delivered_at for epoch in newest_open), default=0)
        new = {
            epoch.loader_id
            for epoch in epochs
            if epoch.delivered_at > max(self.last_delivery, 0 if epoch.is_open else horizon)
        }
        if len(new) == 1:
            (self.only_loader,) = new
        if new:
            self.loaders = frozenset(new & {self.only_loader} or new)
            self.last_delivery = max(epoch.delivered_at for epoch in epochs)
        return self.loaders.union(epoch.loader_id for epoch in newest_open)


_PLACES: dict[str, _Place] = {}
_EPOCHS: dict[int, Epoch] = {}  # each loader's latest, in the order of their last deliveries


def _likeliest_first() -> list[Epoch]:
    """Open epochs, then ended ones, each with the latest to deliver a batch leading."""
    newest_first = reversed(list(_EPOCHS.values()))
    return sorted(newest_first, key=lambda epoch: not epoch.is_open)


def _is_open_shard(epoch: Epoch) -> bool:
    return epoch.is_open and epoch.loader_id != _FRAMEWORKS_LOADER


def newest_open_epoch() -> Epoch | None:
    return (
        next((epoch for epoch in reversed(list(_EPOCHS.values())) if _is_open_shard(epoch)), None)
        if _EPOCHS
        else None
    )


@contextlib.contextmanager
def current_batch(loader: object, size: BatchSize) -> Iterator[Epoch]:
    """For a block in which every rank works on one batch that a framework, `loader`, has fetched."""
    epoch = Epoch(_FRAMEWORKS_LOADER, loader, loader)
    epoch.announced.append(size)
    epoch.record_delivery()
    try:
        yield epoch
    finally:
        _EPOCHS.pop(_FRAMEWORKS_LOADER, None)


def spans_for(where: str, *, is_asked: bool = True) -> SpansByLoader:
    """Records a call from this place, and says what a value there may stand for, the likeliest loader first.

    `is_asked`: whether the script called. Otherwise the value comes from the batch that the place is at.
    """
    epochs = _likeliest_first()
    if not epochs:
        return {}
    plausible = _PLACES.setdefault(where, _Place()).plausible_loaders(epochs)
    newest = max(epochs, key=lambda epoch: epoch.delivered_at)
    by_loader = {}
    for epoch in epochs:
        is_plausible = epoch.loader_id in plausible
        if is_asked or is_plausible:
            spans = epoch.spans_for(where) if is_asked else epoch.spans_of_line(where)
            by_loader[epoch.loader_id] = (
                epoch.shared_number if epoch.is_open else None,
                is_plausible,
                epoch.unasked_repeats() if is_asked and epoch is newest else 0,
                list(map(tuple, spans)),
            )
    return by_loader
