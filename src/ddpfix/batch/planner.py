"""The one loop that decides how a call runs: use the cached plan, else run a trial, and retry on failure."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn

from ..patches.patcher import Patcher
from ..reporting import debug
from .gather.writes import GatheredWrites
from .plan import Basis, RunWhole, SplitPlan, Unverified, Verified
from .signature import CallSignature

_MAX_RETRIES = 20
_MAX_VALUES = 8
_MAX_STRUCTURES = 512


class SplitFailed(Exception):
    """A split call raised or could not be gathered. It has changed nothing, so it can run again."""

    def __init__(self, fallback: RunWhole) -> None:
        super().__init__(fallback.reason)
        self.fallback = fallback


class PlannedCall(Protocol):
    """One call, as the planner needs it from an engine."""

    def signature(self) -> CallSignature: ...

    def default_plan(self) -> SplitPlan | None:
        """The plan for a new kind of call that needs no trial."""

    def trial(self) -> SplitPlan: ...

    def adopt(self, plan: SplitPlan, *, is_final: bool) -> SplitPlan:
        """Report a new plan, and return the one to keep. `is_final`: the split has failed even so."""

    def run_split(self, plan: Verified | Unverified, *, is_last_try: bool) -> Any:
        """Raises `SplitFailed`."""

    def run_whole(self, plan: RunWhole) -> Any: ...


@dataclass
class _Kind:
    """The plans for one structure of call, by its values, with the most recent last."""

    plans: dict[Hashable, SplitPlan] = field(default_factory=dict)
    calls: int = 1
    retries: int = 0


class Planner:
    """Keeps the plans of one model under one engine. Its size is bounded."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher = patcher
        self._kinds: dict[Hashable, _Kind] = {}
        self.written_names: set[str] = set()  # of the attributes that forward has written

    def run(self, call: PlannedCall) -> Any:
        signature = call.signature()
        kind = self._kind_of(signature)
        cached = _cached_plan(kind, signature) or call.default_plan()
        if isinstance(cached, RunWhole):
            return call.run_whole(cached)
        has_failed = False
        if cached is not None and not _is_due_for_a_trial(kind, cached):
            with contextlib.suppress(SplitFailed):
                return call.run_split(cached, is_last_try=False)
            has_failed = True  # forward took a branch that the last trial did not

        plan = call.trial()
        if debug.is_on:
            debug.log(f"trial{' after a failed split' * has_failed}: {_verdict(plan)}")
        if cached is not None and not has_failed and isinstance(plan, Unverified):
            plan = cached  # a repeated trial that cannot tell does not overrule the earlier one
        if not isinstance(plan, Verified) and plan.is_provisional:
            # A layer that initialises itself from the first batch has to see all of it.
            result = call.run_whole(RunWhole(plan.reason, is_provisional=True))
            self._adopt(call, call.signature(), call.trial())
            return result
        kind.retries += has_failed
        if has_failed and kind.retries > _MAX_RETRIES:
            plan = RunWhole("its results keep changing their form from call to call")

        plan = self._adopt(call, signature, plan)
        if isinstance(plan, RunWhole):
            return call.run_whole(plan)
        try:
            return call.run_split(plan, is_last_try=True)
        except SplitFailed as failure:
            fallback = failure.fallback
        self._adopt(call, signature, fallback, is_final=True)
        return call.run_whole(fallback)

    def apply(self, writes: GatheredWrites, model: nn.Module) -> None:
        """Write to the model what its replicas wrote."""
        for write, value in writes:
            write.apply(value)
            self._patcher.on_write(model, write.path)
            if isinstance(write.key, str):
                self.written_names.add(write.key)

    def remember(self, signature: CallSignature, plan: SplitPlan) -> None:
        plans = self._kind_of(signature).plans
        plans.pop(signature.values, None)
        plans[signature.values] = plan
        if len(plans) > _MAX_VALUES:
            del plans[next(iter(plans))]

    def _adopt(
        self, call: PlannedCall, signature: CallSignature, plan: SplitPlan, is_final: bool = False
    ) -> SplitPlan:
        plan = call.adopt(plan, is_final=is_final)
        if not (isinstance(plan, Unverified) and plan.basis is Basis.FORWARD_RAISES):
            self.remember(signature, plan)
        return plan

    def _kind_of(self, signature: CallSignature) -> _Kind:
        kind = self._kinds.get(signature.structure)
        if kind is None:
            if len(self._kinds) >= _MAX_STRUCTURES:
                self._kinds.clear()
            kind = self._kinds[signature.structure] = _Kind()
        return kind


def _cached_plan(kind: _Kind, signature: CallSignature) -> SplitPlan | None:
    """The first few values each get a trial. Later ones take the most cautious plan so far."""
    if signature.values in kind.plans or len(kind.plans) < _MAX_VALUES:
        return kind.plans.get(signature.values)
    return min(reversed(kind.plans.values()), key=lambda plan: not isinstance(plan, RunWhole))


def _is_due_for_a_trial(kind: _Kind, plan: SplitPlan) -> bool:
    """Counts a call. A branch may open later, and a gather rule may have fitted its first batch by chance."""
    kind.calls += 1
    is_power_of_two = kind.calls & (kind.calls - 1) == 0
    if not isinstance(plan, Verified) or not is_power_of_two:
        return False
    is_power_of_four = kind.calls.bit_length() % 2 == 1
    return plan.rules.may_be_chance or (kind.calls >= 16 and is_power_of_four)


def _verdict(plan: SplitPlan) -> str:
    if isinstance(plan, Verified):
        return "the split gives the one-device result"
    if isinstance(plan, RunWhole):
        return f"run whole, since {plan.reason}" + f" ({plan.path})" * bool(plan.path)
    return f"split unverified ({plan.basis.name.lower()}) {plan.reason}"
