"""Tries a guess: runs one call whole and split, on throwaway replicas, and compares."""

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ...inspection.kinds import is_library_class
from ...patching import Patcher
from ...random_state import RandomState
from ...replicas.building import throwaway_of
from ...replicas.plan import Plan
from ...replicas.writes import Special
from ...reporting import Finding, Location
from ...reporting.locations import line_of
from ...torch_private.modules import BACKWARD_HOOK_TABLES
from .boundary import line_of_forward, stock_faults
from .closeness import TOLERANCES
from .joins import Unjoinable
from .learning import Learner, Lessons
from .running import Outcome, making_replicas, run_replica
from .scalars import ScalarTrace
from .splitting import Split
from .state import join_writes
from .stillness import NotForReplicas, Still, keeps_what_it_sees

_MOST_ALTERNATIVES = 4


class _Everything:
    def __contains__(self, item: object) -> bool:
        return True


EVERYTHING = _Everything()


@dataclass(frozen=True)
class Decision:
    splits: bool
    lessons: Lessons | None = None  # None: the joins are guessed
    is_traced: bool = True
    written: Container[str] = EVERYTHING  # the paths of the tensors that forward writes in place
    reason: str = ""  # why it is not split, or not checked
    path: str = ""  # of the result or the write that the reason is about
    location: Location | None = None
    override: Mapping[str, int | None] | None = None  # a `split=` that passed the trial
    may_settle: bool = False  # forward changed the model, so the next trial may go differently
    notes: tuple[str, ...] = ()
    repaired: tuple[Finding, ...] = ()  # what stock DataParallel would have got wrong
    writes: tuple[str, ...] = ()  # the paths of all that forward wrote


