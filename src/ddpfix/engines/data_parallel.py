"""ddpfix's own DataParallel: try each new kind of call once, then split it or run it whole."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..batch import advice
from ..batch.chunk import (
    ChunkResult,
    in_threads,
    in_turn,
    keep_unused_gradients_none,
    making_replicas,
    run_replica,
)
from ..batch.gather.gatherer import Gatherer
from ..batch.gather.guessed import GuessingGatherer
from ..batch.gather.learned import RuleGatherer
from ..batch.gather.ops import CannotGather
from ..batch.gather.reductions import ReductionTrace
from ..batch.gather.writes import gather_writes
from ..batch.plan import CallSignature, Decision, Decisions
from ..batch.rules import TRIAL_SPLIT, UNCOMPILED_REPLICAS
from ..batch.scatter import Arguments, Scatter, positional_names
from ..batch.trial.hazards import caller_asks_for_gradients
from ..batch.trial.trial import Trial
from ..options import Options
from ..patches.patcher import Patcher
from ..replicas.building import replicas_of
from ..replicas.plan import CopyPlan
from ..replicas.writes import Special
from ..reporting import Reporter
from ..reporting.locations import line_of, stack
from ..torch_private.modules import caches_parametrizations, is_lazy, runs_compiled_call
from ..unsupported import find_unsupported
from ..utils.compiling import uncompiled
from ..utils.trees import tensors_in
from ..wrapping import without_compiled_wrappers

_MAX_RETRIES = 20
_UNTRIED = Decision(splits=True)


class ParallelEngine:
    def __init__(self, options: Options, reporter: Reporter, patcher: Patcher) -> None:
        self.options, self.reporter, self.patcher = options, reporter, patcher
        self.decisions = Decisions()

    @uncompiled
    def call(
        self,
        model: nn.Module,
        entry: str,
        run_whole: Callable[..., Any],
        devices: Sequence[torch.device],
        is_compiled: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        split = Scatter(
            Arguments(args, kwargs, positional_names(model.forward)), self.options.split, len(devices)
        )
        if split.batch == 0:
            self.reporter.note("A call with no tensor to split runs on the first GPU.")
        # torch's cache of parametrized weights has one entry for the model and all its replicas.
        if len(split.sizes) < 2 or caches_parametrizations() or any(map(is_lazy, model.parameters())):
            return run_whole(*args, **kwargs)
        with without_compiled_wrappers(model) as has_compiled_child:
            located = self.patcher.locate(model)
            if (
                is_compiled
                or has_compiled_child
                or located[0].is_compiled
                or any(map(runs_compiled_call, stack()))
            ):
                self.reporter.add(UNCOMPILED_REPLICAS.finding(action="the replicas run uncompiled."))
            call = _SplitCall(self, located, entry, split, devices)
            return call.run(functools.partial(run_whole, *args, **kwargs))


class _Failed(Exception):
    """The split call did not work out, and has changed nothing."""


class _SplitCall:
    def __init__(
        self,
        engine: ParallelEngine,
        located: tuple[CopyPlan, list[Any]],
        entry: str,
        split: Scatter,
        devices: Sequence[torch.device],
    ) -> None:
        self._options, self._reporter, self._patcher = engine.options, engine.reporter, engine.patcher
        self._decisions, self._located, self._entry = engine.decisions, located, entry
        self._split, self._devices = split, devices
        self._model: nn.Module = located[1][0]

    def run(self, run_whole: Callable[[], Any]) -> Any:
        signature = self._situation()
        decision = self._decisions.get(signature)
        if decision is None and (TRIAL_SPLIT in self._options.skip or not self._split.is_guess):
            decision = _UNTRIED
        if decision is not None and not decision.splits:
            return run_whole()
        last, has_failed = decision, False
        if decision is not None and not self._decisions.is_due_for_a_trial(signature, decision):
            with contextlib.suppress(_Failed):
                return self._run_split(decision, signature)
            has_failed = True  # it took a path which the last trial did not
        if (unsupported := find_unsupported(self._model)) is not None:
            self._reporter.add(unsupported.finding())
            return run_whole()
        decision = self._trial()
        if last is not None and not has_failed and decision.splits and decision.rules is None:
            decision = last  # a trial that does not fit any more takes nothing back
        if decision.may_settle and (decision.reason or not decision.splits):
            return self._run_whole_and_try_again(run_whole)
        if has_failed and self._decisions.count_retry(signature) > _MAX_RETRIES:
            decision = Decision(False, reason="its results keep changing their form from call to call")
        if (decision := self._settle(signature, decision)).splits:
            try:
                return self._run_split(decision, signature, is_last_try=True)
            except _Failed as failure:
                self._settle(signature, failure.args[0], is_final=True)
        return run_whole()

    def _situation(self) -> CallSignature:
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cuda"), caller_asks_for_gradients()
        return self._decisions.signature(self._entry, self._split, self._located, modes)

    def _trial(self) -> Decision:
        with self._uncompiled():
            gather = self._options.gather
            return Trial(
                self._patcher, self._located, self._entry, self._devices, gather, self._split
            ).decide()

    def _run_whole_and_try_again(self, run_whole: Callable[[], Any]) -> Any:
        """A layer that initialises itself from the first batch sees all of it."""
        result = run_whole()
        self._located = self._patcher.locate(self._model)
        self._settle(self._situation(), self._trial())
        return result

    def _settle(self, signature: CallSignature, decision: Decision, is_final: bool = False) -> Decision:
        if not self._split.is_guess and not is_final and decision.rules is None:
            decision = Decision(True, reason="the user's")
        else:
            advice.publish(self._reporter, self._model, self._split, decision)
        if not (decision.splits and decision.may_settle and not decision.reason):
            self._decisions.remember(signature, decision)
        return decision

    def _run_split(self, decision: Decision, signature: CallSignature, is_last_try: bool = False) -> Any:
        try:
            outcomes = self._run_replicas(decision)
        except (
            RuntimeError,
            AssertionError,
            IndexError,
        ) as refusal:  # torch's, of a model that it cannot replicate
            outcomes = [ChunkResult(self._devices[0], error=refusal)]
        error = next((each.error for each in outcomes if each.error is not None), None)
        if error is not None:
            outcomes.clear()
            if self._must_raise(error) or (is_last_try and decision.rules is None):
                try:
                    raise error
                finally:
                    del error  # this frame is in its traceback
            reason = f"a replica raised {type(error).__name__}: {error}"
            raise _Failed(Decision(False, reason=reason, location=line_of(error)))
        try:
            gatherer = self._joiner(outcomes, decision)
            result = gatherer.join([each.result for each in outcomes], "output")
            writes = gather_writes(gatherer) if self._patcher.keeps_state else []
        except CannotGather as failure:
            raise _Failed(Decision(False, reason=failure.reason, path=failure.path)) from None
        if unused := gatherer.unused_overrides():
            self._reporter.note(f"gather= names {unused}, which is not in some call's result.")
        for write, value in writes:
            write.apply(value)
            self._patcher.note_write(write.path, self._model)
            self._decisions.note_write(write)
        if decision.rules is None and not isinstance(decision.written, set):
            written = {write.path for write, _ in writes if write.key is Special.VALUES}
            self._decisions.remember(signature, replace(decision, written=written))
        return result

    def _must_raise(self, error: BaseException) -> bool:
        is_fatal = not isinstance(error, Exception) or isinstance(error, torch.cuda.OutOfMemoryError)
        return is_fatal or TRIAL_SPLIT in self._options.skip

    def _joiner(self, outcomes: list[ChunkResult], decision: Decision) -> Gatherer:
        sizes, gather = self._split.sizes, self._options.gather
        if decision.rules is not None:
            return RuleGatherer(outcomes, sizes, gather, decision.rules)
        can_try = not decision.reason and TRIAL_SPLIT not in self._options.skip
        return GuessingGatherer(
            outcomes, sizes, gather, dim=next(iter(self._split.divided.values())), only_if_sure=can_try
        )

    def _run_replicas(self, decision: Decision) -> list[ChunkResult]:
        patcher, devices = self._patcher, self._devices[: len(self._split.sizes)]
        is_watched = not isinstance(decision.written, set)  # no trial and no call has shown what it does
        is_guarded = is_watched or patcher.sentry.needs_guard(self._model, "forward", is_replicated=True)
        jobs, inputs = [], list(tensors_in(self._split.call[:2])) if decision.inputs_given_gradients else []
        for position in decision.inputs_given_gradients:
            inputs[position].requires_grad_()
        with making_replicas():
            roots = replicas_of(self._model, devices)
            keep_unused_gradients_none(roots[0], len(roots))
            for index, (root, device) in enumerate(zip(roots, devices, strict=True)):
                replica = patcher.replica(
                    root, device, self._located, slot=index, written=decision.written, is_watched=is_watched
                )
                patcher.repair(replica)
                args, kwargs = self._split.chunk(index, replica)
                guard = patcher.sentry.guard(root, device, replica, owns_one_gpu=True) if is_guarded else None
                forward = functools.partial(getattr(root, self._entry), *args, **kwargs)
                trace = ReductionTrace() if decision.is_traced else None
                quiet = patcher.sentry.unguarded_parts(root) if decision.rules and (guard or trace) else []
                jobs.append(functools.partial(run_replica, replica, forward, guard, trace, quiet=quiet))
        with self._uncompiled():
            return in_turn(jobs, devices) if decision.shares_a_coin else in_threads(jobs, devices)

    def _uncompiled(self) -> Any:
        has_stance = self._located[0].is_compiled and hasattr(torch.compiler, "set_stance")
        return torch.compiler.set_stance("force_eager") if has_stance else contextlib.nullcontext()
