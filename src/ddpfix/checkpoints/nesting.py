"""Find the model's weights among everything else that a training checkpoint holds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .files import File
from .matching import Slots

_USUAL_NAMES = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_AVERAGED = re.compile(r"(^|[\W_])(ema|swa)($|[\W_])", re.IGNORECASE)
_MAX_DEPTH = 4

_Trail = tuple[object, ...]


def weights_within(content: Any, file: File, slots: Slots) -> Mapping[str, Any]:
    """The state dict that fits the model best. Between equals, the one under the usual name."""
    candidates = dict(_state_dicts(content, (), set()))
    if not candidates:
        raise file.error(
            "it holds no state dict. A whole pickled model cannot be read without running its code.",
            "If you trust it, open it with torch.load(path, weights_only=False) and save its state_dict().",
        )
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    fits = {trail: slots.fit(weights) for trail, weights in candidates.items()}
    ranks = {trail: (fit, _usualness(trail)) for trail, fit in fits.items()}
    top = max(ranks.values())
    best = [trail for trail, rank in ranks.items() if rank == top]
    if len(best) > 1 and any(fits[best[0]]):
        listed = ", ".join("".join(f"[{key!r}]" for key in trail) for trail in best)
        raise file.error(f"several state dicts in it fit the model ({listed}). Save the one that you want.")
    return candidates[best[0]]


def _state_dicts(value: Any, trail: _Trail, seen: set[int]) -> Iterator[tuple[_Trail, Mapping[str, Any]]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen or len(trail) > _MAX_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        named = {key: part for key, part in value.items() if isinstance(key, str)}
        if any(isinstance(part, torch.Tensor) for part in named.values()):
            yield trail, named
    for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _state_dicts(part, (*trail, key), seen)


def _usualness(trail: _Trail) -> tuple[int, ...]:
    place = _USUAL_NAMES.index(trail[0]) if trail and trail[0] in _USUAL_NAMES else len(_USUAL_NAMES)
    return not any(_AVERAGED.search(str(key)) for key in trail), not trail, -place
