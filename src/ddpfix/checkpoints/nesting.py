"""Find the model's weights among everything else that a training checkpoint holds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .files import File
from .matching import ModelEntries

_USUAL_NAMES = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_AVERAGED = re.compile(r"(^|[\W_])(ema|swa)($|[\W_])", re.IGNORECASE)
_MAX_DEPTH = 4

_KeyPath = tuple[object, ...]


def weights_within(content: Any, file: File, entries: ModelEntries) -> Mapping[str, Any]:
    """The state dict that fits the model best. Between equals, the one under the usual name."""
    candidates = dict(_state_dicts(content, (), set()))
    if not candidates:
        raise file.error(
            "it holds no state dict. A whole pickled model cannot be read without running its code.",
            "If you trust it, open it with torch.load(path, weights_only=False) and save its state_dict().",
        )
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    fits = {path: entries.fit(weights) for path, weights in candidates.items()}
    ranks = {path: (fit, _name_preference(path)) for path, fit in fits.items()}
    top = max(ranks.values())
    best = [path for path, rank in ranks.items() if rank == top]
    if len(best) > 1 and any(fits[best[0]]):
        listed = ", ".join("".join(f"[{key!r}]" for key in path) for path in best)
        raise file.error(f"several state dicts in it fit the model ({listed}). Save the one that you want.")
    return candidates[best[0]]


def _state_dicts(value: Any, path: _KeyPath, seen: set[int]) -> Iterator[tuple[_KeyPath, Mapping[str, Any]]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        named = {key: part for key, part in value.items() if isinstance(key, str)}
        if any(isinstance(part, torch.Tensor) for part in named.values()):
            yield path, named
    for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _state_dicts(part, (*path, key), seen)


def _name_preference(path: _KeyPath) -> tuple[int, ...]:
    """A sort key: plain weights before averaged ones, then the top level, then the usual names in order."""
    place = _USUAL_NAMES.index(path[0]) if path and path[0] in _USUAL_NAMES else len(_USUAL_NAMES)
    return not any(_AVERAGED.search(str(key)) for key in path), not path, -place
