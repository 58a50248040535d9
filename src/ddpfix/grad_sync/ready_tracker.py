"""Records gradients as they arrive, and says when a bucket is complete."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import torch
from torch.autograd.graph import get_gradient_edge

from ..torch_private import reducer as private
from ..utils.hooks import HookSet

NEVER = sys.maxsize


class ReadyTracker:
    """The hooks only append to a list. `ring` is called when it reaches `alarm`, and in each new pass."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.log: list[int] = []  # indices of parameters
        self.notify_at = NEVER
        self._task = private.NO_BACKWARD
        self._task_starts: list[tuple[int, int]] = []  # (position in the log, task)
        self._on_ready = on_ready
        self._hooks = HookSet()

    def listen_to(self, parameters: Sequence[torch.Tensor]) -> None:
        self._hooks.remove()
        self.clear()
        for index, parameter in enumerate(parameters):
            self._hooks.on_gradient(parameter, self._hook(index))

    def clear(self) -> None:
        self.log.clear()
        self._task_starts.clear()
        self._task, self.notify_at = private.NO_BACKWARD, NEVER

    def forget_earlier_passes(self) -> None:
        """From `ring`: keep only the gradient that has just arrived."""
        del self.log[:-1]
        self._task = private.task_id_reader()()
        self._task_starts[:] = [(0, self._task)]

    def nested(self) -> frozenset[int]:
        """At the end of the outermost pass: what arrived in other passes."""
        outermost = private.task_id_reader()()
        spans = pairwise([*self._task_starts, (len(self.log), outermost)])
        return frozenset(
            index for (start, task), (end, _) in spans if task != outermost for index in self.log[start:end]
        )

    def _hook(self, index: int) -> Callable[[torch.Tensor], None]:
        log, task_id = self.log, private.task_id_reader()

        def arrived(parameter: torch.Tensor) -> None:
            log.append(index)
            if task_id() != self._task:
                self._task = task_id()
                self._task_starts.append((len(log) - 1, self._task))
                self._on_ready()
            elif len(log) >= self.notify_at:
                self._on_ready()

        return arrived


class Forecast:
    """What earlier passes on this rank say about the next. A wrong guess costs time, never a gradient."""

    def __init__(self) -> None:
        self._most_arrivals: dict[int, int] = {}  # where more than one
        self._skippable: set[int] = set()
        self._unpredictable: set[int] = set()
        self.begin()

    def begin(self) -> None:
        self._counts: Counter[int] = Counter()
        self._counted = 0
        self._awaited: list[int] | None = None
        self._skipped: set[int] = set()
        self._counts_when_sent: list[list[int | None]] = []

    def guess_skipped(self, parameters: Sequence[torch.Tensor], planned: frozenset[int]) -> None:
        """Do not wait for what this pass will not reach, or nothing would leave until it ends."""
        with torch.enable_grad():
            for index in (self._skippable & planned) - self._unpredictable:
                parameter = parameters[index]
                if not parameter.requires_grad or not private.will_run(get_gradient_edge(parameter).node):
                    self._skipped.add(index)

    def missing_from(self, bucket: list[int], log: list[int], settled: int) -> int:
        """How many gradients the next bucket still waits for, given the first `settled` of the log."""
        self._count(log, settled)
        count, most = self._counts.get, self._most_arrivals.get
        if self._awaited is None:
            self._awaited = [index for index in bucket if index not in self._skipped]
        self._awaited = [index for index in self._awaited if count(index, 0) < most(index, 1)]
        return len(self._awaited)

    def sent(self, bucket: list[int]) -> None:
        self._counts_when_sent.append(list(map(self._counts.get, bucket)))
        self._awaited = None

    def late(self, buckets: list[list[int]], log: list[int]) -> set[int]:
        """What arrived after its bucket had left."""
        late: set[int] = set()
        if self._counts_when_sent:
            self._count(log, len(log))
        for bucket, before in zip(buckets, self._counts_when_sent, strict=False):
            after = list(map(self._counts.get, bucket))
            if after != before:
                late.update(
                    index for index, *pair in zip(bucket, before, after, strict=True) if len(set(pair)) > 1
                )
        self._unpredictable |= late & self._skipped
        return late

    def learn(self, counts: Counter[int], absent: Iterable[int]) -> None:
        self._skippable.update(absent)
        for index, count in counts.items():
            if count > self._most_arrivals.get(index, 1):
                self._most_arrivals[index] = count

    def _count(self, log: list[int], settled: int) -> None:
        self._counts.update(log[self._counted : settled])
        self._counted = max(self._counted, settled)