class Trial:
    def __init__(
        self,
        patcher: Patcher,
        located: tuple[Plan, list[Any]],
        entry: str,
        devices: Sequence[torch.device],
        gather: Mapping[str, int | str],
    ) -> None:
        self._patcher, self._located, self._entry = patcher, located, entry
        self._devices, self._gather = devices, gather
        self._model: nn.Module = located[1][0]
        self._start = RandomState(devices)
        self._ends: list[RandomState] = []
        self._still = Still()
        self._keeps_activations = False
        self._stand_ins = dict(_stand_ins_for_zeros(self._model))

    def decide(self, split: Split) -> Decision:
        try:
            return self._decide(split)
        finally:
            self._start.restore()
            torch.clear_autocast_cache()

    def _decide(self, split: Split) -> Decision:
        if name := _module_with_gradient_hook(self._model):
            return Decision(
                False, reason=f"a backward hook on {name} would see one chunk's gradient at a time"
            )
        whole = self._run(split, None)
        if whole.error is not None and not isinstance(
            whole.error, torch.cuda.OutOfMemoryError | NotForReplicas
        ):
            self._keeps_activations = True  # forward may take gradients of its own
            whole = self._run(split, None)
        if whole.error is not None:
            return self._after_error(whole.error, "a replica with the whole batch")
        if not self._ends[0].has_same_gpu_state(self._start, but=self._devices[0]):
            return Decision(False, reason="forward seeds every GPU's generator, so the replicas would race")
        still = self._still
        decision = self._compare(split, whole, still.tolerance or TOLERANCES[torch.float32])
        if decision.splits:
            return replace(decision, notes=tuple(still.remarks()))
        if self._noise_differs():
            return Decision(True, reason="the model draws noise of its own", may_settle=bool(whole.writes))
        override = next(self._overrides_that_pass(split, whole, still.tolerance), None)
        return replace(decision, override=override, may_settle=bool(whole.writes) and override is None)

    def _compare(self, split: Split, whole: Outcome, tolerance: float) -> Decision:
        outcomes = []
        for index in range(len(split.sizes)):
            outcomes.append(self._run(split, index))
            if (error := outcomes[-1].error) is not None:
                return self._after_error(error, "a replica")
        learner = Learner(outcomes, split.sizes, self._gather, whole, tolerance)
        try:
            with torch.no_grad():
                learner.join([each.result for each in outcomes], "output", whole.result)
                writes = join_writes(learner, whole) if self._patcher.keeps_state else []
        except Unjoinable as error:
            return Decision(False, reason=error.reason, path=error.path)
        written = {write.path for write, _ in writes if write.key is Special.VALUES}
        faults = stock_faults(split, outcomes, whole, learner.lessons, line_of_forward(self._model))
        paths = tuple(write.path for write, _ in writes)
        return Decision(
            True, learner.lessons, learner.used_traces, written, repaired=tuple(faults), writes=paths
        )

    def _after_error(self, error: BaseException, where: str) -> Decision:
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, torch.cuda.OutOfMemoryError):
            return Decision(True, reason="the trial did not fit in the GPU's memory")
        if isinstance(error, NotForReplicas):
            return Decision(False, reason=str(error), location=error.location)
        if is_deliberate(error) or not self._patcher.is_complete:
            return Decision(True, may_settle=True)  # the real call raises it
        reason = f"{where} raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        return Decision(False, reason=reason, location=line_of(error), may_settle=where != "a replica")

    def _noise_differs(self) -> bool:
        """Draws that do not depend on the batch, such as a coin for teacher forcing, were the same in all."""
        whole, *chunks = self._ends
        return not whole.has_same_gpu_state(self._start) or not all(map(whole.has_same_host_state, chunks))

    def _overrides_that_pass(
        self, split: Split, whole: Outcome, tolerance: float
    ) -> Iterator[Mapping[str, Any]]:
        for override in list(split.alternatives())[:_MOST_ALTERNATIVES]:
            other = Split(split.call, override, len(self._devices))
            if len(other.sizes) > 1 and self._compare(other, whole, tolerance).lessons is not None:
                yield override

    def _run(self, split: Split, index: int | None) -> Outcome:
        device = self._devices[index or 0]
        self._start.restore()
        self._still = Still()
        try:
            with making_replicas():
                root = throwaway_of(self._model, device, self._stand_ins)
                replica = self._patcher.replica(
                    root, device, self._located, slot=None, written=None, is_watched=True
                )
                replica.baselines = self._stand_ins
                self._patcher.repair(replica)
                args, kwargs = split.chunk(index, replica)
        except Exception as error:
            return Outcome(device, error=error)
        guard = self._patcher.sentry.guard(root, device, replica, owns_one_gpu=True)
        with (
            torch.cuda.device(device if device.type == "cuda" else -1),
            contextlib.nullcontext() if self._keeps_activations else _no_activations(),
        ):
            outcome = run_replica(
                replica,
                lambda: getattr(root, self._entry)(*args, **kwargs),
                guard,
                ScalarTrace(self._patcher.sentry.note_busy),
                below=self._still,
            )
        if index is None:
            self._ends.clear()
        self._ends.append(RandomState(self._devices))
        return outcome


def is_deliberate(error: BaseException) -> bool:
    """An error of the user's own class is their verdict on the call, not an accident of splitting it."""
    return not is_library_class(type(error))


def _no_activations() -> Any:
    def unpack(_: None) -> torch.Tensor:
        raise RuntimeError("the trial kept no activations")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, unpack)


def _stand_ins_for_zeros(model: nn.Module) -> Iterator[tuple[int, torch.Tensor]]:
    """A layer that starts at zero would hide what feeds it, and any split would pass."""
    for count, weight in enumerate(model.parameters(), 1):
        if weight.requires_grad and weight.is_floating_point() and not weight.any():
            steps = torch.arange(weight.numel(), device=weight.device) % 1009 + count
            yield id(weight), (0.1 * steps.square().float().sin()).reshape(weight.shape).to(weight.dtype)


def _module_with_gradient_hook(model: nn.Module) -> str | None:
    for path, module in model.named_modules():
        hooks = (hook for table in BACKWARD_HOOK_TABLES for hook in vars(module)[table].values())
        if path and any(map(keeps_what_it_sees, hooks)):
            return path
    return None
