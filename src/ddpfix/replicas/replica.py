"""One replica of the model for one call, with what the patches need in order to repair it.

[Note: Life of a replica]

A replica lasts for one call and its backward pass. The model itself is never patched.

1. Build. `building.py`, or torch's `replicate` under someone else's DataParallel, copies the registered
   modules and broadcasts their tensors. Everything else that the modules hold is still the model's.
2. Repair. `Patcher.repair` lets each patch change the replica and name substitutes. `Rebinding` then copies
   the closures, containers and helper objects that lead to a substitute, as the `CopyPlan` lists them.
3. Track. `start_tracking_writes` records the replica's state. It comes last, so that no repair counts as a
   write.
4. Run. Forward runs in the replica's thread, under the device guard if the policy asks for it.
5. Gather. The results and the writes of all replicas are combined, and only then is the model written. A
   call that fails before this point has changed nothing, so it can run again.
6. Free. Rebinding makes reference cycles, and a checkpoint may run the replica's code again during backward.
   So `ReplicaKeepAlive` ties the replica to the result's graph, and breaks the cycles when backward ends.

An `Isolated` replica, for a trial or a diagnosis, shares no memory and no graph with the model, and its
writes are compared but never applied.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..torch_private.modules import FORMER_PARAMETERS, buffers_of, children_of, parameters_of
from .plan import LocatedModel
from .tensor_copies import TensorCopies
from .withheld import WithheldAttributes
from .writes import WriteTracker

_thread = threading.local()


def is_in_replica() -> bool:
    return getattr(_thread, "depth", 0) > 0


@contextlib.contextmanager
def in_replica() -> Iterator[None]:
    """A prepared model that is called in this block, in this thread, runs with no engine of its own."""
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        yield
    finally:
        _thread.depth -= 1


@contextlib.contextmanager
def making_replicas() -> Iterator[None]:
    """Copies made in this block have a graph, since forward may turn gradients on, and version counters."""
    with in_replica(), torch.inference_mode(False), torch.enable_grad():
        yield


class _AllPaths:
    """Stands for the written tensors of a model whose forward has not been seen to run."""

    def __contains__(self, path: object) -> bool:
        return True


ALL_PATHS = _AllPaths()
_SPARE_SHARE = 1 / 16  # of a GPU's memory


def paths_to_watch(model: nn.Module, device: torch.device) -> Container[str]:
    """For a first call. Watching a weight's values takes a copy of it, which stock DataParallel does without.

    Where that might not fit, writes are found only by version counters and by what the bytecode names.
    """
    size = sum(each.numel() * each.element_size() for each in model.parameters())
    return ALL_PATHS if size <= _SPARE_SHARE * torch.cuda.get_device_properties(device).total_memory else ()


@dataclass(frozen=True)
class Attached:
    """The role of a replica in a real call: its gradients and its writes reach the model."""

    index: int  # among the replicas of the call
    written: Container[str]  # the paths of the tensors that forward may write in place
    is_observed: bool  # look for the faults that only a run shows, which costs time
    is_detached: bool = False  # torch replicated under no_grad, so the weights do not require gradients


@dataclass(frozen=True)
class Isolated:
    """The role of a replica in a trial or a diagnosis: nothing that it does may reach the model."""

    # The values that some of its weights began with in place of the model's, by the id of the original.
    initial_values: Mapping[int, torch.Tensor] = field(default_factory=dict)
    written = ALL_PATHS
    is_observed = True
    is_detached = True


class Replica:
    """A copy of the model on one device, and the links between its objects and the model's."""

    def __init__(
        self,
        root: nn.Module,
        device: torch.device,
        source: LocatedModel,
        role: Attached | Isolated,
        tensor_copies: TensorCopies,
        withheld: WithheldAttributes,
    ) -> None:
        self.root, self.device, self.role, self.withheld = root, device, role, withheld
        self.plan, self.objects = source
        self.modules: list[tuple[str, nn.Module, nn.Module]] = []  # path, original, copy
        # The next four are keyed by the id of the original.
        self.copies: dict[int, Any] = {}  # of the registered modules and tensors
        self._originals: dict[int, Any] = {}
        self.substitutes: dict[int, Any] = {}  # what `Rebinding` redirects references to
        self.operand_substitutes: Mapping[int, Any] = {}  # what the device guard puts into operations
        self.tracker = WriteTracker()
        self.cycle_breakers: list[Callable[[], None]] = []
        self._tensor_copies = tensor_copies
        self._pair_registered()

    def _pair_registered(self) -> None:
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

    def _pair(self, original: object, copy: object) -> None:
        self.copies[id(original)], self._originals[id(original)] = copy, original

    def own_copy(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A copy of an unregistered tensor that no other replica uses."""
        if isinstance(self.role, Isolated):
            return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
        if tensor.grad_fn is None:
            self._tensor_copies.keep_copies_of(tensor)
        copy = self._tensor_copies.copy(tensor, device, self.role.index)
        if not copy.is_cuda and not copy.requires_grad:  # the guard will be asked for it on each call
            self._tensor_copies.keep_copies_of(copy)
        return copy

    def replace_tensors(self, replacements: dict[int, torch.Tensor]) -> None:
        """Give the replica other copies of some parameters and buffers, by the id of the original."""
        if not replacements:
            return
        self.copies.update(replacements)
        for _, original, copy in self.modules:
            for name, tensor in parameters_of(original).items():
                if id(tensor) in replacements:
                    parameters_of(copy).pop(name, None)
                    setattr(copy, name, replacements[id(tensor)])  # RNN layers override __setattr__
                    vars(copy)[FORMER_PARAMETERS][name] = replacements[id(tensor)]
            for name, tensor in buffers_of(original).items():
                if id(tensor) in replacements:
                    buffers_of(copy)[name] = replacements[id(tensor)]

    def start_tracking_writes(self) -> None:
        self.tracker.originals.update(
            zip(map(id, self.copies.values()), self._originals.values(), strict=True)
        )
        self.tracker.add_modules(self.modules)
