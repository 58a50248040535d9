"""Applies the patches to one model: to its replicas, on its rank, and through the device guard."""

import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ..device_guard.blame import calls_into_libraries, handing_frame
from ..device_guard.guard import DeviceGuard, Mismatch, MismatchHandler, running_module
from ..device_guard.policy import GuardPolicy
from ..inspection.graph import ModelGraph
from ..inspection.unread import unread_attributes
from ..replicas.classes import ReplicaClasses
from ..replicas.plan import CopyPlan, LocatedModel
from ..replicas.rebinding import Rebinding
from ..replicas.replica import Attached, Isolated, Replica, making_replicas
from ..replicas.tensor_copies import TensorCopies
from ..replicas.withheld import WithheldAttributes
from ..reporting import Reporter, calling_line
from . import PATCHES
from .lost_state import LostState
from .patch import Patch

_MAX_DYNAMIC_NAMES = 3


class Patcher:
    """The engines' one way to the patches that `skip=` leaves on. It does not keep the model alive."""

    def __init__(self, reporter: Reporter, skip: Collection[str]) -> None:
        self._reporter = reporter
        self._patches = [kind(reporter) for kind in PATCHES if kind.rule.name not in skip]
        self.skips_any = len(self._patches) < len(PATCHES)
        self.keeps_writes = LostState.rule.name not in skip
        self._copies, self._classes = TensorCopies(), ReplicaClasses()
        self._plans: dict[bool, CopyPlan] = {}  # by whether it may withhold attributes
        self._dynamic_names: frozenset[str] = frozenset()  # of those that forward turned out to need
        self._written_paths: set[str] = set()
        self._rank_devices: set[torch.device] = set()
        self._mismatched_lines: set[tuple[object, ...]] = set()
        self.policy = GuardPolicy(functools.partial(_classes_to_guard, self._patches), self._copies)

    def inspect(self, model: nn.Module) -> None:
        """Report the faults that show without a call."""
        graph = ModelGraph(model)
        for patch in self._patches:
            for finding in patch.detect(graph):
                self._reporter.foresee(finding)
        for limit in graph.limits:
            self._reporter.note(f"{limit} What lies beyond is repaired only as a call meets it.")

    def locate(self, model: nn.Module, *, may_withhold: bool = False) -> LocatedModel:
        """The model as it is now. It is inspected again only if its structure has changed.

        `may_withhold` is for a caller that can run the call again. See [Note: Withheld attributes].
        """
        known, names = self._plans.get(may_withhold), self._dynamic_names
        if known is not None and known.dynamic_names is names and (objects := known.locate(model)):
            return LocatedModel(known, objects)
        graph = whole = ModelGraph(model, dynamic_names=names)
        if may_withhold and (unread := unread_attributes(whole)):
            graph = ModelGraph(model, withheld=unread, dynamic_names=names)
        plan = self._plans[may_withhold] = CopyPlan(graph)
        if known is None or known.signature != plan.signature:
            self.policy.inspect(whole, "forward", is_replicated=True)
        return LocatedModel(plan, graph.objects)

    def _on_withheld_use(self, plan: CopyPlan, name: str) -> None:
        # Each name costs an attempt at the call, so a forward that computes many of them gets all the rest.
        if name not in self._dynamic_names:
            rest = plan.withheld.values() if len(self._dynamic_names) >= _MAX_DYNAMIC_NAMES else ()
            self._dynamic_names = self._dynamic_names.union([name], *rest)

    def repair(
        self,
        root: nn.Module,
        device: torch.device,
        source: LocatedModel,
        role: Attached | Isolated,
        substitutes: Mapping[int, Any] | None = None,
    ) -> Replica:
        """Make a bare replica of `source` ready to run. See [Note: Life of a replica].

        `substitutes` has the replica's own arrays and generators, by the id of the model's.
        """
        patches = self._patches
        if isinstance(role, Isolated) and not self.keeps_writes:  # it must never write to the model
            patches = [LostState(self._reporter), *patches]
        withheld = WithheldAttributes(device, functools.partial(self._on_withheld_use, source.plan))
        with making_replicas():
            replica = Replica(root, device, source, role, self._copies, withheld)
            replica.substitutes.update(substitutes or {})
            for patch in patches:
                patch.on_replica(replica)
            Rebinding(replica, self._classes).run()
            replica.start_tracking_writes()
        if isinstance(role, Isolated):
            withheld.watch_until_freed()
        return replica

    def on_write(self, model: nn.Module, path: str) -> None:
        if path not in self._written_paths:
            self._written_paths.add(path)
            for patch in self._patches:
                patch.on_write(model, path)

    def on_rank(self, model: nn.Module, device: torch.device) -> None:
        if device not in self._rank_devices:
            self._rank_devices.add(device)
            for patch in self._patches:
                patch.on_rank(model, device)

    def guard(
        self, root: nn.Module, device: torch.device, substitutes: Mapping[int, Any], *, owns_one_gpu: bool
    ) -> DeviceGuard:
        """For one call of the model, or of the replica `root`."""
        handler = self.mismatch_handler(root)
        return DeviceGuard(device, self._copies, handler, substitutes, owns_one_gpu=owns_one_gpu)

    def mismatch_handler(self, root: nn.Module) -> MismatchHandler:
        # Checkpoints keep the guard until backward, and must not keep the replica through it.
        return functools.partial(self._on_mismatch, weakref.ref(root))

    def _on_mismatch(self, root: "weakref.ref[nn.Module]", mismatch: Mismatch) -> bool:
        patch = next((each for each in self._patches if mismatch.cause in each.repairs), None)
        if patch is None:
            return False
        self.policy.note_mismatch(mismatch.stack)
        line, stack = calling_line(), mismatch.stack
        place = (patch, line, *(caller.location for caller, _ in calls_into_libraries(stack)))
        if place not in self._mismatched_lines:
            self._mismatched_lines.add(place)
            # A line outside the model, in the function given as `example=`, is not the model's fault.
            if (module := running_module(root(), stack)) is not None:
                if (handing := handing_frame(stack, mismatch.is_stray)) is not None:
                    module, line = running_module(root(), stack, handing) or "", handing.location
                patch.on_mismatch(mismatch, module, line)
        return True

    def teardown(self) -> None:
        for patch in self._patches:
            patch.teardown()
        self._copies.clear()
        self._plans, self._classes = {}, ReplicaClasses()


def _classes_to_guard(patches: list[Patch], graph: ModelGraph, is_replicated: bool) -> set[str]:
    return {name for patch in patches for name in patch.classes_to_guard(graph, is_replicated)}
