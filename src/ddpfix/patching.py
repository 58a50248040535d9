"""Applies the patches to one model: inspects it, repairs its replicas and guards its calls."""

import functools
import re
import weakref
from collections.abc import Callable, Collection, Container
from typing import Any

import torch
from torch import nn

from .guarding.guard import Guard
from .inspection.kinds import Kind
from .inspection.survey import Survey
from .patches import PATCHES, captured_submodule, dtype_probe, lost_state, stray_tensor, unregistered_module
from .replicas.plan import Plan
from .replicas.rebinding import Rebinding
from .replicas.replica import Replica
from .replicas.shadows import Shadows
from .replicas.tensor_copies import TensorCopies
from .reporting import Journal, Location, calling_line
from .reporting.locations import is_plumbing, stack
from .torch_private.modules import CALL
from .trees import tensors_in


class Patcher:
    def __init__(self, journal: Journal, skip: Collection[str]) -> None:
        self._journal, self._skip = journal, skip
        self._patches = [patch for patch in PATCHES if patch.rule.name not in skip]
        self._copies, self._shadows = TensorCopies(), Shadows()
        self._plan: Plan | None = None
        self._reported: set[object] = set()
        self._suspects: dict[tuple[str, bool], bool] = {}
        self._has_met_a_stray = False
        self._hooks: list[Any] = []

    @property
    def keeps_state(self) -> bool:
        return lost_state.RULE.name not in self._skip

    @property
    def is_complete(self) -> bool:
        return len(self._patches) == len(PATCHES)

    def inspect(self, model: nn.Module) -> Survey:
        survey = Survey(model)
        for patch in self._patches:
            for finding in patch.detect(survey):
                self._journal.add(finding)
        for limit in survey.limits:
            self._journal.note(f"{limit} What lies beyond is repaired only as a call meets it.")
        return survey

    def locate(self, model: nn.Module) -> tuple[Plan, list[Any]]:
        """The plan for the model as it is now, and the objects at its nodes."""
        if self._plan is not None and (objects := self._plan.locate(model)) is not None:
            return self._plan, objects
        survey, stale = Survey(model), self._plan
        self._plan = Plan(survey)
        if stale is None or stale.signature != self._plan.signature:
            self._suspects["forward", True] = stray_tensor.is_suspect(survey, is_replicated=True)
        return self._plan, survey.objects

    def replica(
        self,
        root: nn.Module,
        device: torch.device,
        located: tuple[Plan, list[Any]],
        *,
        slot: int | None,
        written: Container[str] | None = (),
        is_watched: bool = False,
    ) -> Replica:
        """`slot` tells whose copies of constants it may reuse. None, for a throwaway, reuses none."""
        on_probe = functools.partial(self._on_probe, weakref.ref(root)) if is_watched else None
        return Replica(root, device, *located, functools.partial(self._own_copy, slot), on_probe, written)

    def repair(self, replica: Replica) -> None:
        is_throwaway = replica.written is None
        for patch in PATCHES:
            if patch in self._patches or (is_throwaway and patch is lost_state.PATCH):
                patch.repair(replica)
        Rebinding(replica, self._shadows).run()
        lost_state.watch_modules(replica)

    def needs_guard(self, model: nn.Module, entry: str, *, is_replicated: bool) -> bool:
        if self._has_met_a_stray:
            return True
        if (entry, is_replicated) not in self._suspects:
            survey = Survey(model, entry)
            self._suspects[entry, is_replicated] = stray_tensor.is_suspect(
                survey, is_replicated=is_replicated
            )
            for index in survey.used_holders(Kind.TENSOR):
                self._copies.keep_copies_of(survey.objects[index])
        return self._suspects[entry, is_replicated]

    def should_watch(self, model: nn.Module, entry: str, arguments: Any) -> bool:
        """For a call on the model itself. The first of each kind may show strays that bytecode does not."""
        kind = entry, model.training, any(not each.is_cuda and each.dim() for each in tensors_in(arguments))
        is_first = self._is_new(kind, None)
        return self.needs_guard(model, entry, is_replicated=False) or is_first

    def guard(
        self, root: nn.Module, device: torch.device, replica: Replica | None, *, owns_one_gpu: bool
    ) -> Guard:
        copies = replica.copies if replica and captured_submodule.RULE.name not in self._skip else {}
        witness = self.witness(device, root, copies)
        return Guard(device, self._copies, witness, copies, owns_one_gpu=owns_one_gpu)

    def note_write(self, path: str, model: nn.Module) -> None:
        """Report a write to the model that the bytecode did not show."""
        if self._is_new(path, None) and not path.startswith("argument "):
            survey = Survey(model)
            module = max((name for name, _ in model.named_modules() if path.startswith(name)), key=len)
            names = re.findall(r"[A-Za-z_]\w*", path.removeprefix(module))
            lines = (survey.line_storing(name) or survey.line_loading(name, module) for name in names)
            line = next(filter(None, lines), None)
            self._journal.add(lost_state.finding(module, path, line))

    def settle_on_rank(self, model: nn.Module, device: torch.device) -> None:
        """Under DDP nothing is replicated, so unregistered modules move to the rank's GPU for good."""
        if unregistered_module.RULE.name in self._skip or not self._is_new(device, None):
            return
        survey = Survey(model)
        for index in unregistered_module.outermost(survey):
            module, finding = survey.objects[index], unregistered_module.not_exchanged(survey.label(index))
            if device.type == "cuda" and all(each.is_cuda for each in module.parameters()):
                with torch.inference_mode(False):
                    module.to(device)
            for parameter in module.parameters():
                if parameter.requires_grad and id(parameter) not in survey.tensor_paths:
                    warn = functools.partial(lambda found, _: self._journal.add(found), finding)
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(warn))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._copies.clear()
        self._plan, self._shadows = None, Shadows()

    def _own_copy(self, slot: int | None, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if slot is None:
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        if tensor.grad_fn is None:
            self._copies.keep_copies_of(tensor)
        copy = self._copies.copy(tensor, device, slot)
        if not copy.is_cuda and not copy.requires_grad:  # the guard will be asked for it on each call
            self._copies.keep_copies_of(copy)
        return copy

    def _on_probe(self, root_now: Callable[[], nn.Module | None], path: str) -> None:
        key, root = (dtype_probe.RULE, calling_line()), root_now()
        if key not in self._reported and root is not None and running_module(root) is not None:
            self._reported.add(key)
            self._journal.add(dtype_probe.finding(root, path, key[1]))

    def _is_new(self, rule: object, line: Location | None) -> bool:
        is_new = (rule, line) not in self._reported
        self._reported.add((rule, line))
        return is_new

    def witness(self, target: torch.device, root: nn.Module, copies: Collection[int]) -> Callable[..., bool]:
        # Checkpoints keep the guard until backward, and must not keep the replica through it.
        root_now = weakref.ref(root)

        def witness(stray: Any, device: torch.device) -> bool:
            is_captured = id(stray) in copies
            rule = captured_submodule.RULE if is_captured else stray_tensor.RULE
            if rule.name in self._skip:
                return False
            self._has_met_a_stray = True
            line = calling_line()
            # An example's own lines, outside the model, may say what they like.
            if self._is_new(rule, line) and (module := running_module(root_now())) is not None:
                if is_captured:
                    self._journal.add(captured_submodule.finding(module, line))
                elif device == target:
                    self._journal.add(stray_tensor.needed_on_the_cpu(module, line))
                else:
                    self._journal.add(stray_tensor.finding(module, line, device, stray is device))
            return True

        return witness


def running_module(root: nn.Module | None) -> str | None:
    """The path of the innermost module that is running. None outside the model."""
    paths = {id(module): path for path, module in root.named_modules()} if root is not None else {}
    found = None
    for frame in stack():
        code = frame.f_code
        if code.co_argcount and (path := paths.get(id(frame.f_locals.get(code.co_varnames[0])))) is not None:
            if not is_plumbing(code.co_filename) and code.co_varnames[0] == "self":
                return path
            if found is None and code.co_name == CALL:  # a layer of torch's, or a hook
                found = path
    return found
