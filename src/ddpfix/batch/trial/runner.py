"""One run of a trial: a call, or a chunk of it, on an isolated replica that leaves no trace."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

import torch
from torch import nn

from ...inspection.graph import ModelGraph
from ...inspection.kinds import Kind, kind_of
from ...patches.patcher import Patcher
from ...replicas.building import isolated_copy
from ...replicas.plan import CopyPlan, LocatedModel
from ...replicas.replica import Isolated, making_replicas
from ...replicas.shared_state import SharedState
from ...stack import CallStack
from ...utils.random_state import RandomState
from ...utils.trees import tensors_in
from ..chunk import ChunkResult, in_threads, run_chunk
from ..gather.reductions import ReductionTrace
from ..scatter import Arguments, Scatter
from .deterministic import DeterministicMode, NotForReplicas

_NEARLY_ZERO = 1e-3


@dataclass
class TrialRun:
    """One finished run: its result, what its mode recorded, and the copies of the weights that it used."""

    chunk: ChunkResult
    mode: DeterministicMode
    random_state: RandomState  # at its end
    weights: list[torch.Tensor] = field(default_factory=list)


class TrialRunner:
    """Runs one call, or its chunks, as often as asked. Every run starts from the same state."""

    def __init__(
        self,
        patcher: Patcher,
        located: LocatedModel,
        method: str,
        devices: Sequence[torch.device],
        call: Arguments,
    ) -> None:
        self._patcher, self._located, self._method, self._devices = patcher, located, method, devices
        self.model = located.model
        self.start = RandomState(devices)
        self.keeps_activations = False
        self.inputs_given_gradients: tuple[int, ...] = ()  # by position among the call's tensors
        self._whole: DeterministicMode | None = None
        self._initial_values = dict(_values_for_zero_weights(self.model))
        graph = ModelGraph(self.model)
        callbacks = [value for _, value in call.named() if kind_of(value) in (Kind.FUNCTION, Kind.METHOD)]
        self._shared = SharedState(graph, CopyPlan(graph).redirected, callbacks)

    def run(self, scatter: Scatter, index: int | None, device: torch.device | None = None) -> TrialRun:
        """One chunk, or the whole batch for None."""
        device, mode = (
            device or self._devices[index or 0],
            DeterministicMode(None if index is None else self._whole),
        )
        self._whole = mode if index is None else self._whole
        weights: list[torch.Tensor] = []
        try:
            chunk = self._run(scatter, index, device, mode, weights)
        except Exception as error:
            chunk = ChunkResult(device, error=error)
        run = TrialRun(chunk, mode, RandomState(self._devices), weights)
        if (name := self.restore()) is not None:
            chunk.error = NotForReplicas(f"forward writes {name}, which all replicas would share")
        return run

    def restore(self) -> str | None:
        """Undo the last run. Returns the name of something it wrote that replicas could not share."""
        self.start.restore()
        torch.clear_autocast_cache()
        return self._shared.restore()

    def _run(
        self,
        scatter: Scatter,
        index: int | None,
        device: torch.device,
        mode: DeterministicMode,
        weights: list[Any],
    ) -> ChunkResult:
        patcher = self._patcher
        with making_replicas():
            root = isolated_copy(self.model, device, self._initial_values, as_parameters=index is None)
            replica = patcher.repair(root, device, self._located, Isolated(self._initial_values))
            args, kwargs = scatter.chunk(index, replica)
        weights += [each for each in root.parameters() if each.requires_grad and each.is_leaf]
        inputs = [(each, each.requires_grad) for each in tensors_in((args, kwargs))]
        trace = ReductionTrace(
            lambda: patcher.policy.keep_modes_in_running_module(CallStack()), keeps_samples=True
        )
        forward = functools.partial(getattr(root, self._method), *args, **kwargs)

        def job() -> ChunkResult:
            with contextlib.nullcontext() if self.keeps_activations else _no_activations():
                return run_chunk(patcher, replica, forward, trace, outer_mode=mode)

        if device.type != "cuda":
            return job()
        if index is not None:
            # A second job makes torch use threads, which do not see the script's thread-local settings.
            return in_threads([job, lambda: ChunkResult(device)], [device, device])[0]
        chunk = in_threads([job], [device])[0]
        gained = (each.requires_grad and each.is_leaf and not had for each, had in inputs)
        self.inputs_given_gradients = tuple(compress(count(), gained))
        return chunk


def _no_activations() -> Any:
    def unpack(_: None) -> torch.Tensor:
        raise RuntimeError("the trial kept no activations")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, unpack)


def _values_for_zero_weights(model: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """A layer that starts at or near zero would hide what feeds it, and any split would pass."""
    for number, weight in enumerate(model.parameters(), 1):
        is_trained = weight.requires_grad and weight.is_floating_point() and weight.numel()
        if is_trained and torch.linalg.vector_norm(weight.detach(), torch.inf) < _NEARLY_ZERO:
            steps = torch.arange(weight.numel(), device=weight.device) % 1009 + number
            yield id(weight), (0.1 * steps.square().float().sin()).reshape(weight.shape).to(weight.dtype)
