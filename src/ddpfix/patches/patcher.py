"""Applies the patches to one model: inspects it, and repairs its replicas."""

import functools
import re
import weakref
from collections.abc import Collection, Container
from typing import Any

import torch
from torch import nn

from ..device_guard.policy import GuardPolicy
from ..inspection.graph import ModelGraph
from ..replicas.classes import ReplicaClasses
from ..replicas.plan import CopyPlan
from ..replicas.rebinding import Rebinding
from ..replicas.replica import Replica
from ..replicas.tensor_copies import TensorCopies
from ..reporting import Reporter
from . import PATCHES, lost_state


class Patcher:
    def __init__(self, reporter: Reporter, skip: Collection[str]) -> None:
        self._reporter, self._skip = reporter, skip
        self._patches = [patch for patch in PATCHES if patch.rule.name not in skip]
        self._copies, self._shadows = TensorCopies(), ReplicaClasses()
        self._plan: CopyPlan | None = None
        self.sentry = GuardPolicy(reporter, skip, self._copies)

    @property
    def keeps_state(self) -> bool:
        return lost_state.RULE.name not in self._skip

    @property
    def is_complete(self) -> bool:
        return len(self._patches) == len(PATCHES)

    def inspect(self, model: nn.Module) -> None:
        graph = ModelGraph(model)
        for patch in self._patches:
            for finding in patch.detect(graph):
                self._reporter.add(finding)
        for limit in graph.limits:
            self._reporter.note(f"{limit} What lies beyond is repaired only as a call meets it.")

    def locate(self, model: nn.Module) -> tuple[CopyPlan, list[Any]]:
        """The plan for the model as it is now, and the objects at its nodes."""
        if self._plan is not None and (objects := self._plan.locate(model)) is not None:
            return self._plan, objects
        graph, stale = ModelGraph(model), self._plan
        self._plan = CopyPlan(graph)
        if stale is None or stale.signature != self._plan.signature:
            self.sentry.look_for_strays(graph, "forward", is_replicated=True)
        return self._plan, graph.objects

    def replica(
        self,
        root: nn.Module,
        device: torch.device,
        located: tuple[CopyPlan, list[Any]],
        *,
        slot: int | None,
        written: Container[str] | None = (),
        is_watched: bool = False,
    ) -> Replica:
        """`slot` tells whose copies of constants it may reuse. None, for a throwaway, reuses none."""
        on_probe = functools.partial(self.sentry.on_probe, weakref.ref(root)) if is_watched else None
        return Replica(
            root,
            device,
            *located,
            functools.partial(self._own_copy, slot),
            on_probe,
            written,
            written is None,
        )

    def repair(self, replica: Replica) -> None:
        is_throwaway = replica.written is None
        for patch in PATCHES:
            if patch in self._patches or (is_throwaway and patch is lost_state.PATCH):
                patch.repair(replica)
        Rebinding(replica, self._shadows).run()
        lost_state.watch_modules(replica)

    def note_write(self, path: str, model: nn.Module) -> None:
        """Report a write to the model that the bytecode did not show."""
        if self.sentry.is_new(path) and not path.startswith("argument "):
            graph = ModelGraph(model)
            module = max((name for name, _ in model.named_modules() if path.startswith(name)), key=len)
            names = re.findall(r"[A-Za-z_]\w*", path.removeprefix(module))
            loads = (graph.line_loading(name, module) for name in names)
            line = graph.line_storing(names[-1] if names else "") or next(filter(None, loads), None)
            self._reporter.add(lost_state.finding(module, path, line))

    def close(self) -> None:
        self.sentry.close()
        self._copies.clear()
        self._plan, self._shadows = None, ReplicaClasses()

    def _own_copy(self, slot: int | None, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if slot is None:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        if tensor.grad_fn is None:
            self._copies.keep_copies_of(tensor)
        copy = self._copies.copy(tensor, device, slot)
        if not copy.is_cuda and not copy.requires_grad:  # the guard will be asked for it on each call
            self._copies.keep_copies_of(copy)
        return copy
