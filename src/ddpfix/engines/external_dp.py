"""Repairs the replicas that someone else's DataParallel makes. Its splitting and joining stay its own."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..batch.chunk import CallersModes, ChunkResult, keep_unused_gradients_none, making_replicas, run_replica
from ..batch.external import Aftermath
from ..batch.gather.reductions import ReductionTrace
from ..batch.plan import EVERYTHING
from ..batch.scatter import Arguments, positional_names
from ..patches.patcher import Patcher
from ..replicas.plan import CopyPlan
from ..reporting import Reporter
from ..reporting.locations import stack
from ..utils.trees import map_tensors

REPLICA_INDEX = "_ddpfix_seat"
_WATCHED_CALLS = 3


class ReplicaGroup:
    """The replicas of one call. The last one to finish writes their state to the model."""

    def __init__(self, located: tuple[CopyPlan, list[Any]], number: int) -> None:
        self.located, self.number = located, number
        self.modes = CallersModes()
        callers = (frame.f_locals.get("self") for frame in stack() if frame.f_code.co_name == "replicate")
        wrapper = next((each for each in callers if isinstance(each, nn.DataParallel)), None)
        self.dim = wrapper.dim if wrapper is not None else 0
        self.is_called_once = wrapper is not None and wrapper.module is located[1][0]
        self.size = 0
        self.has_started = False
        self._finished: dict[int, tuple[ChunkResult, Arguments]] = {}
        self._lock = threading.Lock()

    def finish(
        self, index: int, chunk_result: ChunkResult, call: Arguments
    ) -> list[tuple[ChunkResult, Arguments]]:
        """All that the replicas did, for the last of them. Nothing for the others."""
        with self._lock:
            self._finished[index] = chunk_result, call
            is_last = len(self._finished) == self.size
            return [self._finished.pop(each) for each in range(self.size)] if is_last else []


class ForeignReplicas:
    def __init__(self, reporter: Reporter, patcher: Patcher, skip: frozenset[str]) -> None:
        self._reporter, self._patcher = reporter, patcher
        self._aftermath = Aftermath(reporter, patcher, skip)
        self._forming: Callable[[], ReplicaGroup | None] = lambda: None
        self._calls = 0

    def seat(self, model: nn.Module, replica: nn.Module) -> None:
        """In the caller's thread, as torch makes each replica."""
        group = self._forming()
        if group is None or group.has_started:
            self._calls += 1
            group = ReplicaGroup(self._patcher.locate(model), self._calls)
            self._forming = weakref.ref(group)
        vars(replica)[REPLICA_INDEX] = group, group.size
        group.size += 1
        self._reporter.engine, self._reporter.devices = "DataParallel", f"{max(group.size, 2)} GPUs"

    def call(self, root: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """In the replica's thread."""
        group, index = vars(root).pop(REPLICA_INDEX)
        group.has_started = True
        chunk_result = self._run(group, index, root, functools.partial(run, *args, **kwargs))
        finished = group.finish(index, chunk_result, Arguments(args, kwargs, positional_names(root.forward)))
        if finished and all(each.error is None for each, _ in finished):
            group.modes.run(functools.partial(self._aftermath.settle, group.located, finished, group.dim))
        if chunk_result.error is not None:
            raise chunk_result.error
        return (
            map_tensors(chunk_result.kept_whole, chunk_result.result)
            if chunk_result.keep_alive
            else chunk_result.result
        )

    def _run(
        self, group: ReplicaGroup, index: int, root: nn.Module, forward: Callable[[], Any]
    ) -> ChunkResult:
        patcher, is_watched = self._patcher, group.number <= _WATCHED_CALLS
        device = torch.device("cuda", torch.cuda.current_device())
        written = EVERYTHING if group.number == 1 else self._aftermath.written
        with making_replicas():
            if index == 0:
                keep_unused_gradients_none(root, group.size)
            replica = patcher.replica(
                root, device, group.located, slot=index, written=written, is_watched=is_watched
            )
            replica.is_detached = not group.modes.is_grad
            patcher.repair(replica)
        if not group.is_called_once:  # its parent may call it again
            replica.undo.clear()
        is_guarded = is_watched or patcher.sentry.needs_guard(
            group.located[1][0], "forward", is_replicated=True
        )
        guard = patcher.sentry.guard(root, device, replica, owns_one_gpu=True) if is_guarded else None
        trace = ReductionTrace() if is_watched or self._aftermath.needs_traces else None
        quiet = patcher.sentry.unguarded_parts(root) if guard and not trace else []
        return group.modes.run(functools.partial(run_replica, replica, forward, guard, trace, quiet=quiet))
