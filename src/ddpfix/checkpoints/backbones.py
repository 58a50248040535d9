"""Tell the keys of a new head, which a file may lack, from those of the backbone, which it should have."""

import re
from collections.abc import Collection
from itertools import takewhile

import torch
from torch import nn

from .matching import AVERAGED, ModelEntries, unwrapped

_ONE_LAYER = 2  # a weight and a bias


def in_backbone(
    missing: list[str], filled: Collection[str], unused: list[str], entries: ModelEntries
) -> list[str]:
    """Those of the missing keys that a new head does not explain. In doubt, a key counts as backbone."""
    if len(missing) > _ONE_LAYER and _size(missing, entries) >= _size(filled, entries):
        return missing
    if bases := base_models(entries):
        # Only classifiers use the pooler, so a language model's file rightly lacks it.
        found = {key for key in missing if key.startswith(bases) and "pooler" not in key.split(".")}
        # A second network beside the base model, such as an image encoder, comes before the head.
        models = tuple(
            f"{path}." if path else "" for path, each in entries.modules.items() if _declares_base(each)
        )
        earlier = {key for key in missing if not key.startswith(models)} - _last_children(
            missing, filled, entries
        )
        found |= earlier if len(earlier) > _ONE_LAYER else set()
    elif len(missing) > _ONE_LAYER and sum(not AVERAGED.search(name) for name in unused) > len(filled):
        return missing  # what the file filled was its lesser part, so that may be the head
    else:
        found = set(missing) - _last_children(missing, filled, entries)
    return [key for key in missing if key in found or isinstance(entries.owner(key), nn.Embedding)]


def base_models(entries: ModelEntries) -> tuple[str, ...]:
    """The prefix of each part that the model itself declares as its base, as transformers' models do."""
    prefixes = []
    for path, module in entries.modules.items():
        name = getattr(module, "base_model_prefix", None)
        if isinstance(name, str):
            own = f"{path}." if path else ""
            if own + name in entries.modules:
                prefixes.append(f"{own}{name}.")
            elif _is_headless(type(module)):
                prefixes.append(own)
    return tuple(prefixes)


def _declares_base(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_model_prefix", None), str)


def _is_headless(kind: type) -> bool:
    # transformers names a class with a head as in `T5ForConditionalGeneration`. A user's class may have one.
    return kind.__module__.startswith("transformers.") and not re.search("For[A-Z]|Head", kind.__name__)


def _last_children(missing: list[str], filled: Collection[str], entries: ModelEntries) -> set[str]:
    """The keys of the children that come after all that the file fills, which is where a head is."""
    paths = {key: unwrapped(key).split(".") for key in entries.state}
    levels = zip(*(path[:-1] for path in paths.values()), strict=False)
    depth = len([*takewhile(lambda level: len(set(level)) == 1, levels)])  # past a holder with one child
    children = [*dict.fromkeys(path[depth] for path in paths.values())]
    last_filled = max((children.index(paths[key][depth]) for key in filled), default=len(children))
    return {key for key in missing if children.index(paths[key][depth]) > last_filled}


def _size(keys: Collection[str], entries: ModelEntries) -> int:
    tensors = {id(entry): entry for key in keys if isinstance(entry := entries.state[key], torch.Tensor)}
    return sum(tensor.numel() for tensor in tensors.values() if not nn.parameter.is_lazy(tensor))
