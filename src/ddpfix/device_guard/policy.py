"""Decides which calls, and which modules within them, need the guard."""

import contextlib
from collections.abc import Callable, Hashable

from torch import nn

from ..inspection.graph import ModelGraph
from ..inspection.kinds import Kind, is_torch_or_stdlib_class
from ..replicas.tensor_copies import TensorCopies
from ..stack import CallStack
from ..torch_private.frames import called_module
from ..utils.trees import tensors_in
from .suspension import unguarded_parts

# Given a model's graph and whether it is replicated: the classes of module that may meet a mismatch.
FindSuspects = Callable[[ModelGraph, bool], set[str]]


class GuardPolicy:
    """For one model. The guard costs time on each operation, so it runs only where it may have work.

    That is the first call of each kind, and afterwards the modules in which the bytecode or an earlier call
    showed a mismatch. The set of those modules only grows.
    """

    def __init__(self, find_suspects: FindSuspects, copies: TensorCopies) -> None:
        self._find_suspects, self._copies = find_suspects, copies
        self._kinds_seen: set[Hashable] = set()
        self._suspects: dict[tuple[str, bool], set[str]] = {}  # by method, and whether it is replicated
        self._has_met_mismatch = False
        self._guarded_classes: set[str] = set()
        self._unguarded_paths: list[str] | None = None

    def inspect(self, graph: ModelGraph, method: str, *, is_replicated: bool) -> None:
        suspects = self._suspects[method, is_replicated] = self._find_suspects(graph, is_replicated)
        self._guard_classes(suspects)
        for index in graph.used_holders(Kind.TENSOR):
            self._copies.keep_copies_of(graph.objects[index])

    def expects_mismatch(self, model: nn.Module, method: str, *, is_replicated: bool) -> bool:
        if (method, is_replicated) not in self._suspects:
            self.inspect(ModelGraph(model, method), method, is_replicated=is_replicated)
        return self._has_met_mismatch or bool(self._suspects[method, is_replicated])

    def is_first_of_its_kind(self, model: nn.Module, method: str, inputs: object) -> bool:
        """Such a call may show mismatches that the bytecode does not. This counts the call."""
        has_cpu_input = any(not each.is_cuda and each.dim() for each in tensors_in(inputs))
        kind = method, model.training, has_cpu_input
        is_first = kind not in self._kinds_seen
        self._kinds_seen.add(kind)
        return is_first

    def unguarded_parts(self, root: nn.Module) -> list[nn.Module]:
        """The parts of the model, or of one of its replicas, in which the modes can be off."""
        paths = self._unguarded_paths
        if paths is None:
            paths = self._unguarded_paths = unguarded_parts(root, self._guarded_classes)
        with contextlib.suppress(AttributeError):
            return list(map(root.get_submodule, paths))
        self._unguarded_paths = None  # the model has changed
        return []

    def note_mismatch(self, stack: CallStack) -> None:
        self._has_met_mismatch = True
        self.keep_modes_in_running_module(stack)

    def keep_modes_in_running_module(self, stack: CallStack) -> None:
        """If the innermost module is one of torch's layers, this applies to the module that called it."""
        for kind in map(type, map(called_module, stack)):
            if not is_torch_or_stdlib_class(kind):
                if kind.__qualname__ not in self._guarded_classes:
                    self._guard_classes({kind.__qualname__})
                return

    def _guard_classes(self, names: set[str]) -> None:
        # A new set, since another replica's thread may be reading the old one.
        self._guarded_classes, self._unguarded_paths = self._guarded_classes | names, None
