"""Decides how each call runs: by a cached plan, or else after a trial.

1. `Planner.run` finds the cache entry for the call's signature.
2. If the signature does not settle the kind of call, `_run_tentatively` runs it by a similar call's plan and
   records its code path. Where the path belongs to another kind, the results are dropped.
3. `_run` handles a call of known kind. It uses the entry's plan, and runs a trial if there is none, if one
   is due, or if the split fails.
4. A split that runs out of memory, which another process may be using, runs whole.

Dropping results and running again is safe, since nothing is written until the results are gathered.
"""

import contextlib
from collections.abc import Container, Hashable
from dataclasses import replace
from typing import Any, Protocol

from torch import nn

from ..patches.patcher import Patcher
from ..reporting import debug
from .code_path import CodePath, PathRecorder
from .gather.writes import GatheredWrites
from .plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from .plan_cache import CacheEntry, PlanCache
from .scatter import Reading
from .signature import CallSignature

_MAX_RETRIES = 20
_MAX_STRUCTURES = 512


class SplitFailed(Exception):
    """A split call raised or could not be gathered. It has changed nothing, so it can run again."""

    def __init__(self, fallback: RunWhole) -> None:
        super().__init__(fallback.reason)
        self.fallback = fallback


class SplitTooLarge(Exception):
    """A split call ran out of memory. It has changed nothing, and its tensors are freed with this error."""

    def __init__(self, full_gpus: tuple[int, ...]) -> None:
        super().__init__(full_gpus)
        self.full_gpus = full_gpus


class PlannedCall(Protocol):
    """One call, as the planner needs it from an engine."""

    reading: Reading
    written_tensors: Container[str]  # after `run_split`: the paths of the tensors that were written in place

    def signature(self) -> CallSignature: ...

    def use_reading(self, reading: Reading) -> bool:
        """Find the batch in another way. False, with no change, if that gives fewer than two chunks."""

    def trial(self) -> SplitPlan: ...

    def adopt(self, plan: SplitPlan) -> SplitPlan:
        """Report a new plan, and return the one to keep."""

    def run_split(
        self, plan: Verified | Unverified, recorder: PathRecorder | None, *, is_last_try: bool
    ) -> Any:
        """Raises `SplitFailed` or `SplitTooLarge`."""

    def run_whole(self, plan: RunWhole, recorder: PathRecorder | None) -> Any: ...


class _OtherKind(Exception):
    """A call that ran by a similar call's plan took another kind's code path, or is due for a trial."""


