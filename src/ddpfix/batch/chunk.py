"""Runs replicas in torch's threads, in the caller's modes, and collects what each did."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import parallel_apply
from torch.overrides import TorchFunctionMode

from ..device_guard.guard import DeviceGuard
from ..device_guard.suspension import suspended_in
from ..replicas.keep_alive import ReplicaKeepAlive
from ..replicas.replica import Replica
from ..replicas.writes import Special, Write
from ..torch_private.modules import FORMER_PARAMETERS
from ..utils.random_state import RandomState
from .gather.reductions import ReductionTrace, TracedScalar

_local = threading.local()


def is_in_replica() -> bool:
    return getattr(_local, "depth", 0) > 0


@contextlib.contextmanager
def in_replica() -> Iterator[None]:
    """Prepared models that are called in here start no engine of their own."""
    _local.depth = getattr(_local, "depth", 0) + 1
    try:
        yield
    finally:
        _local.depth -= 1


@dataclass
class ChunkResult:
    device: torch.device
    result: Any = None
    error: BaseException | None = None
    writes: dict[Any, Write] = field(default_factory=dict)
    originals: dict[int, Any] = field(default_factory=dict)
    watched: dict[int, torch.Tensor] = field(default_factory=dict)  # copies, by the id of the original
    trace: ReductionTrace | None = None
    keep_alive: ReplicaKeepAlive | None = None
    kept: Any = None  # what `originals` has the ids of

    def scalar(self, value: Any) -> Any:
        """How the value was computed, where that is known. Else the value."""
        return (
            value if isinstance(value, TracedScalar) or self.trace is None else self.trace.of(value) or value
        )

    def unwritten(self, write: Write) -> Any:
        """What this replica holds where another wrote."""
        return self.watched.get(id(write.holder), write.old) if write.key is Special.VALUES else write.old

    def kept_whole(self, tensor: torch.Tensor) -> torch.Tensor:
        is_ours = tensor.device == self.device or not tensor.is_cuda
        return self.keep_alive.extend_over(tensor) if self.keep_alive and is_ours else tensor


def run_replica(
    replica: Replica,
    function: Callable[[], Any],
    guard: DeviceGuard | None,
    trace: ReductionTrace | None,
    *,
    quiet: Sequence[nn.Module] = (),
    below: TorchFunctionMode | None = None,
) -> ChunkResult:
    watch = replica.watch
    chunk_result = ChunkResult(replica.device, originals=watch.originals, kept=(watch.kept, replica.copies))
    chunk_result.trace = trace
    chunk_result.keep_alive = ReplicaKeepAlive(replica.undo) if replica.plan.has_cycles else None

    def traced() -> Any:
        modes: list[TorchFunctionMode] = [each for each in (guard, trace) if each]
        with trace or contextlib.nullcontext(), suspended_in(quiet if modes else (), modes, replica.device):
            return function()

    try:
        with in_replica(), below or contextlib.nullcontext():
            chunk_result.result = guard.run(traced, (), {}) if guard else traced()
    except BaseException as error:  # it is raised again in the caller's thread
        chunk_result.error = error
    else:
        chunk_result.writes = {write.place: write for write in watch.writes()}
        chunk_result.watched = watch.tensors()
    return chunk_result


class CallersModes:
    """torch's threads keep the grad mode, but forget inference mode and the autocast dtype."""

    def __init__(self) -> None:
        self._is_inference, self.is_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        kinds = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
        self._casts = [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]
        self._variables = contextvars.copy_context()

    def run(self, job: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as modes:
            if self._is_inference:
                modes.enter_context(torch.inference_mode())
            modes.enter_context(torch.set_grad_enabled(self.is_grad))
            for kind, dtype in self._casts:
                modes.enter_context(torch.autocast(kind, dtype))
            return self._variables.copy().run(job)


def in_threads(
    jobs: Sequence[Callable[[], ChunkResult]], devices: Sequence[torch.device]
) -> list[ChunkResult]:
    modes = CallersModes()
    workers: Any = [functools.partial(modes.run, job) for job in jobs]
    return parallel_apply(workers, [()] * len(jobs), devices=list(devices))


def in_turn(jobs: Sequence[Callable[[], ChunkResult]], devices: Sequence[torch.device]) -> list[ChunkResult]:
    """Each replica draws the same numbers on the host, as the one device would have."""
    start, outcomes = RandomState(()), []
    for job, device in zip(jobs, devices, strict=True):
        start.restore()
        outcomes += in_threads([job], [device])
    return outcomes


@contextlib.contextmanager
def making_replicas() -> Iterator[None]:
    """Copies get a graph, since forward may turn gradients on, and versions, which show writes."""
    with in_replica(), torch.inference_mode(False), torch.enable_grad():
        yield


def keep_unused_gradients_none(replica: nn.Module, count: int) -> None:
    """torch's Broadcast hands zeros to a parameter that no replica used, and weight decay erodes it."""
    copies = (copy for module in replica.modules() for copy in vars(module)[FORMER_PARAMETERS].values())
    broadcast = next((copy.grad_fn for copy in copies if copy.grad_fn is not None), None)

    def without_zeros(to_weights: Any, from_replicas: Any) -> Any:
        size = len(from_replicas) // count
        is_used = [any(each is not None for each in from_replicas[index::size]) for index in range(size)]
        if all(is_used) or len(to_weights) != size:
            return None
        return tuple(gradient if used else None for gradient, used in zip(to_weights, is_used, strict=True))

    if broadcast is not None:
        broadcast.register_hook(without_zeros)
