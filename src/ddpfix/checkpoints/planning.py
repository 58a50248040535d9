"""Decide what goes where, and find every reason not to, before the model is touched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .files import File
from .matching import ModelEntries, same_shape
from .unpickling import holds_stand_in

# Buffers that a model makes for itself. Whether they are saved depends on the library's version.
_OPTIONAL_BUFFERS = ("position_ids", "num_batches_tracked")
_MAX_LISTED = 6


@dataclass(frozen=True)
class LoadPlan:
    """Which saved tensor goes to which key of the model.

    It exists only once every check has passed, so copying by it cannot fail for a shape, dtype or layout.
    """

    sources: dict[str, str]  # the model's key -> the file's
    renamed: dict[str, str]  # the file's key -> the model's
    missing: list[str]  # the model's keys that keep their values
    reshaped: list[str]  # those among them that the file has in another shape


def plan(entries: ModelEntries, weights: Mapping[str, Any], file: File, *, strict: bool) -> LoadPlan:
    """Match the file's keys to the model's, or raise an error that names the file and the cause."""
    matched = entries.match(weights)
    sources = {key: name for key, name in matched.items() if same_shape(entries.state[key], weights[name])}
    needed = [key for key in entries.state if not _is_optional_buffer(key, entries)]
    if needed and not any(key in matched for key in needed):
        raise file.error(
            "none of its keys belongs to this model.",
            f"It has: {listed([*weights])}",
            f"The model has: {listed(needed)}",
        )
    reshaped = [key for key in needed if key in matched and key not in sources]
    may_be_new_head = len(reshaped) <= len(sources) and not any(_is_in_body(key, entries) for key in reshaped)
    if reshaped and (strict or not may_be_new_head):
        details = [
            f"  {key}: {_shape(weights[matched[key]])} in the file, {_shape(entries.state[key])} in the model"
            for key in reshaped[:_MAX_LISTED]
        ]
        remedy = (
            "For a new head, pass strict=False." if may_be_new_head else "Check the model's configuration."
        )
        raise file.error(f"the shape is wrong for {len(reshaped)} of its tensors.", *details, remedy)
    for key, name in sources.items():
        if cause := _why_not_copyable(entries.state[key], weights[name]):
            raise file.error(f"{key} {cause}.")
    filled = _with_tied(sources, entries, weights, file)
    missing = [key for key in needed if key not in filled]
    if missing and strict:
        raise file.error(
            f"it is missing {len(missing)} of the model's keys: {listed(missing)}.",
            "To keep their present values, as for a new head, pass strict=False.",
        )
    return LoadPlan(filled, {name: key for key, name in sources.items() if name != key}, missing, reshaped)


def listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _MAX_LISTED} more" if len(keys) > _MAX_LISTED else ""
    return (", ".join(keys[:_MAX_LISTED]) or "nothing") + more


def _is_optional_buffer(key: str, entries: ModelEntries) -> bool:
    return key.rpartition(".")[2] in _OPTIONAL_BUFFERS and not isinstance(entries.state[key], nn.Parameter)


def _is_in_body(key: str, entries: ModelEntries) -> bool:
    """Whether the key belongs to the pretrained part, whose shapes a new head cannot explain."""
    return entries.is_in_base_model(key) or isinstance(entries.owner(key), nn.Embedding)


def _shape(value: Any) -> str:
    return str(tuple(value.shape)) if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def _why_not_copyable(entry: Any, value: Any) -> str | None:
    if not isinstance(entry, torch.Tensor):
        return "holds objects that cannot be read without running code" if holds_stand_in(value) else None
    if value.is_meta:
        return "was saved from the meta device, so the file holds no values for it"
    if entry.is_meta:
        return "is on the meta device in the model. Call model.to_empty(device=...) first"
    if hasattr(entry, "device_mesh"):
        return "is sharded in the model. Load the checkpoint before sharding"
    if (entry.layout, entry.is_quantized) != (value.layout, value.is_quantized):
        return "is sparse or quantized in only one of the file and the model"
    kinds = [(tensor.is_floating_point(), tensor.is_complex()) for tensor in (entry, value)]
    if isinstance(entry, nn.Parameter) and kinds[0] != kinds[1]:
        return f"is {value.dtype} in the file and {entry.dtype} in the model"
    return None


def _with_tied(
    sources: dict[str, str], entries: ModelEntries, weights: Mapping[str, Any], file: File
) -> dict[str, str]:
    """The sources, and one for each key whose tensor is saved under another of its names."""
    first_names: dict[object, str] = {}
    for key, name in sources.items():
        first = first_names.setdefault(_identity(key, entries), name)
        if first != name and not _equal(weights[first], weights[name]):
            raise file.error(
                f"{first} and {name} differ in the file, but the model ties them to one tensor.",
                "Build the model with these weights untied.",
            )
    names = {key: sources.get(key, first_names.get(_identity(key, entries))) for key in entries.state}
    return {key: name for key, name in names.items() if name is not None}


def _identity(key: str, entries: ModelEntries) -> object:
    """A value that is equal for two keys exactly when the model ties their tensors."""
    entry = entries.state[key]
    if not isinstance(entry, torch.Tensor):
        return key
    if nn.parameter.is_lazy(entry) or entry.layout != torch.strided or not entry.data_ptr():
        return id(entry)
    return entry.device, entry.data_ptr(), entry.shape, entry.stride()  # `a.data = b.data` ties as well


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second.to(first.dtype), 0, 0, equal_nan=True)
