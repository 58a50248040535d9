"""One run of a trial: a call, or a chunk of it, on a throwaway replica that leaves no trace."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Any

import torch
from torch import nn

from ...inspection.graph import Survey
from ...inspection.kinds import Kind, kind_of
from ...patches.patcher import Patcher
from ...replicas.building import throwaway_of
from ...replicas.plan import Plan
from ...replicas.shared_state import SharedState
from ...utils.random_state import RandomState
from ...utils.trees import tensors_in
from ..chunk import Outcome, in_threads, making_replicas, run_replica
from ..gather.reductions import ScalarTrace
from ..scatter import Call, Split
from .deterministic import NotForReplicas, Still

_NEARLY_ZERO = 1e-3


@dataclass
class Run:
    outcome: Outcome
    still: Still
    random_state: RandomState  # at its end
    weights: list[torch.Tensor] = field(default_factory=list)


class Runner:
    def __init__(
        self,
        patcher: Patcher,
        located: tuple[Plan, list[Any]],
        entry: str,
        devices: Sequence[torch.device],
        call: Call,
    ) -> None:
        self._patcher, self._located, self._entry, self._devices = patcher, located, entry, devices
        self.model: nn.Module = located[1][0]
        self.start = RandomState(devices)
        self.keeps_activations = False
        self.inputs_given_gradients: tuple[int, ...] = ()  # by position among the call's tensors
        self._whole: Still | None = None
        self._stand_ins = dict(_stand_ins_for_zeros(self.model))
        survey = Survey(self.model)
        callbacks = [value for _, value in call.named() if kind_of(value) in (Kind.FUNCTION, Kind.METHOD)]
        self._shared = SharedState(survey, Plan(survey).redirected, callbacks)

    def run(self, split: Split, index: int | None, device: torch.device | None = None) -> Run:
        """One chunk, or the whole batch for None."""
        device, still = device or self._devices[index or 0], Still(None if index is None else self._whole)
        self._whole = still if index is None else self._whole
        weights: list[torch.Tensor] = []
        try:
            outcome = self._run(split, index, device, still, weights)
        except Exception as error:
            outcome = Outcome(device, error=error)
        run = Run(outcome, still, RandomState(self._devices), weights)
        if (name := self.restore()) is not None:
            outcome.error = NotForReplicas(f"forward writes {name}, which all replicas would share")
        return run

    def restore(self) -> str | None:
        """Gives the name of something that was written, and that replicas could not share."""
        self.start.restore()
        torch.clear_autocast_cache()
        return self._shared.restore()

    def _run(
        self, split: Split, index: int | None, device: torch.device, still: Still, weights: list[Any]
    ) -> Outcome:
        patcher = self._patcher
        with making_replicas():
            root = throwaway_of(self.model, device, self._stand_ins, as_parameters=index is None)
            replica = patcher.replica(root, device, self._located, slot=None, written=None, is_watched=True)
            replica.baselines = self._stand_ins
            patcher.repair(replica)
            args, kwargs = split.chunk(index, replica)
        weights += [each for each in root.parameters() if each.requires_grad and each.is_leaf]
        inputs = [(each, each.requires_grad) for each in tensors_in((args, kwargs))]
        guard = patcher.sentry.guard(root, device, replica, owns_one_gpu=True)
        trace = ScalarTrace(patcher.sentry.note_busy, keeps_samples=True)

        def job() -> Outcome:
            with contextlib.nullcontext() if self.keeps_activations else _no_activations():
                return run_replica(
                    replica, lambda: getattr(root, self._entry)(*args, **kwargs), guard, trace, below=still
                )

        if device.type != "cuda":
            return job()
        if (
            index is not None
        ):  # in a thread, as for real, where the script's thread-local settings are not seen
            return in_threads([job, lambda: Outcome(device)], [device, device])[0]
        outcome = in_threads([job], [device])[0]
        gained = (each.requires_grad and each.is_leaf and not had for each, had in inputs)
        self.inputs_given_gradients = tuple(compress(count(), gained))
        return outcome


def _no_activations() -> Any:
    def unpack(_: None) -> torch.Tensor:
        raise RuntimeError("the trial kept no activations")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, unpack)


def _stand_ins_for_zeros(model: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """A layer that starts at or near zero would hide what feeds it, and any split would pass."""
    for number, weight in enumerate(model.parameters(), 1):
        is_trained = weight.requires_grad and weight.is_floating_point() and weight.numel()
        if is_trained and torch.linalg.vector_norm(weight.detach(), torch.inf) < _NEARLY_ZERO:
            steps = torch.arange(weight.numel(), device=weight.device) % 1009 + number
            yield id(weight), (0.1 * steps.square().float().sin()).reshape(weight.shape).to(weight.dtype)
