"""Takes apart the value that a script gives to `gather`, and puts the gathered parts in its place."""

import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from ..comm.collectives import is_plain
from ..utils.trees import ATOMS, label, parts_of, rebuilt, tensors_in
from .rules import LIST_OF_SAMPLES

_SEQUENCE = "a sequence of"


class LeafKind(str, Enum):
    """What `gather` does with a part. The values are for messages."""

    TENSOR = "a tensor"  # concatenated
    ARRAY = "a NumPy array"  # concatenated
    OBJECTS = "a list of plain objects"  # joined
    CONSTANT = "a plain value"  # has to be equal on all ranks


class ValueLeaf(NamedTuple):
    """A part that is gathered as a whole."""

    kind: LeafKind
    value: Any
    place_in_list: tuple[int, int] | None  # its position in the nearest list around it, and the list's length


class Structure:
    """The leaves of one value, by their paths. The paths are sorted, since a mapping's order may differ."""

    def __init__(self, value: object) -> None:
        self._value = value
        self.leaves: dict[str, ValueLeaf] = {}
        self.outline: dict[str, str] = {}  # what is at each path, containers included
        self._sequences: dict[str, Sequence[Any]] = {}
        self._add(value, "value", None)
        self.leaves = dict(sorted(self.leaves.items()))

    def _add(self, value: Any, path: str, place_in_list: tuple[int, int] | None) -> None:
        kind = _kind_of(value, path)
        if kind is not None:
            self.leaves[path], self.outline[path] = ValueLeaf(kind, value, place_in_list), kind.value
            return
        parts = parts_of(value) or {}
        self.outline[path] = f"{_SEQUENCE} {len(parts)}" if isinstance(value, list | tuple) else "a mapping"
        if type(value) in (list, tuple):
            self._sequences[path] = value
        for key, part in parts.items():
            self._add(
                part, path + label(key), (key, len(parts)) if isinstance(value, list) else place_in_list
            )

    def uniform_sequences(self) -> dict[str, int]:
        """The lengths of the lists and tuples whose items are all of one kind, as samples are."""
        lengths = {}
        for path, items in self._sequences.items():
            tensors = [list(tensors_in(item)) for item in items]
            kinds = {tuple((each.dtype, each.dim()) for each in item) for item in tensors}
            # A call such as `gather((scores[mask], targets[mask]))` has a short tuple of columns.
            is_columns = items is self._value and isinstance(items, tuple) and len(items) <= 3
            is_columns &= len({each.shape[:1] for item in tensors for each in item}) == 1
            if len(kinds) == 1 and any(tensors) and not is_columns:
                lengths[path] = len(items)
        return lengths

    def with_leaves(self, leaves: Mapping[str, Any]) -> Any:
        return _replaced(self._value, "value", leaves)


def _replaced(value: Any, path: str, leaves: Mapping[str, Any]) -> Any:
    if path in leaves:
        return leaves[path]
    parts = parts_of(value) or {}
    return rebuilt(value, {key: _replaced(part, path + label(key), leaves) for key, part in parts.items()})


def _kind_of(value: Any, path: str) -> LeafKind | None:
    """None for a container."""
    if isinstance(value, PackedSequence) or (isinstance(value, torch.Tensor) and not is_plain(value)):
        raise TypeError(
            f"ddpfix.gather takes dense tensors with the samples along dim 0, but {path} is sparse, nested, "
            "packed, quantized or sharded. Convert it first, as with to_dense() or pad_packed_sequence()."
        )
    if isinstance(value, torch.Tensor):
        return LeafKind.TENSOR
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return LeafKind.ARRAY if value.dtype.kind in "biufc" else LeafKind.OBJECTS
    if type(value) in ATOMS:
        return LeafKind.CONSTANT
    # default_collate puts the strings of a batch in a tuple.
    if type(value) is tuple and value and all(isinstance(each, str | bytes) for each in value):
        return LeafKind.OBJECTS
    if isinstance(value, list):
        return LeafKind.OBJECTS if next(tensors_in(value), None) is None else None
    return LeafKind.CONSTANT if parts_of(value) is None else None


def first_difference(outlines: list[dict[str, str]]) -> str:
    """How some rank's structure differs from the first rank's, and what to do."""
    first = outlines[0]
    for rank, other in enumerate(outlines):
        if other != first:
            path = next(path for path in (*first, *other) if first.get(path) != other.get(path))
            ours, theirs = first.get(path, "missing"), other.get(path, "missing")
            remedy = "Pass the same structure on every rank"
            if ours.startswith(_SEQUENCE) and theirs.startswith(_SEQUENCE):
                remedy += f". Does it have one item for each sample? {LIST_OF_SAMPLES.remedy[:-1]}"
            return f"{path} is {ours} on rank 0, and {theirs} on rank {rank}. {remedy}"
    return "their structures differ"
