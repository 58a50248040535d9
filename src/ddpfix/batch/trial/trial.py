"""Tries a guess: runs one call whole and split, on throwaway replicas, and compares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...inspection.kinds import is_library_class
from ...patches.patcher import Patcher
from ...replicas.plan import CopyPlan
from ...replicas.writes import Special
from ...reporting.locations import line_of
from ..closeness import TOLERANCES
from ..gather.learned import LearningGatherer
from ..gather.ops import CHANGES, CannotGather
from ..gather.writes import gather_writes
from ..plan import Decision
from ..scatter import Scatter
from . import hazards
from .deterministic import NotForReplicas
from .gradients import gradients_differ
from .runner import TrialRun, TrialRunner
from .stock_faults import line_of_forward, stock_faults

_MAX_ALTERNATIVES = 4


class Trial:
    def __init__(
        self,
        patcher: Patcher,
        located: tuple[CopyPlan, list[Any]],
        entry: str,
        devices: Sequence[torch.device],
        gather: Mapping[str, int | str],
        split: Scatter,
    ) -> None:
        self._patcher, self._devices, self._gather, self._split = patcher, devices, gather, split
        self._runner = TrialRunner(patcher, located, entry, devices, split.call)

    def decide(self) -> Decision:
        split, runner = self._split, self._runner
        if reason := hazards.gradient_hook(runner.model):
            return Decision(False, reason=reason)
        whole = runner.run(split, None)
        if not isinstance(whole.chunk_result.error, torch.cuda.OutOfMemoryError | NotForReplicas | None):
            runner.keeps_activations = True  # forward may take gradients of its own
            whole = runner.run(split, None)
        if refusal := self._refusal(whole):
            return refusal
        decision, chunks = self._compare(split, whole)
        if decision.rules is not None:
            if hazards.has_own_backward(whole) and gradients_differ(
                runner, split, whole, self._gather, decision.rules
            ):
                return Decision(False, reason="its own backward gives other gradients when the call is split")
            shares_a_coin = whole.mode.has_drawn_a_coin or not whole.random_state.has_same_host_state(
                runner.start
            )
            return replace(
                decision,
                notes=tuple(whole.mode.remarks()),
                shares_a_coin=shares_a_coin,
                inputs_given_gradients=runner.inputs_given_gradients,
            )
        if decision.splits:
            return decision
        may_settle = bool(whole.chunk_result.writes)
        if self._noise_differs(whole, chunks):
            return Decision(True, reason="the model draws noise of its own", may_settle=may_settle)
        override = next(self._overrides_that_pass(whole), None)
        return replace(decision, override=override, may_settle=may_settle and override is None)

    def _refusal(self, whole: TrialRun) -> Decision | None:
        if (error := whole.chunk_result.error) is not None:
            may_settle = not isinstance(error, torch.cuda.OutOfMemoryError | NotForReplicas)
            return replace(self._after_error(error, "a replica with the whole batch"), may_settle=may_settle)
        if not whole.random_state.has_same_gpu_state(self._runner.start, but=self._devices[0]):
            return Decision(False, reason="forward seeds every GPU's generator, so the replicas would race")
        if hazards.writes_shared_memory(whole.chunk_result):
            return Decision(
                False, reason="forward writes memory that two of its tensors share", may_settle=True
            )
        if hazards.changes_hooks(whole.chunk_result):
            return Decision(False, reason="forward removes a hook", may_settle=True)
        if hazards.caller_asks_for_gradients() and hazards.has_result_upstream_of_another(
            whole.chunk_result, self._split.batch
        ):
            return Decision(False, reason="the script could not take the gradient of one result by another")
        return None

    def _compare(self, split: Scatter, whole: TrialRun) -> tuple[Decision, list[TrialRun]]:
        chunks = []
        for index in range(len(split.sizes)):
            chunks.append(self._runner.run(split, index))
            if (error := chunks[-1].chunk_result.error) is not None:
                # What passes on the first GPU was not caused by the split. The real call raises it.
                if (
                    _is_users(error)
                    and index
                    and not self._runner.run(split, index, self._devices[0]).chunk_result.error
                ):
                    return Decision(True, may_settle=True), chunks
                return self._after_error(error, "a replica"), chunks
        outcomes = [each.chunk_result for each in chunks]
        tolerance = whole.mode.tolerance or TOLERANCES[torch.float32]
        learner = LearningGatherer(outcomes, split.sizes, self._gather, whole.chunk_result, tolerance)
        try:
            with torch.no_grad():
                learner.join([each.result for each in outcomes], "output", whole.chunk_result.result)
                writes = gather_writes(learner, whole.chunk_result) if self._patcher.keeps_state else []
        except CannotGather as failure:
            return Decision(False, reason=failure.reason, path=failure.path), chunks
        # Results that are not numbers agree, whatever the split.
        learner.rules.may_be_chance |= hazards.has_nan(whole.chunk_result)
        if hazards.cuts_sequences(whole, chunks) or hazards.changes_scores(whole, chunks, tolerance):
            return Decision(False, reason=CHANGES, path="output"), chunks
        faults = stock_faults(
            split, outcomes, whole.chunk_result, learner.rules, line_of_forward(self._runner.model)
        )
        written = {write.path for write, _ in writes if write.key is Special.VALUES}
        decision = Decision(True, learner.rules, learner.used_traces, written, repaired=tuple(faults))
        return replace(decision, writes=tuple(write.path for write, _ in writes)), chunks

    def _after_error(self, error: BaseException, where: str) -> Decision:
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, torch.cuda.OutOfMemoryError):
            return Decision(True, reason="the trial did not fit in the GPU's memory")
        if isinstance(error, NotForReplicas):
            return Decision(False, reason=str(error), location=error.location)
        if not self._patcher.is_complete:  # it may be the fault of a patch that is skipped
            return Decision(True, may_settle=True)
        reason = f"{where} raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        return Decision(False, reason=reason, location=line_of(error))

    def _noise_differs(self, whole: TrialRun, chunks: list[TrialRun]) -> bool:
        """Draws that do not depend on the batch, such as a coin for teacher forcing, were the same in all."""
        end = whole.random_state
        is_same_on_host = all(
            end.has_same_host_state(each.random_state) for each in chunks if not each.chunk_result.error
        )
        return not (is_same_on_host and end.has_same_gpu_state(self._runner.start))

    def _overrides_that_pass(self, whole: TrialRun) -> Iterator[Mapping[str, Any]]:
        for override in list(self._split.alternatives())[:_MAX_ALTERNATIVES]:
            other = Scatter(self._split.call, override, len(self._devices))
            if len(other.sizes) > 1 and self._compare(other, whole)[0].rules is not None:
                yield override


def _is_users(error: BaseException) -> bool:
    return not is_library_class(type(error))
