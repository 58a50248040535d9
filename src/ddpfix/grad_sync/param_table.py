"""A model's parameters and buffers, in an order that all ranks share."""

from collections.abc import Collection
from itertools import chain, takewhile
from operator import attrgetter, is_
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..torch_private.reducer import IGNORED_NAMES, kept_apart_by_replicate, registered_tensors

_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")


class TensorSpec(NamedTuple):
    """What has to be the same about a parameter or a buffer on all ranks."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    strides: tuple[int, ...]  # a bucket is laid out like the memory of its parameters

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> "TensorSpec":
        strides = () if tensor.layout != torch.strided or tensor.is_contiguous() else tensor.stride()
        return cls(name, tuple(tensor.shape), str(tensor.dtype), tensor.device.type, strides)


class ParamTable:
    """A snapshot of the parameters that one model exchanges. When they change, a new table replaces it.

    `names`, `parameters` and `specs` are sorted by name, since ranks may register parameters in different
    orders. Everywhere in this package, a parameter's index is its position in these lists.
    """

    def __init__(self, root: nn.Module, taken: Collection[int] = ()) -> None:
        """`taken`: a live view of the ids of the parameters that other prepared models exchange."""
        ignored = self.ignored = ignored_names(root)
        self._taken = taken
        self._left_to_others = [parameter for parameter in root.parameters() if id(parameter) in taken]
        named = {
            name: parameter
            for name, parameter in root.named_parameters()
            if _is_weight(parameter) and name not in ignored and id(parameter) not in taken
        }
        self.registration_order = [name for name, parameter in named.items() if not is_lazy(parameter)]
        self.names = sorted(self.registration_order)
        self.parameters = [named[name] for name in self.names]
        self.specs = [TensorSpec.of(name, named[name]) for name in self.names]
        self.sparse = [index for index, each in enumerate(self.parameters) if each.layout != torch.strided]
        tables = {
            id(weight) for each in root.modules() if _is_sparse_table(each) for weight in each.parameters()
        }
        self.sparse_tables = [index for index, each in enumerate(self.parameters) if id(each) in tables]
        self.device = self.parameters[0].device if self.parameters else torch.device("cpu")
        self.lazy = [parameter for parameter in named.values() if is_lazy(parameter)]
        slots, self.buffer_slots = registered_tensors(root)
        self._slots = list(filter(_is_weight, slots))
        self._weight_ids = set(map(id, self._slots))
        self._layout, self._shapes = self._current_layout(), self._current_shapes()

    def has_new_parameters(self, root: nn.Module) -> bool:
        """Whether a parameter was added, replaced or resized. What `functional_call` swaps in is none."""
        if self._has_gained_parameters() or self._current_shapes() != self._shapes:
            return True
        slots = self._changed_slots(root)
        return slots is not None and any(
            id(slot) not in self._weight_ids and _is_weight(slot) for slot in slots
        )

    def is_outdated(self, root: nn.Module) -> bool:
        """Whether a parameter was added, replaced, removed, cast, moved or resized."""
        slots = self._changed_slots(root)
        if slots is not None and set(map(id, filter(_is_weight, slots))) != self._weight_ids:
            return True
        return self._has_gained_parameters() or self._current_layout() != self._layout

    def _changed_slots(self, root: nn.Module) -> list[torch.Tensor] | None:
        """The registered parameters, or None if they are the same objects. Also updates `buffer_slots`."""
        slots, self.buffer_slots = registered_tensors(root)
        filled = [slot for slot in slots if slot is not None]
        return None if len(filled) == len(self._slots) and all(map(is_, filled, self._slots)) else filled

    def _has_gained_parameters(self) -> bool:
        """A lazy layer has made its weights, or the model that exchanged a shared one is gone."""
        is_still_taken = map(self._taken.__contains__, map(id, self._left_to_others))
        return not (all(map(is_lazy, self.lazy)) and all(is_still_taken))

    def _current_layout(self) -> tuple[object, ...]:
        parameters = self.parameters
        device = parameters[0].device if parameters else None
        return device, list(map(_dtype_of, parameters)), self._current_shapes()

    def _current_shapes(self) -> list[torch.Size]:
        return list(map(_shape_of, self.parameters))


def common_module(names: Collection[str]) -> str:
    """The path of the innermost module that holds all of these parameters or buffers."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def ignored_names(root: nn.Module) -> frozenset[str]:
    """The parameters and buffers that the user told DDP or `replicate` to ignore."""
    names = set(getattr(root, IGNORED_NAMES, ()))
    if ids := set(map(id, kept_apart_by_replicate(root))):
        named = chain(root.named_parameters(), root.named_buffers())
        names.update(name for name, tensor in named if id(tensor) in ids)
    return frozenset(names)


def _is_sparse_table(module: nn.Module) -> bool:
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse


def _is_weight(slot: torch.Tensor | None) -> bool:
    # TorchScript's weights are plain tensors. So is what `torch.func` swaps in, but that has no storage.
    return isinstance(slot, nn.Parameter) or (
        type(slot) is torch.Tensor and slot.is_leaf and _has_storage(slot)
    )


def _has_storage(tensor: torch.Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def first_difference(lists: list[list[TensorSpec]], ranks: list[int]) -> str | None:
    """One way in which some rank's list differs from the first rank's, in words. None if all are equal."""
    ours = {spec.name: spec for spec in lists[0]}
    for rank, specs in zip(ranks[1:], lists[1:], strict=True):
        theirs = {spec.name: spec for spec in specs}
        for name in ours | theirs:
            if name not in ours or name not in theirs:
                having, lacking = (ranks[0], rank) if name in ours else (rank, ranks[0])
                return f"{name} exists on rank {having} but not on rank {lacking}"
            for field, one, other in zip(TensorSpec._fields, ours[name], theirs[name], strict=True):
                if one != other:
                    return f"{name} has {field} {one} on rank {ranks[0]} but {other} on rank {rank}"
    return None