class Planner:
    """Keeps the plans of one model under one engine. Its size is bounded."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._caches: dict[Hashable, PlanCache] = {}
        self.written_names: set[str] = set()  # of the attributes that forward has written
        self.has_written = False

    def run(self, call: PlannedCall) -> Any:
        try:
            return self._run_by_plan(call)
        except SplitTooLarge as failure:
            plan = RunWhole("a GPU has too little free memory", full_gpus=failure.full_gpus)
        # If this does not fit either, nothing is kept: the script may try again with a smaller batch.
        result = call.run_whole(plan, None)
        self._adopt(call, self._entry_for(call), plan)
        return result

    def _run_by_plan(self, call: PlannedCall) -> Any:
        signature = call.signature()
        cache = self._cache_for(signature)
        exact = cache.exact(signature)
        entry = exact or cache.nearest(signature)
        plan = entry.plan
        reading = Reading() if plan is None or isinstance(plan, RunWhole) else plan.reading
        if call.reading == Reading() and reading != Reading() and call.use_reading(reading):
            return self._run_by_plan(call)  # the chunk sizes, and so the signature, depend on the reading
        if exact is not None and not cache.branches_on_values:
            return self._run(call, exact)
        if plan is not None:
            with contextlib.suppress(_OtherKind):
                return self._run_tentatively(call, cache, signature, entry, plan)
        return self._run(call, cache.exact(signature) or cache.new_entry(signature))

    def _run(self, call: PlannedCall, entry: CacheEntry) -> Any:
        """Run a call that is known to be of this entry's kind."""
        cached, has_failed = entry.plan, False
        entry.calls += 1
        if isinstance(cached, RunWhole):
            return call.run_whole(cached, _first_recorder(entry))
        if cached is not None and not _is_due_for_a_trial(cached, entry.calls):
            with contextlib.suppress(SplitFailed):
                return self._run_split(call, entry, cached, _first_recorder(entry), is_last_try=False)
            has_failed = True  # forward took a branch that the last trial did not

        plan = self._trial(call)
        if cached is not None and not has_failed and isinstance(plan, Unverified):
            plan = cached  # a repeated trial that cannot tell does not overrule the earlier one
        if not isinstance(plan, Verified) and plan.is_provisional:
            # A layer that initialises itself from the first batch has to see all of it.
            result = call.run_whole(RunWhole(plan.reason, is_provisional=True), None)
            self._adopt(call, self._entry_for(call), self._trial(call))
            return result
        entry.retries += has_failed
        if has_failed and entry.retries > _MAX_RETRIES:
            plan = RunWhole("its results keep changing their form from call to call")

        entry, plan = self._adopt(call, entry, plan)
        if not isinstance(plan, RunWhole):
            try:
                return self._run_split(
                    call, entry, plan, _recorder_after_trial(entry, plan), is_last_try=True
                )
            except SplitFailed as failure:
                plan = failure.fallback
            self._adopt(call, entry, plan)
        return call.run_whole(plan, _first_recorder(entry))

    def _run_tentatively(
        self,
        call: PlannedCall,
        cache: PlanCache,
        signature: CallSignature,
        entry: CacheEntry,
        plan: SplitPlan,
    ) -> Any:
        """Run a call of unknown kind by a similar call's plan. Raises `_OtherKind` if that will not do."""
        if isinstance(plan, RunWhole):  # it is right for any call, so the path matters only to later ones
            return call.run_whole(
                plan, PathRecorder(lambda path: cache.assign_by_path(signature, path, entry))
            )

        def check(path: CodePath) -> None:
            is_same_kind = cache.assign_by_path(signature, path, entry) is entry
            if not is_same_kind or _is_due_for_a_trial(plan, entry.calls + 1):
                raise _OtherKind
            entry.calls += 1

        with contextlib.suppress(SplitFailed):
            return self._run_split(call, entry, plan, PathRecorder(check, entry.paths), is_last_try=False)
        raise _OtherKind

    @staticmethod
    def _run_split(
        call: PlannedCall,
        entry: CacheEntry,
        plan: Verified | Unverified,
        recorder: PathRecorder | None,
        *,
        is_last_try: bool,
    ) -> Any:
        result = call.run_split(plan, recorder, is_last_try=is_last_try)
        if isinstance(plan, Unverified) and not plan.has_run and entry.plan is plan:
            entry.plan = replace(
                plan, has_run=True, is_provisional=False, written_tensors=call.written_tensors
            )
        return result

    def apply(self, writes: GatheredWrites, model: nn.Module) -> None:
        """Write to the model what its replicas wrote."""
        for write, value in writes:
            self.has_written = True
            write.apply(value)
            if not write.is_shared_setting:
                self._patcher.on_write(model, write.path)
            if isinstance(write.key, str):
                self.written_names.add(write.key)

    @staticmethod
    def _trial(call: PlannedCall) -> SplitPlan:
        plan = call.trial()
        if debug.is_on:
            debug.log(f"trial: {_verdict(plan)}")
        return plan

    def _adopt(self, call: PlannedCall, entry: CacheEntry, plan: SplitPlan) -> tuple[CacheEntry, SplitPlan]:
        """Report and keep a new plan. Returns the entry that later calls of this kind will end up at."""
        if not isinstance(plan, RunWhole) and plan.reading != call.reading:
            entry.plan = plan
            call.use_reading(plan.reading)
            entry = self._entry_for(call)
        plan = call.adopt(plan)
        if isinstance(plan, Verified) and plan.branches_on_values:
            self._cache_for(entry.signature).branches_on_values = True
            entry.paths = {plan.code_path}
        if not (isinstance(plan, Unverified) and plan.basis is Basis.FORWARD_RAISES):
            entry.plan = plan
        return entry, plan

    def _entry_for(self, call: PlannedCall) -> CacheEntry:
        signature = call.signature()
        cache = self._cache_for(signature)
        entry = cache.exact(signature) or cache.new_entry(signature)
        entry.calls = max(entry.calls, 1)
        return entry

    def _cache_for(self, signature: CallSignature) -> PlanCache:
        cache = self._caches.get(signature.structure)
        if cache is None:
            if len(self._caches) >= _MAX_STRUCTURES:
                self._caches.clear()
            cache = self._caches[signature.structure] = PlanCache()
        return cache


def _first_recorder(entry: CacheEntry) -> PathRecorder | None:
    """Recording costs time on each operation, so an entry's own calls record only its first path."""
    return None if entry.paths else PathRecorder(entry.paths.add)


def _recorder_after_trial(entry: CacheEntry, plan: Verified | Unverified) -> PathRecorder | None:
    """Where values choose the branches, the call has to take the ones that its trial has just checked."""
    if not (isinstance(plan, Verified) and plan.branches_on_values):
        return _first_recorder(entry)

    def check(path: CodePath) -> None:
        if path != plan.code_path:
            entry.paths = {path}
            raise SplitFailed(RunWhole("forward takes a branch that its trial did not reach"))

    return PathRecorder(check, [plan.code_path])


def _is_due_for_a_trial(plan: SplitPlan, calls: int) -> bool:
    """A branch may open later, and a gather rule may have fitted its first batch by chance."""
    is_power_of_two = calls & (calls - 1) == 0
    if not isinstance(plan, Verified) or not is_power_of_two:
        return False
    is_power_of_four = calls.bit_length() % 2 == 1
    return plan.rules.may_be_chance or (calls >= 16 and is_power_of_four)


def _verdict(plan: SplitPlan) -> str:
    if isinstance(plan, Verified):
        return "the split gives the one-device result"
    if isinstance(plan, RunWhole):
        return f"run whole, since {plan.reason}" + f" ({plan.path})" * bool(plan.path)
    return f"split unverified ({plan.basis.name.lower()}) {plan.reason}"
