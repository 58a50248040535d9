"""Decides which calls and modules need the guard, and reports what only a running call shows."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable
from itertools import islice
from typing import Any

import torch
from torch import nn

from ..inspection.graph import ModelGraph
from ..inspection.kinds import Kind, is_torch_or_stdlib_class
from ..patches import captured_submodule, dtype_probe, stray_tensor, unregistered_module
from ..replicas.replica import Replica
from ..replicas.tensor_copies import TensorCopies
from ..reporting import Reporter, calling_line
from ..reporting.locations import is_torch_or_stdlib, stack
from ..torch_private.modules import CALL
from ..utils.trees import tensors_in
from .guard import DeviceGuard, Witness
from .suspension import unguarded_parts


class GuardPolicy:
    def __init__(self, reporter: Reporter, skip: Collection[str], copies: TensorCopies) -> None:
        self._reporter, self._skip, self._copies = reporter, skip, copies
        self._seen: set[Hashable] = set()
        self._suspects: dict[Hashable, set[str]] = {}
        self._has_met_a_stray = False
        self._busy: set[str] = set()  # the classes of module in which a mode has work to do
        self._quiet: list[str] | None = None
        self._hooks: list[Any] = []

    def is_new(self, key: Hashable) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def look_for_strays(self, graph: ModelGraph, entry: str, is_replicated: bool) -> None:
        suspects = self._suspects[entry, is_replicated] = stray_tensor.suspects(graph, is_replicated)
        self._busy, self._quiet = self._busy | suspects, None
        for index in graph.used_holders(Kind.TENSOR):
            self._copies.keep_copies_of(graph.objects[index])

    def needs_guard(self, model: nn.Module, entry: str, *, is_replicated: bool) -> bool:
        if (entry, is_replicated) not in self._suspects:
            self.look_for_strays(ModelGraph(model, entry), entry, is_replicated)
        return self._has_met_a_stray or bool(self._suspects[entry, is_replicated])

    def guard_for_call(
        self, model: nn.Module, entry: str, arguments: Any, device: torch.device, is_rank: bool
    ) -> tuple[DeviceGuard | None, list[nn.Module]]:
        """For a call on the model itself: its guard, if it needs one, and the parts that do not."""
        is_needed = self.needs_guard(model, entry, is_replicated=False)
        # The first call of each kind may show strays that the bytecode does not.
        has_cpu_input = any(not each.is_cuda and each.dim() for each in tensors_in(arguments))
        is_first = self.is_new((entry, model.training, has_cpu_input))
        if not (is_needed or is_first):
            return None, []
        return self.guard(
            model, device, None, owns_one_gpu=is_rank
        ), [] if is_first else self.unguarded_parts(model)

    def guard(
        self, root: nn.Module, device: torch.device, replica: Replica | None, *, owns_one_gpu: bool
    ) -> DeviceGuard:
        copies = replica.copies if replica and captured_submodule.RULE.name not in self._skip else {}
        return DeviceGuard(
            device, self._copies, self.witness(device, root, copies), copies, owns_one_gpu=owns_one_gpu
        )

    def unguarded_parts(self, root: nn.Module) -> list[nn.Module]:
        """Of the model or of one of its replicas."""
        paths = self._quiet = unguarded_parts(root, self._busy) if self._quiet is None else self._quiet
        with contextlib.suppress(AttributeError):
            return list(map(root.get_submodule, paths))
        self._quiet = None  # the model has changed
        return []

    def note_busy(self) -> None:
        """The module that is running now needs its modes. A layer of torch's needs them for its caller."""
        callers = (type(frame.f_locals.get("self")) for frame in stack() if frame.f_code.co_name == CALL)
        name = next((kind.__qualname__ for kind in callers if not is_torch_or_stdlib_class(kind)), None)
        if name is not None and name not in self._busy:
            self._busy, self._quiet = self._busy | {name}, None

    def witness(self, target: torch.device, root: nn.Module, copies: Collection[int]) -> Witness:
        # Checkpoints keep the guard until backward, and must not keep the replica through it.
        return functools.partial(self._met, target, weakref.ref(root), copies)

    def _met(
        self,
        target: torch.device,
        root: Callable[[], nn.Module | None],
        copies: Collection[int],
        stray: Any,
        device: torch.device,
    ) -> bool:
        is_captured = id(stray) in copies
        rule = captured_submodule.RULE if is_captured else stray_tensor.RULE
        if rule.name in self._skip:
            return False
        self._has_met_a_stray = True
        self.note_busy()
        line = calling_line()
        # An example's own lines, outside the model, may say what they like.
        if self.is_new((rule.name, line)) and (module := running_module(root())) is not None:
            if is_captured:
                self._reporter.add(captured_submodule.finding(module, line))
            elif device == target:
                self._reporter.add(stray_tensor.needed_on_the_cpu(module, line))
            else:
                self._reporter.add(stray_tensor.finding(module, line, device, stray is device))
        return True

    def on_probe(self, root_now: Callable[[], nn.Module | None], path: str) -> None:
        line, root = calling_line(), root_now()
        key = dtype_probe.RULE.name, line
        if key not in self._seen and root is not None and running_module(root) is not None:
            self._seen.add(key)
            codes = (frame.f_code for frame in stack() if not is_torch_or_stdlib(frame.f_code.co_filename))
            if not any(map(dtype_probe.expects_replicas, islice(codes, 1))):
                self._reporter.add(dtype_probe.finding(root, path, line))

    def settle_on_rank(self, model: nn.Module, device: torch.device) -> None:
        """Under DDP nothing is replicated, so unregistered modules move to the rank's GPU for good."""
        if unregistered_module.RULE.name in self._skip or not self.is_new(device):
            return
        graph = ModelGraph(model)
        for index in unregistered_module.outermost(graph):
            module, finding = graph.objects[index], unregistered_module.not_exchanged(graph.label(index))
            if device.type == "cuda" and all(each.is_cuda for each in module.parameters()):
                with torch.inference_mode(False):
                    module.to(device)
            warn = functools.partial(lambda found, _: self._reporter.add(found), finding)
            for parameter in module.parameters():
                if parameter.requires_grad and id(parameter) not in graph.tensor_paths:
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(warn))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


def running_module(root: nn.Module | None) -> str | None:
    """The path of the innermost module that is running. None outside the model."""
    frames = list(islice(stack(), 1, None))  # without this one, which would then hold itself
    guarded = [index for index, frame in enumerate(frames) if frame.f_code is DeviceGuard.run.__code__]
    if root is None or not guarded:
        return None
    paths = {id(module): path for path, module in root.named_modules()}
    found = None
    # Reading a frame's locals keeps them alive, so the script's own frames, further out, are not read.
    for frame in frames[: guarded[0]]:
        code = frame.f_code
        if is_torch_or_stdlib(code.co_filename):
            if found is None and code.co_name == CALL:  # a layer of torch's, or a hook
                found = paths.get(id(frame.f_locals.get("self")))
        elif (
            code.co_argcount and (path := paths.get(id(frame.f_locals.get(code.co_varnames[0])))) is not None
        ):
            return path
    return found
