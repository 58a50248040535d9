"""Repairs the replicas that someone else's DataParallel makes. Its splitting and joining stay its own."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..batch.chunk import CallersModes, Outcome, keep_unused_gradients_none, making_replicas, run_replica
from ..batch.external import Aftermath
from ..batch.gather.reductions import ScalarTrace
from ..batch.plan import EVERYTHING
from ..batch.scatter import Call, positional_names
from ..patches.patcher import Patcher
from ..replicas.plan import Plan
from ..reporting import Journal
from ..reporting.locations import stack
from ..utils.trees import map_tensors

SEAT = "_ddpfix_seat"
_WATCHED_CALLS = 3


class _Gang:
    """The replicas of one call. The last one to finish writes their state to the model."""

    def __init__(self, located: tuple[Plan, list[Any]], number: int) -> None:
        self.located, self.number = located, number
        self.modes = CallersModes()
        callers = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "replicate")
        wrapper = next((each for each in callers if isinstance(each, nn.DataParallel)), None)
        self.dim = wrapper.dim if wrapper is not None else 0
        self.is_called_once = wrapper is not None and wrapper.module is located[1][0]
        self.size = 0
        self.has_started = False
        self._finished: dict[int, tuple[Outcome, Call]] = {}
        self._lock = threading.Lock()

    def finish(self, index: int, outcome: Outcome, call: Call) -> list[tuple[Outcome, Call]]:
        """All that the replicas did, for the last of them. Nothing for the others."""
        with self._lock:
            self._finished[index] = outcome, call
            is_last = len(self._finished) == self.size
            return [self._finished.pop(each) for each in range(self.size)] if is_last else []


class ForeignReplicas:
    def __init__(self, journal: Journal, patcher: Patcher, skip: frozenset[str]) -> None:
        self._journal, self._patcher = journal, patcher
        self._aftermath = Aftermath(journal, patcher, skip)
        self._forming: Callable[[], _Gang | None] = lambda: None
        self._calls = 0

    def seat(self, model: nn.Module, replica: nn.Module) -> None:
        """In the caller's thread, as torch makes each replica."""
        gang = self._forming()
        if gang is None or gang.has_started:
            self._calls += 1
            gang = _Gang(self._patcher.locate(model), self._calls)
            self._forming = weakref.ref(gang)
        vars(replica)[SEAT] = gang, gang.size
        gang.size += 1
        self._journal.engine, self._journal.devices = "DataParallel", f"{max(gang.size, 2)} GPUs"

    def call(self, root: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In the replica's thread."""
        gang, index = vars(root).pop(SEAT)
        gang.has_started = True
        outcome = self._run(gang, index, root, functools.partial(run, *args, **kwargs))
        finished = gang.finish(index, outcome, Call(args, kwargs, positional_names(root.forward)))
        if finished and all(each.error is None for each, _ in finished):
            gang.modes.run(functools.partial(self._aftermath.settle, gang.located, finished, gang.dim))
        if outcome.error is not None:
            raise outcome.error
        return map_tensors(outcome.kept_whole, outcome.result) if outcome.lease else outcome.result

    def _run(self, gang: _Gang, index: int, root: nn.Module, forward: Callable[[], Any]) -> Outcome:
        patcher, is_watched = self._patcher, gang.number <= _WATCHED_CALLS
        device = torch.device("cuda", torch.cuda.current_device())
        written = EVERYTHING if gang.number == 1 else self._aftermath.written
        with making_replicas():
            if index == 0:
                keep_unused_gradients_none(root, gang.size)
            replica = patcher.replica(
                root, device, gang.located, slot=index, written=written, is_watched=is_watched
            )
            replica.is_detached = not gang.modes.is_grad
            patcher.repair(replica)
        if not gang.is_called_once:  # its parent may call it again
            replica.undo.clear()
        is_guarded = is_watched or patcher.sentry.needs_guard(
            gang.located[1][0], "forward", is_replicated=True
        )
        guard = patcher.sentry.guard(root, device, replica, owns_one_gpu=True) if is_guarded else None
        trace = ScalarTrace() if is_watched or self._aftermath.needs_traces else None
        quiet = patcher.sentry.quiet_parts(root) if guard and not trace else []
        return gang.modes.run(functools.partial(run_replica, replica, forward, guard, trace, quiet=quiet))
