"""Decide what goes where, and find every reason not to, before the model is touched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .files import File
from .matching import Slots, same_shape
from .unpickling import holds_stand_in

# Buffers that a model makes for itself. Whether they are saved depends on the library's version.
_SELF_MADE = ("position_ids", "num_batches_tracked")
_MAX_LISTED = 6


@dataclass(frozen=True)
class CopyPlan:
    sources: dict[str, str]  # the model's key -> the file's
    renamed: dict[str, str]  # the file's key -> the model's
    missing: list[str]  # the model's keys that keep their values
    reshaped: list[str]  # those among them that the file has in another shape


def plan(slots: Slots, weights: Mapping[str, Any], file: File, *, strict: bool) -> CopyPlan:
    matched = slots.match(weights)
    sources = {key: name for key, name in matched.items() if same_shape(slots.state[key], weights[name])}
    needed = [key for key in slots.state if not _is_self_made(key, slots)]
    if needed and not any(key in matched for key in needed):
        raise file.error(
            "none of its keys belongs to this model.",
            f"It has: {listed([*weights])}",
            f"The model has: {listed(needed)}",
        )
    reshaped = [key for key in needed if key in matched and key not in sources]
    may_be_new_head = len(reshaped) <= len(sources) and not any(_is_in_body(key, slots) for key in reshaped)
    if reshaped and (strict or not may_be_new_head):
        details = [
            f"  {key}: {_shape(weights[matched[key]])} in the file, {_shape(slots.state[key])} in the model"
            for key in reshaped[:_MAX_LISTED]
        ]
        remedy = (
            "For a new head, pass strict=False." if may_be_new_head else "Check the model's configuration."
        )
        raise file.error(f"the shape is wrong for {len(reshaped)} of its tensors.", *details, remedy)
    for key, name in sources.items():
        if cause := _why_not_copyable(slots.state[key], weights[name]):
            raise file.error(f"{key} {cause}.")
    filled = _with_tied(sources, slots, weights, file)
    missing = [key for key in needed if key not in filled]
    if missing and strict:
        raise file.error(
            f"it is missing {len(missing)} of the model's keys: {listed(missing)}.",
            "To keep their present values, as for a new head, pass strict=False.",
        )
    return CopyPlan(filled, {name: key for key, name in sources.items() if name != key}, missing, reshaped)


def listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _MAX_LISTED} more" if len(keys) > _MAX_LISTED else ""
    return (", ".join(keys[:_MAX_LISTED]) or "nothing") + more


def _is_self_made(key: str, slots: Slots) -> bool:
    return key.rpartition(".")[2] in _SELF_MADE and not isinstance(slots.state[key], nn.Parameter)


def _is_in_body(key: str, slots: Slots) -> bool:
    return slots.is_in_base_model(key) or isinstance(slots.owner(key), nn.Embedding)


def _shape(value: Any) -> str:
    return str(tuple(value.shape)) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def _why_not_copyable(slot: Any, value: Any) -> str | None:
    if not isinstance(slot, torch.Tensor):
        return "holds objects that cannot be read without running code" if holds_stand_in(value) else None
    if value.is_meta:
        return "was saved from the meta device, so the file holds no values for it"
    if slot.is_meta:
        return "is on the meta device in the model. Call model.to_empty(device=...) first"
    if hasattr(slot, "device_mesh"):
        return "is sharded in the model. Load the checkpoint before sharding"
    if (slot.layout, slot.is_quantized) != (value.layout, value.is_quantized):
        return "is sparse or quantized in only one of the file and the model"
    kinds = [(tensor.is_floating_point(), tensor.is_complex()) for tensor in (slot, value)]
    if isinstance(slot, nn.Parameter) and kinds[0] != kinds[1]:
        return f"is {value.dtype} in the file and {slot.dtype} in the model"
    return None


def _with_tied(
    sources: dict[str, str], slots: Slots, weights: Mapping[str, Any], file: File
) -> dict[str, str]:
    """The sources, and one for each key whose tensor is saved under another of its names."""
    first_names: dict[object, str] = {}
    for key, name in sources.items():
        first = first_names.setdefault(_identity(key, slots), name)
        if first != name and not _equal(weights[first], weights[name]):
            raise file.error(
                f"{first} and {name} differ in the file, but the model ties them to one tensor.",
                "Build the model with these weights untied.",
            )
    names = {key: sources.get(key, first_names.get(_identity(key, slots))) for key in slots.state}
    return {key: name for key, name in names.items() if name is not None}


def _identity(key: str, slots: Slots) -> object:
    slot = slots.state[key]
    if not isinstance(slot, torch.Tensor):
        return key
    if nn.parameter.is_lazy(slot) or slot.layout != torch.strided or not slot.data_ptr():
        return id(slot)
    return slot.device, slot.data_ptr(), slot.shape, slot.stride()  # `a.data = b.data` ties as well


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second.to(first.dtype), 0, 0, equal_nan=True)
