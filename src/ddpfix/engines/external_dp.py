"""Someone else's `nn.DataParallel`. ddpfix repairs its replicas, and leaves its scatter and gather alone.

1. `on_replicate` runs in the caller's thread as torch makes each replica, and numbers it.
2. `run` runs in each replica's thread. It repairs the replica and calls forward.
3. The last replica to finish writes to the model what they all wrote, and checks the split.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..batch.chunk import CallerModes, ChunkResult, run_chunk
from ..batch.external import ExternalSplits, FinishedChunk
from ..batch.gather.reductions import ReductionTrace
from ..batch.scatter import Arguments
from ..batch_norm.mode import BatchNormMode
from ..batch_norm.replicas import ReplicaBarrier, UnreachablePart
from ..replicas.building import keep_unused_gradients_none
from ..replicas.plan import LocatedModel
from ..replicas.replica import Attached, paths_to_watch
from ..reporting import Layout
from ..stack import CallStack
from ..torch_private.frames import replicating_wrapper
from ..utils.devices import is_capturing
from ..utils.trees import map_tensors
from .base import Call, Engine, EngineContext

REPLICA_INDEX = "_ddpfix_replica_index"
_OBSERVED_CALLS = 3


class ReplicaGroup:
    """The replicas of one call. Only they hold it, so it is freed with them."""

    def __init__(self, located: LocatedModel, call_number: int, wrapper: nn.DataParallel | None) -> None:
        self.located, self.call_number = located, call_number
        self.modes = CallerModes()
        self.dim = wrapper.dim if wrapper is not None else 0
        # A prepared model that is only a part of the wrapped one may be called again in the same replica.
        self.is_called_once = wrapper is not None and wrapper.module is located.model
        self.is_captured = is_capturing()
        self.size = 0
        self.has_started = False
        self._finished: dict[int, FinishedChunk] = {}
        self._lock = threading.Lock()
        self._barrier: ReplicaBarrier | None = None
        self._calling_thread = threading.get_ident()

    def barrier(self) -> ReplicaBarrier | None:
        """In a replica's thread. None unless every replica is sure to run now, in a thread of its own."""
        if not self.is_called_once or threading.get_ident() == self._calling_thread:
            return None
        with self._lock:
            self._barrier = self._barrier or ReplicaBarrier(self.size)
            return self._barrier

    def finish(self, index: int, finished: FinishedChunk) -> list[FinishedChunk]:
        """The last replica to finish gets what they all did. The others get an empty list."""
        with self._lock:
            self._finished[index] = finished
            is_last = len(self._finished) == self.size
            return [self._finished.pop(each) for each in range(self.size)] if is_last else []


class _ReplicaIndex(NamedTuple):
    """Kept on a replica from `on_replicate` until its first call."""

    group: ReplicaGroup
    position: int


class ExternalDataParallelEngine(Engine):
    """Accepts the first call of each replica that torch made of the model."""

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self._splits = ExternalSplits(context.reporter, context.patcher, context.options)
        self._newest_group: Callable[[], ReplicaGroup | None] = lambda: None
        self._calls = self._gpu_count = 0

    def on_replicate(self, model: nn.Module, replica: nn.Module) -> None:
        group = self._newest_group()
        if group is None or group.has_started:
            self._calls += 1
            caller = CallStack()
            group = ReplicaGroup(
                self._context.patcher.locate(model), self._calls, replicating_wrapper(caller)
            )
            self._newest_group = weakref.ref(group)
            for observer in self._context.observers:
                observer.on_replicate(caller)
        vars(replica)[REPLICA_INDEX] = _ReplicaIndex(group, group.size)
        group.size += 1
        self._gpu_count = max(group.size, 2)

    def accepts(self, call: Call) -> bool:
        return REPLICA_INDEX in call.model.__dict__

    def covers_inner_calls(self, call: Call) -> bool:
        return False  # `run_chunk` marks the replica's thread

    def run(self, call: Call) -> Any:
        group, index = vars(call.model).pop(REPLICA_INDEX)
        group.has_started = True
        if group.is_captured:  # finding writes and trying the split both wait for the GPUs
            return call.run_plain()
        with self._batch_norm(call, group, index):
            chunk = self._run_replica(call, group, index)
            if chunk.error is not None:
                raise chunk.error
        finished = group.finish(index, FinishedChunk(chunk, Arguments.of(call.model, call.args, call.kwargs)))
        if finished:
            group.modes.run(functools.partial(self._splits.after_forward, group.located, finished, group.dim))
        return map_tensors(chunk.keeping_replica_alive, chunk.result) if chunk.keep_alive else chunk.result

    def _batch_norm(
        self, call: Call, group: ReplicaGroup, index: int
    ) -> contextlib.AbstractContextManager[Any]:
        if not self._context.options.sync_batch_norm or group.size == 1:
            return contextlib.nullcontext()
        if (barrier := group.barrier()) is None:
            return BatchNormMode(UnreachablePart(self._context.reporter))
        return barrier.synced(index, call.model)

    def _run_replica(self, call: Call, group: ReplicaGroup, index: int) -> ChunkResult:
        patcher, is_observed = self._context.patcher, group.call_number <= _OBSERVED_CALLS
        device = torch.device("cuda", torch.cuda.current_device())
        is_first = group.call_number == 1
        written = paths_to_watch(group.located.model, device) if is_first else self._splits.written_tensors
        role = Attached(index, written, is_observed, is_detached=not group.modes.is_grad_enabled)
        if index == 0:
            keep_unused_gradients_none(call.model, group.size)
        replica = patcher.repair(call.model, device, group.located, role)
        if not group.is_called_once:
            replica.cycle_breakers.clear()
        trace = ReductionTrace() if is_observed or self._splits.needs_trace else None
        forward = functools.partial(self._observed_forward, call)
        return group.modes.run(
            lambda: run_chunk(patcher, replica, forward, trace, may_suspend_modes=not trace)
        )

    def _observed_forward(self, call: Call) -> Any:
        with self._context.observing(call):
            return call.run_plain()

    def describe(self) -> Layout | None:
        return Layout("DataParallel", f"{self._gpu_count} GPUs") if self._gpu_count else None
