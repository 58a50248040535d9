"""One replica of the model for one call, with what the patches need in order to repair it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..torch_private.modules import FORMER_PARAMETERS, buffers_of, children_of, parameters_of
from .plan import CopyPlan
from .writes import WriteTracker


@dataclass
class Replica:
    root: nn.Module
    device: torch.device
    plan: CopyPlan
    objects: list[Any]  # the originals, at the plan's nodes
    # A copy of an unregistered tensor, which no other replica uses.
    own_copy: Callable[[torch.Tensor, torch.device], torch.Tensor]
    # Told of each loop over a module's parameters, on a call that is watched.
    on_probe: Callable[[str], None] | None = None
    # The paths of the tensors that forward is known to write. None for a throwaway, which shares none.
    written: Container[str] | None = ()
    is_detached: bool = False  # its weights have no graph to the model's
    modules: list[tuple[str, nn.Module, nn.Module]] = field(default_factory=list)  # path, original, copy
    copies: dict[int, Any] = field(default_factory=dict)  # torch's, by the id of the original
    originals: dict[int, Any] = field(default_factory=dict)  # what they were made from, by the same keys
    baselines: dict[int, torch.Tensor] = field(default_factory=dict)  # where a copy began with other values
    substitutes: dict[int, Any] = field(default_factory=dict)  # where references are to be redirected
    watch: WriteTracker = field(default_factory=WriteTracker)
    undo: list[Callable[[], None]] = field(default_factory=list)  # breaks the cycles that rebinding made

    def __post_init__(self) -> None:
        copies = {0: self.root}
        for index, node in enumerate(self.plan.nodes):
            if node.parent >= 0:  # registered modules come first
                break
            original, copy = self.objects[index], copies[index]
            for (how, name), child in node.edges.items():
                if how == "child":
                    copies[child] = children_of(copy)[name]
            self.modules.append((node.module, original, copy))
            self._pair(original, copy)
            for name, tensor in vars(copy)[FORMER_PARAMETERS].items():
                self._pair(parameters_of(original)[name], tensor)
            for name, tensor in buffers_of(copy).items():
                if tensor is not None:
                    self._pair(buffers_of(original)[name], tensor)

    def _pair(self, original: Any, copy: Any) -> None:
        self.copies[id(original)], self.originals[id(original)] = copy, original

    def replace_tensors(self, replacements: dict[int, torch.Tensor]) -> None:
        """Give the replica other copies of some parameters and buffers, by the id of the original."""
        if not replacements:
            return
        self.copies.update(replacements)
        for _, original, copy in self.modules:
            for name, tensor in parameters_of(original).items():
                if id(tensor) in replacements:
                    parameters_of(copy).pop(name, None)
                    setattr(copy, name, replacements[id(tensor)])  # RNN layers listen to this
                    vars(copy)[FORMER_PARAMETERS][name] = replacements[id(tensor)]
            for name, tensor in buffers_of(original).items():
                if id(tensor) in replacements:
                    buffers_of(copy)[name] = replacements[id(tensor)]
