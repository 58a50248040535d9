"""Runs replicas on their chunks, in torch's threads and in the caller's modes, and collects what each did."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.nn.parallel import parallel_apply
from torch.overrides import TorchFunctionMode

from ..device_guard.suspension import suspended_in
from ..patches.patcher import Patcher
from ..replicas.keep_alive import ReplicaKeepAlive
from ..replicas.replica import Replica, in_replica
from ..replicas.writes import Write, WriteKey
from .gather.reductions import ReductionTrace, TracedScalar

Result = TypeVar("Result")


@dataclass
class ChunkResult:
    """What one replica's forward returned or raised, and what it wrote."""

    device: torch.device
    result: Any = None
    error: BaseException | None = None
    writes: dict[Any, Write] = field(default_factory=dict)  # by `Write.place`
    originals: dict[int, Any] = field(default_factory=dict)  # by the id of the replica's copy
    tracked: dict[int, torch.Tensor] = field(default_factory=dict)  # copies, by the id of the original
    trace: ReductionTrace | None = None
    keep_alive: ReplicaKeepAlive | None = None
    copies: object = None  # held so that the ids in `originals` stay in use

    def traced(self, value: Any) -> Any:
        """The `TracedScalar` that says how `value` was computed, or else `value`."""
        if isinstance(value, TracedScalar) or self.trace is None:
            return value
        return self.trace.of(value) or value

    def value_at(self, write: Write) -> Any:
        """What this replica holds at the place of a write, which may be another replica's."""
        if write.place in self.writes:
            return self.writes[write.place].value
        return self.tracked.get(id(write.holder), write.old) if write.key is WriteKey.VALUES else write.old

    def keeping_replica_alive(self, tensor: torch.Tensor) -> torch.Tensor:
        is_ours = tensor.device == self.device or not tensor.is_cuda
        return self.keep_alive.attach_to(tensor) if self.keep_alive and is_ours else tensor


def run_chunk(
    patcher: Patcher,
    replica: Replica,
    forward: Callable[[], Any],
    trace: ReductionTrace | None,
    outer_modes: Sequence[contextlib.AbstractContextManager[object]] = (),
    *,
    may_suspend_modes: bool = False,
) -> ChunkResult:
    """In the replica's thread. An error is returned, to be raised in the caller's thread.

    `outer_modes` see each operation last, once the guard has put its operands on one device.
    """
    root, device, tracker, policy = replica.root, replica.device, replica.tracker, patcher.policy
    chunk = ChunkResult(
        device, originals=tracker.originals, copies=(tracker.kept, replica.copies), trace=trace
    )
    chunk.keep_alive = ReplicaKeepAlive(replica.cycle_breakers) if replica.plan.has_cycles else None
    guard = None
    if replica.role.is_observed or policy.expects_mismatch(replica.objects[0], "forward", is_replicated=True):
        guard = patcher.guard(root, device, replica.operand_substitutes, owns_one_gpu=True)
    modes: list[TorchFunctionMode] = [mode for mode in (guard, trace) if mode]
    unguarded = policy.unguarded_parts(root) if modes and may_suspend_modes else []

    def traced_forward() -> Any:
        with trace or contextlib.nullcontext(), suspended_in(unguarded, modes, device):
            return forward()

    try:
        with in_replica(), replica.withheld.watching(), contextlib.ExitStack() as stack:
            for mode in outer_modes:
                stack.enter_context(mode)
            chunk.result = guard.run(traced_forward) if guard else traced_forward()
        chunk.writes = {write.place: write for write in tracker.writes()}
        chunk.tracked = tracker.tensors()
    except BaseException as error:
        chunk.error = error
    return chunk


class CallerModes:
    """The thread-local settings of a call. torch's threads forget inference mode and the autocast dtype."""

    def __init__(self) -> None:
        self._is_inference, self.is_grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        kinds = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
        self._casts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
        self._variables = contextvars.copy_context()

    def run(self, job: Callable[[], Result]) -> Result:
        with contextlib.ExitStack() as modes:
            if self._is_inference:
                modes.enter_context(torch.inference_mode())
            modes.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
            for kind, dtype in self._casts:
                modes.enter_context(torch.autocast(kind, dtype))
            return self._variables.copy().run(job)


Job = Callable[[], ChunkResult]


def in_threads(jobs: Sequence[Job], devices: Sequence[torch.device]) -> list[ChunkResult]:
    """As `parallel_apply` does, this runs a single job in the caller's thread."""
    modes = CallerModes()
    workers: Any = [functools.partial(modes.run, job) for job in jobs]
    return parallel_apply(workers, [()] * len(jobs), devices=list(devices))
