"""Runs one call whole and split, on isolated replicas, and decides from the results how such calls run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...inspection.kinds import is_library_class
from ...patches.patcher import Patcher
from ...replicas.plan import LocatedModel
from ...reporting.locations import line_of
from ..closeness import TOLERANCES
from ..gather.learned import LearningGatherer
from ..gather.ops import CHANGES, CannotGather
from ..gather.writes import gather_writes, written_tensors
from ..plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from ..scatter import Scatter
from . import hazards
from .deterministic import NotForReplicas
from .gradients import gradients_differ
from .runner import TrialRun, TrialRunner
from .stock_faults import line_of_forward, stock_faults

_MAX_ALTERNATIVES = 4


class Trial:
    """One trial of one call. It leaves the model, the arguments and the random state as they were."""

    def __init__(
        self,
        patcher: Patcher,
        located: LocatedModel,
        method: str,
        devices: Sequence[torch.device],
        scatter: Scatter,
    ) -> None:
        self._patcher, self._devices, self._scatter = patcher, devices, scatter
        self._overrides: Mapping[str, int | str] = {}
        self._runner = TrialRunner(patcher, located, method, devices, scatter.arguments)

    def run(self, gather: Mapping[str, int | str], asks_for_gradients: bool = False) -> SplitPlan:
        scatter, runner, self._overrides = self._scatter, self._runner, gather
        if reason := hazards.gradient_hook(runner.model):
            return RunWhole(reason)
        whole = runner.run(scatter, None)
        if not isinstance(whole.chunk.error, torch.cuda.OutOfMemoryError | NotForReplicas | None):
            runner.keeps_activations = True  # forward may take gradients of its own
            whole = runner.run(scatter, None)
        if refusal := self._refusal(whole, asks_for_gradients):
            return refusal
        plan, chunks = self._compare(scatter, whole)
        if isinstance(plan, Verified):
            if hazards.has_own_backward(whole) and gradients_differ(
                runner, scatter, whole, gather, plan.rules
            ):
                return RunWhole("its own backward gives other gradients when the call is split")
            has_drawn = whole.mode.has_drawn_a_coin or not whole.random_state.has_same_host_state(
                runner.start
            )
            return replace(
                plan,
                notes=tuple(whole.mode.notes()),
                draws_on_host=has_drawn,
                inputs_given_gradients=runner.inputs_given_gradients,
            )
        if isinstance(plan, Unverified):
            return plan
        changes_model = bool(whole.chunk.writes)
        if self._noise_differs(whole, chunks):
            return Unverified(Basis.INCONCLUSIVE, "the model draws noise of its own", changes_model)
        override = next(self._overrides_that_pass(whole), None)
        return replace(plan, override=override, is_provisional=changes_model and override is None)

    def _refusal(self, whole: TrialRun, asks_for_gradients: bool) -> SplitPlan | None:
        """What the run with the whole batch alone decides."""
        if (error := whole.chunk.error) is not None:
            plan = self._after_error(error, "a replica with the whole batch")
            may_pass_later = isinstance(plan, RunWhole) and not isinstance(error, NotForReplicas)
            return replace(plan, is_provisional=may_pass_later)
        if not whole.random_state.has_same_gpu_state(self._runner.start, but=self._devices[0]):
            return RunWhole("forward seeds every GPU's generator, so the replicas would race")
        if hazards.writes_shared_memory(whole.chunk):
            return RunWhole("forward writes memory that two of its tensors share", is_provisional=True)
        if hazards.changes_hooks(whole.chunk):
            return RunWhole("forward removes a hook", is_provisional=True)
        if asks_for_gradients and hazards.has_result_upstream_of_another(
            whole.chunk, self._scatter.batch_size
        ):
            return RunWhole("the script could not take the gradient of one result by another")
        return None

    def _compare(self, scatter: Scatter, whole: TrialRun) -> tuple[SplitPlan, list[TrialRun]]:
        runs = []
        for index in range(len(scatter.sizes)):
            runs.append(self._runner.run(scatter, index))
            if (error := runs[-1].chunk.error) is not None:
                # If the user's own error does not occur on the first GPU, the split did not cause it.
                is_users = index and not is_library_class(type(error))
                if is_users and not self._runner.run(scatter, index, self._devices[0]).chunk.error:
                    return Unverified(Basis.FORWARD_RAISES), runs
                return self._after_error(error, "a replica"), runs
        chunks = [each.chunk for each in runs]
        tolerance = whole.mode.tolerance or TOLERANCES[torch.float32]
        learner = LearningGatherer(chunks, scatter.sizes, self._overrides, whole.chunk, tolerance)
        try:
            with torch.no_grad():
                learner.gather([each.result for each in chunks], "output", whole.chunk.result)
                writes = gather_writes(learner, whole.chunk) if self._patcher.keeps_writes else []
        except CannotGather as failure:
            return RunWhole(failure.reason, failure.path), runs
        # NaN equals NaN here, whatever the split.
        learner.rules.may_be_chance |= hazards.has_nan(whole.chunk)
        if hazards.cuts_sequences(whole, runs) or hazards.changes_scores(whole, runs, tolerance):
            return RunWhole(CHANGES, "output"), runs
        faults = stock_faults(
            scatter, chunks, whole.chunk, learner.rules, line_of_forward(self._runner.model)
        )
        paths = tuple(write.path for write, _ in writes)
        return Verified(
            learner.rules, learner.used_traces, written_tensors(writes), paths, tuple(faults)
        ), runs

    def _after_error(self, error: BaseException, where: str) -> RunWhole | Unverified:
        if not isinstance(error, Exception):
            raise error
        if isinstance(error, torch.cuda.OutOfMemoryError):
            return Unverified(Basis.INCONCLUSIVE, "the trial did not fit in the GPU's memory")
        if isinstance(error, NotForReplicas):
            return RunWhole(str(error), location=error.location)
        if self._patcher.skips_any:  # the skipped patch may be the cause
            return Unverified(Basis.FORWARD_RAISES)
        reason = f"{where} raised {type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        return RunWhole(reason, location=line_of(error))

    def _noise_differs(self, whole: TrialRun, chunks: list[TrialRun]) -> bool:
        """Draws that do not depend on the batch, such as a coin for teacher forcing, were the same in all."""
        end = whole.random_state
        is_same_on_host = all(
            end.has_same_host_state(each.random_state) for each in chunks if not each.chunk.error
        )
        return not (is_same_on_host and end.has_same_gpu_state(self._runner.start))

    def _overrides_that_pass(self, whole: TrialRun) -> Iterator[Mapping[str, Any]]:
        for override in list(self._scatter.alternatives())[:_MAX_ALTERNATIVES]:
            other = Scatter(self._scatter.arguments, override, len(self._devices))
            if len(other.sizes) > 1 and isinstance(self._compare(other, whole)[0], Verified):
                yield override
