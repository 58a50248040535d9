"""Decide what goes where, and find every reason not to, before the model is touched."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from .backbones import base_models, in_backbone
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
    targets: dict[str, str]  # the file's key -> the model's, without the keys that are only tied to it
    missing: list[str]  # the model's keys that keep their values
    reshaped: list[str]  # those among them that the file has in another shape
    backbone: list[str]  # those among them that a new head does not explain


def plan(entries: ModelEntries, weights: Mapping[str, Any], file: File, *, strict: bool) -> LoadPlan:
    """Match the file's keys to the model's, or raise an error that names the file and the cause."""
    (child, matched), *rivals = entries.matches(weights).items()
    sources = {key: name for key, name in matched.items() if same_shape(entries.state[key], weights[name])}
    unsaved = _never_saved(entries)
    needed = [key for key in entries.state if key not in unsaved and not _is_optional_buffer(key, entries)]
    if len(matched) < len(needed) and _is_adapter(weights, file):
        raise file.error(
            "it holds a PEFT adapter, and not the weights of a whole model.",
            "Load the base model's weights first, then call peft.PeftModel.from_pretrained(model, folder). "
            'On a model that has an adapter already, call model.load_adapter(folder, "default").',
        )
    if rivals:
        children = [child, *(path for path, _ in rivals)]
        raise file.error(
            f"it fits several parts of the model equally well: {listed(children)}.",
            f"Pass the one that you mean, as in load_checkpoint(model.get_submodule({child!r}), path).",
        )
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
        saved = {key: weights[matched[key]] for key in reshaped}
        is_head = may_be_new_head and not any(key.startswith(base_models(entries)) for key in reshaped)
        remedy = "For a new head, pass strict=False." if is_head else _shape_remedy(saved, entries)
        raise file.error(f"the shape is wrong for {len(reshaped)} of its tensors.", *details, remedy)
    for key, name in sources.items():
        if cause := _why_not_copyable(entries.state[key], weights[name]):
            raise file.error(f"{key} {cause}.")
    if scales := _unused_scales(sources, weights):
        raise file.error(
            f"it is quantized to 8-bit floats, and the model has no place for the scales: {listed(scales)}.",
            "Multiply each weight by its scale first, or load it with the library that quantized it.",
        )
    filled = _with_tied(sources, entries, weights, file)
    missing = [key for key in needed if key not in filled]
    used = set(matched.values())
    unused = [name for name in weights if name not in used]
    backbone = in_backbone(missing, filled, unused, entries) if missing else []
    if missing and strict:
        raise file.error(
            f"it is missing {len(missing)} of the model's keys: {listed(missing)}.",
            f"Its keys that the model lacks: {listed(unused)}.",
            f"{len(backbone)} of the missing keys seem to be in the backbone. Check the model's class and "
            "configuration."
            if backbone
            else "To keep their present values, as for a new head, pass strict=False.",
        )
    return LoadPlan(filled, {name: key for key, name in sources.items()}, missing, reshaped, backbone)


def listed(keys: list[str]) -> str:
    more = f" and {len(keys) - _MAX_LISTED} more" if len(keys) > _MAX_LISTED else ""
    return (", ".join(keys[:_MAX_LISTED]) or "nothing") + more


def _is_optional_buffer(key: str, entries: ModelEntries) -> bool:
    return key.rpartition(".")[2] in _OPTIONAL_BUFFERS and not isinstance(entries.state[key], nn.Parameter)


def _never_saved(entries: ModelEntries) -> set[str]:
    """The keys that `save_pretrained` leaves out, because the model computes them."""
    return {
        f"{path}.{key}".removeprefix(".")
        for path, module in entries.modules.items()
        for key in getattr(module, "_keys_to_ignore_on_save", None) or ()
    }


def _is_adapter(weights: Mapping[str, Any], file: File) -> bool:
    if file.path.name.startswith("adapter_model.") and file.sibling("adapter_config.json").path.is_file():
        return True
    # In a whole model's state dict, the adapter's name comes before `weight`.
    return any(re.match(r"base_model\..*\.lora_A\.weight$", name) for name in weights)


def _unused_scales(sources: dict[str, str], weights: Mapping[str, Any]) -> list[str]:
    """The file's scales for 8-bit floats, without which those load as wrong values."""
    used = set(sources.values())
    layers = {
        name.rpartition(".")[0] for name in used if "float8" in str(getattr(weights[name], "dtype", ""))
    }
    unused = ((name, *name.rpartition(".")) for name in weights if name not in used)
    return [name for name, layer, _, own in unused if layer in layers and "scale" in own]


def _shape_remedy(saved: Mapping[str, Any], entries: ModelEntries) -> str:
    """What to do about these tensors of the file, whose shapes a new head does not explain."""
    embeddings = [key for key in saved if isinstance(entries.owner(key), nn.Embedding)]
    changes = {_size_changes(entries.state[key], value) for key, value in saved.items()}
    change = changes.pop()
    # Every tensor has to differ in the same one size, and that has to be the embedding's number of rows.
    if changes or len(change) != 1 or not embeddings or len(entries.state[embeddings[0]]) != change[0][0]:
        return "Check the model's configuration."
    rows, saved_rows = change[0]
    if not any(_is_vocabulary(entries.owner(key), entries) for key in embeddings):
        return (
            f"The vocabulary or number of positions differs. Build {embeddings[0].rpartition('.')[0]} "
            f"with num_embeddings={saved_rows}."
        )
    return (
        f"The vocabulary was resized: the file has {saved_rows} tokens, and the model {rows}. "
        f"Call model.resize_token_embeddings({saved_rows}) before loading. "
        f"To end with {rows} tokens, resize again afterwards."
    )


def _size_changes(entry: torch.Tensor, value: Any) -> tuple[tuple[int, int], ...]:
    """The model's size and the file's, for each dimension in which they differ."""
    if not isinstance(value, torch.Tensor) or entry.ndim != value.ndim:
        return ()
    return tuple(sizes for sizes in zip(entry.shape, value.shape, strict=True) if sizes[0] != sizes[1])


def _is_vocabulary(embedding: nn.Module | None, entries: ModelEntries) -> bool:
    for module in entries.modules.values():
        if hasattr(module, "resize_token_embeddings"):
            with contextlib.suppress(NotImplementedError):  # a model without tokens
                if cast(Any, module).get_input_embeddings() is embedding:
                    return True
    return False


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
