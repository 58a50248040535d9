"""ddpfix's own DataParallel. One step, in order:

1. `DataParallelEngine.run` finds the batch in the arguments.
2. The `Planner` looks up the plan for this kind of call, or gets one from `_SplitCall.trial`.
3. `_SplitCall.run_split` replicates the model, scatters the arguments, runs the replicas in threads, gathers
   their results on the first GPU, and writes to the model what they wrote.
4. Backward needs nothing from ddpfix: torch's Broadcast sums the replicas' gradients into the model's.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..batch import advice
from ..batch.chunk import ChunkResult, in_threads, in_turn, run_chunk
from ..batch.gather.gatherer import Gatherer
from ..batch.gather.guessed import GuessingGatherer
from ..batch.gather.learned import RuleGatherer
from ..batch.gather.ops import CannotGather
from ..batch.gather.reductions import ReductionTrace
from ..batch.gather.writes import gather_writes, written_tensors
from ..batch.plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from ..batch.planner import Planner, SplitFailed
from ..batch.rules import TRIAL_SPLIT, UNCOMPILED_REPLICAS
from ..batch.scatter import Arguments, Scatter
from ..batch.signature import CallSignature, signature_of
from ..batch.trial.hazards import caller_asks_for_gradients
from ..batch.trial.trial import Trial
from ..replicas.building import keep_unused_gradients_none, replicas_of
from ..replicas.replica import Attached, making_replicas
from ..reporting import Layout
from ..reporting.locations import line_of
from ..torch_private.frames import is_in_compiled_call
from ..torch_private.modules import caches_parametrizations, is_lazy
from ..unsupported import find_unsupported
from ..utils.compiling import uncompiled
from ..utils.devices import move_inputs
from ..utils.trees import tensors_in
from ..wrapping import without_compiled_wrappers
from .base import Call, Engine, EngineContext
from .placement import LocalPlacement
from .single_device import SingleDeviceEngine


class DataParallelEngine(Engine):
    """Splits each call between the GPUs of this process. The caller sees the one-device result."""

    def __init__(self, context: EngineContext) -> None:
        self.context, self.planner = context, Planner(context.patcher)
        self._placement = LocalPlacement(context.options, context.reporter)
        self._whole = SingleDeviceEngine(context)
        self._gpu_count = 0
        self._may_split = self._has_accepted = False

    def setup(self, model: nn.Module, *, is_copy: bool) -> None:
        if self.context.unsupported is None:
            self._gpu_count = 0 if is_copy else len(self._placement.place_at_prepare(model))
            self._may_split = self._placement.may_split()

    def accepts(self, call: Call) -> bool:
        if not call.is_batched or self.context.unsupported is not None:
            return False
        call.devices = self._placement.place_for(call)
        if not self._has_accepted:
            self._gpu_count, self._has_accepted = len(call.devices), len(call.devices) > 1
        return len(call.devices) > 1 and call.method != "generate"

    def covers_inner_calls(self, call: Call) -> bool:
        return call.is_forward

    def run(self, call: Call) -> Any:
        return self._run_forward(call) if call.is_forward else self._run_other_method(call)

    @uncompiled
    def _run_forward(self, call: Call) -> Any:
        model, reporter = call.model, self.context.reporter
        arguments = Arguments.of(model, call.args, call.kwargs)
        scatter = Scatter(arguments, self.context.options.split, len(call.devices))
        if scatter.batch_size == 0:
            reporter.note("A call with no tensor to split runs on the first GPU.")
        # torch's cache of parametrized weights has one entry for the model and all its replicas.
        if len(scatter.sizes) < 2 or caches_parametrizations() or any(map(is_lazy, model.parameters())):
            return self.run_whole(call)
        with without_compiled_wrappers(model) as has_compiled_child:
            split_call = _SplitCall(self, call, scatter)
            has_compiled_part = has_compiled_child or split_call.located.plan.is_compiled
            if has_compiled_part or call.is_compiled or is_in_compiled_call(call.caller):
                reporter.add(UNCOMPILED_REPLICAS.finding(action="the replicas run uncompiled."))
            with contextlib.suppress(_BecameUnsupported):
                return self.planner.run(split_call)
            return self.run_whole(call)

    def _run_other_method(self, call: Call) -> Any:
        self._note_unsplit_method(call.method)
        return self.run_whole(call)

    @uncompiled
    def _note_unsplit_method(self, name: str) -> None:
        self.context.reporter.note(f"{name}() runs on the first GPU. Only its calls to forward are split.")

    def run_whole(self, call: Call) -> Any:
        call.args, call.kwargs = move_inputs((call.args, call.kwargs), call.devices[0])
        return self._whole.run(call)

    def is_multi_device(self) -> bool:
        return self._may_split

    def describe(self) -> Layout | None:
        return Layout("DataParallel", f"{self._gpu_count} GPUs") if self._gpu_count > 1 else None


class _BecameUnsupported(Exception):
    """The model was spread or quantized after `prepare`. No plan is kept, since that may be undone."""


class _SplitCall:
    """One call of forward that has enough samples to be split. The planner drives it."""

    def __init__(self, engine: DataParallelEngine, call: Call, scatter: Scatter) -> None:
        self._engine, self._call, self._scatter = engine, call, scatter
        self._options, self._reporter = engine.context.options, engine.context.reporter
        self._patcher, self._planner = engine.context.patcher, engine.planner
        self._may_try = TRIAL_SPLIT not in self._options.skip
        self.located = self._patcher.locate(call.model)
        self._asks_for_gradients = caller_asks_for_gradients(call.caller)

    def signature(self) -> CallSignature:
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), self._asks_for_gradients
        counters = self._planner.written_names
        return signature_of(self._scatter, self.located, (self._call.method, modes), counters)

    def default_plan(self) -> SplitPlan | None:
        return None if self._may_try and self._scatter.is_guess else Unverified(Basis.UNTRIED)

    def trial(self) -> SplitPlan:
        call = self._call
        if (unsupported := find_unsupported(call.model, call.caller)) is not None:
            self._reporter.add(unsupported.finding())
            raise _BecameUnsupported
        with self._eager():
            trial = Trial(self._patcher, self.located, call.method, call.devices, self._scatter)
            return trial.run(self._options.gather, self._asks_for_gradients)

    def adopt(self, plan: SplitPlan, *, is_final: bool) -> SplitPlan:
        if not (self._scatter.is_guess or is_final or isinstance(plan, Verified)):
            return Unverified(Basis.OVERRIDE)
        advice.report_plan(self._reporter, self._call.model, self._scatter, plan)
        return plan

    def run_whole(self, plan: RunWhole) -> Any:
        result = self._engine.run_whole(self._call)
        if plan.is_provisional:
            self.located = self._patcher.locate(self._call.model)
        return result

    def run_split(self, plan: Verified | Unverified, *, is_last_try: bool) -> Any:
        chunks = self._run_replicas(plan)
        self._check_errors(chunks, must_raise=is_last_try and isinstance(plan, Unverified))
        try:
            gatherer = self._gatherer(chunks, plan)
            result = gatherer.gather([chunk.result for chunk in chunks], "output")
            writes = gather_writes(gatherer) if self._patcher.keeps_writes else []
        except CannotGather as failure:
            raise SplitFailed(RunWhole(failure.reason, failure.path)) from None
        if unused := gatherer.unused_overrides():
            self._reporter.note(f"gather= names {unused}, which is not in some call's result.")
        if isinstance(plan, Unverified) and not plan.has_run:
            known = replace(plan, has_run=True, written_tensors=written_tensors(writes))
            self._planner.remember(self.signature(), known)
        self._planner.apply(writes, self._call.model)
        return result

    def _run_replicas(self, plan: Verified | Unverified) -> list[ChunkResult]:
        """See [Note: Life of a replica]."""
        call, patcher, scatter = self._call, self._patcher, self._scatter
        devices = call.devices[: len(scatter.sizes)]
        verified = plan if isinstance(plan, Verified) else None
        is_observed = isinstance(plan, Unverified) and not plan.has_run
        if verified and verified.inputs_given_gradients:
            inputs = list(tensors_in((call.args, call.kwargs)))
            for position in verified.inputs_given_gradients:
                inputs[position].requires_grad_()
        jobs = []
        try:
            with making_replicas():
                roots = replicas_of(call.model, devices)
                keep_unused_gradients_none(roots[0], len(roots))
                for index, (root, device) in enumerate(zip(roots, devices, strict=True)):
                    role = Attached(index, plan.written_tensors, is_observed)
                    replica = patcher.repair(root, device, self.located, role)
                    args, kwargs = scatter.chunk(index, replica)
                    forward = functools.partial(getattr(root, call.method), *args, **kwargs)
                    trace = None if verified and not verified.needs_trace else ReductionTrace()
                    job = functools.partial(run_chunk, patcher, replica, forward, trace)
                    jobs.append(functools.partial(job, may_suspend_modes=bool(verified)))
        except (RuntimeError, AssertionError, IndexError) as error:  # torch cannot replicate this model
            return [ChunkResult(devices[0], error=error)]
        with self._eager():
            return (
                in_turn(jobs, devices) if verified and verified.draws_on_host else in_threads(jobs, devices)
            )

    def _check_errors(self, chunks: list[ChunkResult], must_raise: bool) -> None:
        """A replica's error may come from the split, so it leads to a new trial where it can."""
        error = next((chunk.error for chunk in chunks if chunk.error is not None), None)
        if error is None:
            return
        chunks.clear()
        is_fatal = not isinstance(error, Exception) or isinstance(error, torch.cuda.OutOfMemoryError)
        if must_raise or is_fatal or not self._may_try:
            try:
                raise error
            finally:
                del error  # this frame is in its traceback
        reason = f"a replica raised {type(error).__name__}: {error}"
        raise SplitFailed(RunWhole(reason, location=line_of(error)))

    def _gatherer(self, chunks: Sequence[ChunkResult], plan: Verified | Unverified) -> Gatherer:
        sizes, overrides = self._scatter.sizes, self._options.gather
        if isinstance(plan, Verified):
            return RuleGatherer(chunks, sizes, overrides, plan.rules)
        can_ask_a_trial = self._may_try and plan.basis in (Basis.UNTRIED, Basis.FORWARD_RAISES)
        dim = next(iter(self._scatter.dims.values()))
        return GuessingGatherer(chunks, sizes, overrides, dim=dim, only_if_sure=can_ask_a_trial)

    def _eager(self) -> contextlib.AbstractContextManager[Any]:
        """Compiled functions are bound to the model's own weights, so replicas must run them uncompiled."""
        has_stance = self.located.plan.is_compiled and hasattr(torch.compiler, "set_stance")
        return torch.compiler.set_stance("force_eager") if has_stance else contextlib.nullcontext()
