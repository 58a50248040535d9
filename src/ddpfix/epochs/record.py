"""Which batches the sharded loaders have given to the script, and which of their samples are repeats.

[Note: Repeated samples]
Every rank needs a batch at every step, and many models fail on an empty one. So where the samples do not go
round, `shard` gives a rank one that is in use elsewhere. `gather` and `mean` leave those out, but they see
only tensors, and have to tell which batches a tensor stands for. Each rank therefore offers a few `Span`s,
the likeliest first: the batch that this line of the script is at, the batches since the line last ran, and
the whole epoch. The first span whose number of samples is the tensor's length on every rank is taken. If
there is none, as with tokens picked by a mask, a line that runs for each batch still leaves out a batch that
holds nothing but repeats.
"""

import contextlib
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


# With each loader's `Epoch.shared_number`. The spans are plain tuples, which pickle smaller and faster.
SpansByLoader = dict[int, tuple[int | None, list[tuple[Any, ...]]]]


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
        self.is_read_ahead = False  # by another thread, so `batches` depends on timing
        self.was_asked = False  # `gather` or `mean` has been called since it began
        self.loader = weakref.ref(loader)
        self.loader_id, self._iterator = loader_id, weakref.ref(iterator)
        self._samples = 0
        self._repeats: list[int] = []
        self._recent: deque[range] = deque(maxlen=_RECENT_BATCHES)
        self._lines: dict[str, _Line] = {}

    @property
    def is_open(self) -> bool:
        return not self.has_ended and self._iterator() is not None

    def record_delivery(self) -> None:
        size = self.announced.popleft() if self.announced else BatchSize(0)
        self.batches += 1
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

    def _span(self, samples: range) -> Span:
        repeats = []
        for position in reversed(self._repeats):
            if position < samples.start:
                break
            if position < samples.stop:
                repeats.append(position - samples.start)
        return Span(len(samples), tuple(reversed(repeats)))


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


def spans_for(where: str) -> SpansByLoader:
    """What a value that is given at this line may stand for."""
    return {
        epoch.loader_id: (
            epoch.shared_number if epoch.is_open else None,
            list(map(tuple, epoch.spans_for(where))),
        )
        for epoch in _likeliest_first()
    }


def own_spans_for(where: str) -> list[Span]:
    """Records a call from this place, and says which batches it may be at, by this rank's record alone."""
    return [span for epoch in _likeliest_first()[:1] for span in epoch.spans_of_line(where)]


def rows_without_repeats(spans: list[Span], rows: int) -> int:
    """How many of a tensor's first rows stand for this rank's own samples."""
    for span in spans:
        if span.samples == rows:
            return min(span.repeats, default=rows)
    is_all_repeats = spans and spans[0].is_current and 0 < spans[0].samples == len(spans[0].repeats)
    return 0 if is_all_repeats else rows
