"""A model's parameters and buffers, in an order that all ranks share."""

from collections.abc import Collection
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..torch_private.reducer import IGNORED_NAMES, registered_tensors

_dtype_of = attrgetter("dtype")


class Description(NamedTuple):
    """What has to be the same on all ranks."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    strides: tuple[int, ...]  # a bucket is laid out like the memory of its parameters

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "Description":
        strides = () if tensor.layout != torch.strided or tensor.is_contiguous() else tensor.stride()
        return cls(name, tuple(tensor.shape), str(tensor.dtype), tensor.device.type, strides)


class ParamTable:
    """The parameters at one moment, sorted by name: ranks may register them in different orders."""

    def __init__(self, root: nn.Module, taken: Collection[int] = ()) -> None:
        """`taken`: the ids of parameters that another prepared model exchanges, kept up to date."""
        ignored = ignored_names(root)
        self._taken = taken
        self._borrowed = [parameter for parameter in root.parameters() if id(parameter) in taken]
        named = {
            name: parameter
            for name, parameter in root.named_parameters()
            if _is_weight(parameter) and name not in ignored and id(parameter) not in taken
        }
        self.declared = [name for name, parameter in named.items() if not is_lazy(parameter)]
        self.names = sorted(self.declared)
        self.parameters = [named[name] for name in self.names]
        self.descriptions = [Description.of(name, named[name]) for name in self.names]
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.lazy = [parameter for parameter in named.values() if is_lazy(parameter)]
        slots, self.buffer_slots = registered_tensors(root)
        self._slots = list(filter(_is_weight, slots))
        self._weights = set(map(id, self._slots))
        self._layout = self._current_layout()

    def has_newcomers(self, root: nn.Module) -> bool:
        """Whether a parameter was added or replaced. Stand-ins that `functional_call` puts in are not."""
        return self._has_become_ours() or any(
            id(slot) not in self._weights and _is_weight(slot) for slot in self._changed_slots(root) or ()
        )

    def is_outdated(self, root: nn.Module) -> bool:
        slots = self._changed_slots(root)
        if slots is not None and set(map(id, filter(_is_weight, slots))) != self._weights:
            return True
        return self._has_become_ours() or self._current_layout() != self._layout

    def _changed_slots(self, root: nn.Module) -> list[Any] | None:
        slots, self.buffer_slots = registered_tensors(root)
        slots = [slot for slot in slots if slot is not None]
        return None if len(slots) == len(self._slots) and all(map(is_, slots, self._slots)) else slots

    def _has_become_ours(self) -> bool:
        """A lazy layer has made its weights, or the model that exchanged a shared one is gone."""
        return not all(map(is_lazy, self.lazy)) or any(id(each) not in self._taken for each in self._borrowed)

    def _current_layout(self) -> tuple[object, ...]:
        parameters = self.parameters
        device = parameters[0].device if parameters else None
        return device, list(map(_dtype_of, parameters)), list(map(torch.Tensor.numel, parameters))


def ignored_names(root: nn.Module) -> frozenset[str]:
    return frozenset(getattr(root, IGNORED_NAMES, ()))


def _is_weight(slot: Any) -> bool:
    # TorchScript holds plain tensors, and `torch.func` wraps its stand-ins so that they have no storage.
    return isinstance(slot, nn.Parameter) or (
        type(slot) is torch.Tensor and slot.is_leaf and _has_storage(slot)
    )


def _has_storage(tensor: torch.Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def first_difference(lists: list[list[Description]], ranks: list[int]) -> str | None:
    """How the first rank that differs from the first rank does so."""
    ours = {description.name: description for description in lists[0]}
    for rank, descriptions in zip(ranks[1:], lists[1:], strict=True):
        theirs = {description.name: description for description in descriptions}
        for name in ours | theirs:
            if name not in ours or name not in theirs:
                having, lacking = (ranks[0], rank) if name in ours else (rank, ranks[0])
                return f"{name} exists on rank {having} but not on rank {lacking}"
            for field, one, other in zip(Description._fields, ours[name], theirs[name], strict=True):
                if one != other:
                    return f"{name} has {field} {one} on rank {ranks[0]} but {other} on rank {rank}"
    return None
