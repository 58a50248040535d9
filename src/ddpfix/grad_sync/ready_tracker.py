"""Records gradients as they become ready, and predicts when a bucket has all of its gradients."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch.autograd.graph import get_gradient_edge

from ..torch_private import reducer as private
from ..utils.hooks import HookSet
from .backward import HOOK_LOCK

_NEVER = sys.maxsize


class ReadyTracker:
    """A hook on each parameter, which logs that its gradient is ready.

    The hooks run once for every parameter in every step, so they do little else. They call `on_ready` only
    for the first gradient of each pass, nested ones included, and when the log has the length that was given
    to `notify_at`. They hold `HOOK_LOCK` then: see [Note: Threads of backward].
    """

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self.log: list[int] = []  # indices of parameters, in the order in which their gradients became ready
        self.streams: set[private.StreamKey] = set()  # on which those gradients were written
        self._notify_at = _NEVER
        self._task = private.NO_BACKWARD
        self._task_starts: list[tuple[int, int]] = []  # (position in the log, id of the pass)
        self._on_ready = on_ready
        self._hooks = HookSet()

    def track(self, parameters: Sequence[torch.Tensor]) -> None:
        """Move the hooks to these parameters."""
        self._hooks.remove()
        self.clear()
        for index, parameter in enumerate(parameters):
            self._hooks.on_gradient(parameter, self._hook(index))

    def notify_at(self, length: int | None) -> None:
        self._notify_at = _NEVER if length is None else length

    def clear(self, *, keep_newest: bool = False) -> None:
        # In place, since the hooks hold the list.
        del self.log[: -1 if keep_newest else None]
        if not keep_newest:
            self.streams.clear()
        self._task_starts.clear()
        self._task, self._notify_at = private.NO_BACKWARD, _NEVER

    def forget_earlier_passes(self) -> None:
        """From `on_ready`: keep only the gradient that has just become ready."""
        del self.log[:-1]
        self._task = private.task_id_reader()()
        self._task_starts[:] = [(0, self._task)]

    def nested(self) -> frozenset[int]:
        """At the end of the outermost pass: the parameters that got a gradient in a nested one."""
        outermost = private.task_id_reader()()
        spans = pairwise([*self._task_starts, (len(self.log), outermost)])
        return frozenset(
            index for (start, task), (end, _) in spans if task != outermost for index in self.log[start:end]
        )

    def _hook(self, index: int) -> Callable[[torch.Tensor], None]:
        log, task_id = self.log, private.task_id_reader()

        def mark_ready(parameter: torch.Tensor) -> None:
            with HOOK_LOCK:
                log.append(index)
                if parameter.is_cuda:
                    self.streams.add(private.current_stream_key(parameter.get_device()))
                if task_id() != self._task:
                    self._task = task_id()
                    self._task_starts.append((len(log) - 1, self._task))
                    self._on_ready()
                elif len(log) >= self._notify_at:
                    self._on_ready()

        return mark_ready


class ReadyPredictor:
    """Predicts from this rank's earlier passes when a bucket has all the gradients that it will get.

    A wrong prediction costs only time: `late` finds each gradient that became ready after its bucket was
    launched, and those get an all-reduce of their own.
    """

    def __init__(self) -> None:
        self._max_counts: dict[int, int] = {}  # of the parameters that got several gradients in one pass
        self._skippable: set[int] = set()  # got no gradient in some pass
        self._unpredictable: set[int] = set()  # were predicted to get none, and got one
        self.begin()

    def begin(self) -> None:
        """Forget the pass that was running, and keep what was learned."""
        self._counts: Counter[int] = Counter()
        self._complete: set[int] = set()  # have all the gradients that are expected
        self._counted = 0  # how much of the log is in those two
        self._awaited: set[int] | None = None  # what the next bucket lacks, once `missing_from` has looked
        self._skipped: set[int] = set()
        self._launched_at: list[int] = []  # for each launched bucket, how much of the log it had

    def predict_skipped(self, parameters: Sequence[torch.Tensor], planned: frozenset[int]) -> None:
        """Find the parameters that this pass will not reach, so that no bucket waits for them."""
        with torch.enable_grad():
            for index in (self._skippable & planned) - self._unpredictable:
                parameter = parameters[index]
                if not parameter.requires_grad or not private.will_run(get_gradient_edge(parameter).node):
                    self._skipped.add(index)

    def missing_from(self, bucket: list[int], log: list[int], settled: int) -> int:
        """How many gradients the next bucket still lacks, given the first `settled` entries of the log."""
        if self._awaited is None:
            self._awaited = set(bucket) - self._complete - self._skipped
        new, self._counted = log[self._counted : settled], max(self._counted, settled)
        if self._max_counts:
            self._counts.update(new)
            new = [index for index in new if self._counts[index] >= self._max_counts.get(index, 1)]
        self._complete.update(new)
        self._awaited.difference_update(new)
        return len(self._awaited)

    def record_launch(self) -> None:
        """Of the bucket that `missing_from` last looked at."""
        self._launched_at.append(self._counted)
        self._awaited = None

    def late(self, buckets: list[list[int]], log: list[int]) -> set[int]:
        """The parameters whose gradient became ready after their bucket was launched."""
        late: set[int] = set()
        afterwards: set[int] = set()
        end = len(log)
        for bucket, start in reversed(list(zip(buckets, self._launched_at, strict=False))):
            afterwards.update(log[start:end])
            late |= afterwards.intersection(bucket)
            end = start
        self._unpredictable |= late & self._skipped
        return late

    def learn(self, log: list[int], parameter_count: int) -> None:
        """From a pass that has ended."""
        counts = Counter(log)
        self._skippable.update(index for index in range(parameter_count) if index not in counts)
        for index, count in counts.items():
            if count > self._max_counts.get(index, 1):
                self._max_counts[index] = count
