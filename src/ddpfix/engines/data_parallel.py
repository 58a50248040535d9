"""ddpfix's own DataParallel. One step, in order:

1. `DataParallelEngine.run` finds the batch in the arguments.
2. The `Planner` looks up the plan for this kind of call, or gets one from `_SplitCall.trial`.
3. `_SplitCall.run_split` replicates the model, scatters the arguments, runs the replicas in threads, gathers
   their results on the first GPU, and writes to the model what they wrote.
4. Backward needs nothing from ddpfix: torch's Broadcast sums the replicas' gradients into the model's.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import nn

from ..batch import advice
from ..batch.chunk import ChunkResult, in_threads, run_chunk
from ..batch.code_path import PathRecorder
from ..batch.draws import CallDraws, ReplicaDraws, distinct_gpu_noise, watching_host_draws
from ..batch.errors import drop_frames, ends_use_of_gpus, is_out_of_memory
from ..batch.gather.guessed import GuessingGatherer
from ..batch.gather.learned import RuleGatherer
from ..batch.gather.ops import CannotGather
from ..batch.gather.reductions import ReductionTrace
from ..batch.gather.writes import GatheredWrites, gather_writes, written_tensors
from ..batch.plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from ..batch.planner import Planner, SplitFailed, SplitTooLarge
from ..batch.rules import RUNS_WHOLE, TRIAL_SPLIT, UNCOMPILED_REPLICAS
from ..batch.scatter import Arguments, Reading, Scatter
from ..batch.signature import CallSignature, signature_of
from ..batch.trial.trial import run_trial
from ..batch_norm.replicas import ReplicaBarrier, statistics_undone_on_error
from ..replicas.building import keep_unused_gradients_none, replicas_of
from ..replicas.replica import ALL_PATHS, Attached, making_replicas, paths_to_watch
from ..replicas.withheld import WithheldAttribute
from ..reporting import Layout, calling_line
from ..reporting.locations import line_of
from ..torch_private.frames import is_in_compiled_call
from ..torch_private.modules import caches_parametrizations, has_lazy_parameter, modules_of
from ..unsupported import find_unsupported
from ..utils.compiling import uncompiled
from ..utils.devices import is_capturing, move_inputs
from ..utils.subclassing import bound_member
from ..utils.trees import tensors_in
from ..wrapping import without_compiled_wrappers
from .base import Call, Engine, EngineContext
from .gpu_usage import GpuUsage, Idle
from .placement import LocalPlacement
from .single_device import SingleDeviceEngine

_SMALL_BATCH = Idle(
    "the batch has fewer samples than there are GPUs", "use a larger batch, or launch with torchrun"
)


class DataParallelEngine(Engine):
    """Splits each call between the GPUs of this process. The caller sees the one-device result."""

    def __init__(self, context: EngineContext) -> None:
        self.context, self.planner = context, Planner(context.patcher)
        self._placement = LocalPlacement(context.options, context.reporter)
        self._whole = SingleDeviceEngine(context)
        self.usage = GpuUsage(context.reporter, context.options.skip)
        self._may_split = False
        # A split call reads the model's state and writes it back later, so calls must not overlap.
        self._lock = threading.RLock()
        self._has_run_forward = False  # since the latest call of another method began

    def setup(self, model: nn.Module, *, is_copy: bool) -> None:
        if self.context.unsupported is None:
            self.usage.expect(0 if is_copy else len(self._placement.place_at_prepare(model)))
            self._may_split = self._placement.may_split()
            if self._may_split:
                self.usage.watch_for_bypass(model, lambda: self.context.has_had_call)

    def accepts(self, call: Call) -> bool:
        if not call.is_batched or self.context.unsupported is not None:
            return False
        gpus = self._placement.place_for(call)
        idle = self._placement.reason_for_one_gpu(call) if len(gpus) > 1 else None
        self.usage.expect(len(gpus) if idle is None else 1)
        if len(gpus) > 1 and idle is None and is_capturing():
            self.usage.count(1, len(gpus))
            self._warn_of_capture(gpus[0])
        elif len(gpus) > 1 and idle is None:
            call.devices, self._has_run_forward = gpus, False
            return True
        if idle is not None:
            self.usage.count(1, len(gpus), idle)
        return False

    def _warn_of_capture(self, gpu: torch.device) -> None:
        """A graph records one stream and is replayed without Python, so it can hold no replicas."""
        self.context.reporter.advise(
            RUNS_WHOLE.finding(
                "",
                calling_line(),
                problem="A CUDA graph is being captured.",
                action="this call, and so each replay, runs whole on the first GPU.",
                fix=f"launch with torchrun, or say that one GPU is enough with device_ids=[{gpu.index}]",
            )
        )

    def covers_inner_calls(self, call: Call) -> bool:
        return call.is_forward

    def run(self, call: Call) -> Any:
        if call.is_forward:
            return self._run_forward(call)
        result = self._run_whole(call)
        self._count_other_method(call)
        return result

    @uncompiled
    def _run_forward(self, call: Call) -> Any:
        arguments = Arguments.of(call.model, call.args, call.kwargs)
        scatter = Scatter(arguments, self.context.options.split, len(call.devices))
        if unused := scatter.unused_overrides():
            self.context.reporter.note(f"split= names {unused}, which is not in some call's arguments.")
        with self._lock:
            self._has_run_forward = True
            if (idle := self._reason_not_to_split(call, scatter)) is not None:
                return self.run_forward_whole(call, idle)
            with without_compiled_wrappers(call.model) as has_compiled_child:
                while True:
                    with contextlib.suppress(WithheldAttribute):  # the next plan includes the attribute
                        return self._run_by_plan(call, scatter, has_compiled_child)

    def _run_by_plan(self, call: Call, scatter: Scatter, has_compiled_child: bool) -> Any:
        split_call = _SplitCall(self, call, scatter)
        has_compiled_part = has_compiled_child or split_call.located.plan.is_compiled
        if has_compiled_part or call.is_compiled or is_in_compiled_call(call.caller):
            self.context.reporter.add(UNCOMPILED_REPLICAS.finding(action="the replicas run uncompiled."))
        with contextlib.suppress(_BecameUnsupported):
            return self.planner.run(split_call)
        return self.run_forward_whole(call, None)

    def _reason_not_to_split(self, call: Call, scatter: Scatter) -> Idle | None:
        if scatter.batch_size == 0:
            self.context.reporter.note("A call with no tensor to split runs on the first GPU.")
            return Idle(
                "no tensor was found in its arguments", "pass the batch as tensors, or launch with torchrun"
            )
        if len(scatter.sizes) < 2:
            return _SMALL_BATCH
        if caches_parametrizations():  # torch's cache has one entry for the model and all its replicas
            return Idle("parametrize.cached() is on")
        is_lazy = has_lazy_parameter(modules_of(call.model))
        return Idle("a lazy layer has no weights yet") if is_lazy else None

    @uncompiled
    def _count_other_method(self, call: Call) -> None:
        self.context.reporter.note(
            f"{call.method}() runs on the first GPU. Only its calls to forward are split."
        )
        if not self._has_run_forward:
            idle = Idle(
                f"{call.method}() does not call forward", "compute in forward, or launch with torchrun"
            )
            self.usage.count(1, len(call.devices), idle)

    def run_forward_whole(self, call: Call, idle: Idle | None) -> Any:
        """The caller holds the lock. Other threads may go on, unless split calls write the model."""
        self.usage.count(1, len(call.devices), idle)
        if self.planner.has_written:
            return self._run_whole(call)
        self._lock.release()
        try:
            return self._run_whole(call)
        finally:
            self._lock.acquire()

    def _run_whole(self, call: Call) -> Any:
        call.args, call.kwargs = move_inputs((call.args, call.kwargs), call.devices[0])
        return self._whole.run(call)

    def teardown(self) -> None:
        self.usage.stop_watching()

    def is_multi_device(self) -> bool:
        return self._may_split

    def describe(self) -> Layout | None:
        return self.usage.describe()


class _BecameUnsupported(Exception):
    """The model was spread or quantized after `prepare`. No plan is kept, since that may be undone."""


class _SplitCall:
    """One call of forward that has enough samples to be split. The planner drives it."""

    def __init__(self, engine: DataParallelEngine, call: Call, scatter: Scatter) -> None:
        self._engine, self._call, self._scatter = engine, call, scatter
        self._options, self._reporter = engine.context.options, engine.context.reporter
        self._patcher, self._planner = engine.context.patcher, engine.planner
        self._may_try = TRIAL_SPLIT not in self._options.skip
        self.located = self._patcher.locate(call.model, may_withhold=True)
        self.reading = scatter.reading
        self.written_tensors: Container[str] = ALL_PATHS

    def signature(self) -> CallSignature:
        modes = self._call.method, torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")
        return signature_of(self._scatter, self.located, modes, self._planner.written_names)

    def use_reading(self, reading: Reading) -> bool:
        scatter = self._scatter.with_reading(reading)
        if len(scatter.sizes) > 1:
            self._scatter, self.reading = scatter, reading
        return self.reading == reading

    def trial(self) -> SplitPlan:
        call = self._call
        if not self._may_try:
            return Unverified(Basis.UNTRIED)
        if (unsupported := find_unsupported(call.model, call.caller)) is not None:
            self._reporter.add(unsupported.finding())
            raise _BecameUnsupported
        # A trial may follow a call that has run whole, so it starts again by itself.
        while True:
            with self._eager(), contextlib.suppress(WithheldAttribute):
                return run_trial(
                    self._patcher,
                    self.located,
                    call.method,
                    call.devices,
                    self._scatter,
                    self._options.gather,
                    syncs_batch_norm=self._options.sync_batch_norm,
                )
            self.located = self._patcher.locate(call.model, may_withhold=True)

    def adopt(self, plan: SplitPlan) -> SplitPlan:
        return advice.report_and_choose(
            self._reporter, self._call.model, self._scatter, plan, self._options.skip, self._call.devices
        )

    def run_whole(self, plan: RunWhole, recorder: PathRecorder | None) -> Any:
        forward = functools.partial(self._engine.run_forward_whole, self._call, None)
        if recorder is None:
            result = forward()
        else:
            with watching_host_draws() as sites:
                result = recorder.run(forward)
            recorder.finish(sites)
        if plan.is_provisional:
            self.located = self._patcher.locate(self._call.model, may_withhold=True)
        return result

    def run_split(
        self, plan: Verified | Unverified, recorder: PathRecorder | None, *, is_last_try: bool
    ) -> Any:
        if not self.use_reading(plan.reading):
            return self._engine.run_forward_whole(self._call, _SMALL_BATCH)
        call, scatter = self._call, self._scatter
        devices = call.devices[: len(scatter.sizes)]
        draw_plan = (
            plan.draws.with_host_generators() if recorder and isinstance(plan, Verified) else plan.draws
        )
        call_draws = CallDraws(devices[0], {**self.located.generators(), **scatter.generators()}, draw_plan)
        draws = [ReplicaDraws(call_draws, index, device) for index, device in enumerate(devices)]
        modules = modules_of(call.model)
        try:
            with statistics_undone_on_error(modules):
                with distinct_gpu_noise(devices):
                    chunks = self._run_replicas(plan, modules, devices, draws, recorder)
                    self._check_errors(chunks, must_raise=is_last_try and isinstance(plan, Unverified))
                if recorder is not None:
                    recorder.finish(site for each in draws for site in each.host_sites())
                result, writes = self._gather(chunks, plan)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise SplitTooLarge(_full_gpus(error, devices)) from None
        self._planner.apply(writes, call.model)
        call_draws.advance(draws)
        self.written_tensors = written_tensors(writes)
        self._engine.usage.count(len(devices), len(call.devices), _SMALL_BATCH)
        return result

    def _run_replicas(
        self,
        plan: Verified | Unverified,
        modules: list[nn.Module],
        devices: Sequence[torch.device],
        draws: Sequence[ReplicaDraws],
        recorder: PathRecorder | None,
    ) -> list[ChunkResult]:
        """See [Note: Life of a replica]."""
        call, patcher = self._call, self._patcher
        verified = plan if isinstance(plan, Verified) else None
        is_observed = isinstance(plan, Unverified) and not plan.has_run
        if verified and verified.inputs_given_gradients:
            inputs = list(tensors_in((call.args, call.kwargs)))
            for position in verified.inputs_given_gradients:
                inputs[position].requires_grad_()
        written = plan.written_tensors
        written = paths_to_watch(call.model, devices[0]) if written is ALL_PATHS else written
        jobs = []
        barrier = ReplicaBarrier(len(devices)) if self._options.sync_batch_norm else None
        try:
            with making_replicas():
                roots = replicas_of(modules, devices)
                keep_unused_gradients_none(roots[0], len(roots))
                for index, (root, device) in enumerate(zip(roots, devices, strict=True)):
                    role = Attached(index, written, is_observed)
                    replica = patcher.repair(root, device, self.located, role, draws[index].substitutes)
                    args, kwargs = self._scatter.chunk(index, replica)
                    forward = functools.partial(bound_member(root, call.method), *args, **kwargs)
                    forward = functools.partial(recorder.run, forward) if recorder else forward
                    trace = None if verified and not verified.needs_trace else ReductionTrace()
                    modes = [draws[index].active()] if recorder or plan.draws.sources() else []
                    modes = [barrier.synced(index, root), *modes] if barrier else modes
                    job = functools.partial(run_chunk, patcher, replica, forward, trace, modes)
                    job = functools.partial(job, may_suspend_modes=bool(verified) and not recorder)
                    jobs.append(functools.partial(barrier.run, index, job) if barrier else job)
        except (RuntimeError, AssertionError, IndexError) as error:  # torch cannot replicate this model
            if is_out_of_memory(error):
                raise
            return [ChunkResult(devices[0], error=error)]
        with self._eager():
            return in_threads(jobs, devices)

    def _check_errors(self, chunks: list[ChunkResult], must_raise: bool) -> None:
        """A replica's error may come from the split, so it leads to a new trial where it can."""
        errors = [chunk.error for chunk in chunks if chunk.error is not None]
        if not errors:
            return
        full_gpus = tuple(chunk.device.index for chunk in chunks if is_out_of_memory(chunk.error))
        for chunk in chunks:
            chunk.error = None  # its traceback leads back to the chunk
        chunks.clear()
        # After an assert, every replica fails at whatever it does next.
        errors.sort(key=lambda error: (_is_fatal(error), line_of(error) is not None), reverse=True)
        if _is_fatal(errors[0]) or (not full_gpus and (must_raise or not self._may_try)):
            try:
                raise errors[0]
            finally:
                errors.clear()  # this frame is in its traceback
        reason = f"a replica raised {type(errors[0]).__name__}: {errors[0]}"
        fallback = RunWhole(reason, location=line_of(errors[0]))
        for error in errors:
            drop_frames(error)
        raise SplitTooLarge(full_gpus) if full_gpus else SplitFailed(fallback)

    def _gather(
        self, chunks: Sequence[ChunkResult], plan: Verified | Unverified
    ) -> tuple[Any, GatheredWrites]:
        sizes, overrides = self._scatter.sizes, self._options.gather
        try:
            gatherer = (
                RuleGatherer(chunks, sizes, overrides, plan.rules)
                if isinstance(plan, Verified)
                else GuessingGatherer(chunks, sizes, overrides, dim=self._scatter.dim)
            )
            result = gatherer.gather([chunk.result for chunk in chunks], "output")
            writes = gather_writes(gatherer) if self._patcher.keeps_writes else []
        except CannotGather as failure:
            raise SplitFailed(RunWhole(failure.reason, failure.path)) from None
        if unused := gatherer.unused_overrides():
            self._reporter.note(f"gather= names {unused}, which is not in some call's result.")
        if isinstance(gatherer, RuleGatherer):
            result, values = gatherer.with_links((result, [value for _, value in writes]))
            writes = [(write, value) for (write, _), value in zip(writes, values, strict=True)]
        return result, writes

    def _eager(self) -> contextlib.AbstractContextManager[Any]:
        """Compiled functions are bound to the model's own weights, so replicas must run them uncompiled."""
        has_stance = self.located.plan.is_compiled and hasattr(torch.compiler, "set_stance")
        return torch.compiler.set_stance("force_eager") if has_stance else contextlib.nullcontext()


def _is_fatal(error: BaseException) -> bool:
    return not isinstance(error, Exception) or ends_use_of_gpus(error)


def _full_gpus(error: BaseException, devices: Sequence[torch.device]) -> tuple[int, ...]:
    """torch's allocator names the GPU. If the driver raised, a GPU has no room even for a context."""
    named = re.search(r"\bGPU (\d+)", str(error))
    return (int(named[1]),) if named else tuple(device.index for device in devices[1:])
