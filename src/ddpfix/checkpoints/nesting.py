"""Find the model's weights among everything else that a training checkpoint holds."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .files import File
from .matching import AVERAGED, ModelEntries
from .unpickling import pickled_module_weights

_USUAL_NAMES = ("state_dict", "model_state_dict", "model_state", "model", "module", "net", "weights")
_PLAIN = re.compile(r"(model|module|net|network)?_?(state_?dict|state|weights|params)?", re.IGNORECASE)
_MAX_DEPTH = 4
_OPEN_IT_YOURSELF = (
    "If you trust it, open it with torch.load(path, weights_only=False) and save its state_dict()."
)

_KeyPath = tuple[object, ...]


def weights_within(content: Any, file: File, entries: ModelEntries) -> Mapping[str, Any]:
    """The state dict that fits the model best. Between equals, the one under the usual name."""
    values = dict(_values(content, (), set()))
    candidates = {path: weights for path, value in values.items() if (weights := _as_state_dict(value))}
    if not candidates:
        raise file.error(
            "it holds no state dict. A whole pickled model cannot be read without running its code.",
            _OPEN_IT_YOURSELF,
        )
    chosen = _best(candidates, file, entries)
    # Beside a pickled model, a state dict with a name of its own is most likely an average of that model.
    if not chosen or not all(_PLAIN.fullmatch(str(key)) for key in chosen):
        for path, value in values.items():
            weights = {} if _is_averaged(path) else pickled_module_weights(value)
            if weights and 2 * entries.fit(weights)[0] > entries.fit(candidates[chosen])[0]:
                raise file.error(
                    f"{_shown(path)} is a whole pickled model, which cannot be read without running its "
                    f"code. {_shown(chosen) or 'The rest'} fits too, but may be other weights, "
                    "such as an EMA copy.",
                    _OPEN_IT_YOURSELF,
                )
    return candidates[chosen]


def _best(candidates: Mapping[_KeyPath, Mapping[str, Any]], file: File, entries: ModelEntries) -> _KeyPath:
    if len(candidates) == 1:
        return next(iter(candidates))
    fits = {path: entries.fit(weights) for path, weights in candidates.items()}
    ranks = {path: (fit, _name_preference(path)) for path, fit in fits.items()}
    top = max(ranks.values())
    best = [path for path, rank in ranks.items() if rank == top]
    if len(best) > 1 and any(fits[best[0]]):
        listed = ", ".join(map(_shown, best))
        raise file.error(f"several state dicts in it fit the model ({listed}). Save the one that you want.")
    return best[0]


def _values(value: Any, path: _KeyPath, seen: set[int]) -> Iterator[tuple[_KeyPath, Any]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen or len(path) > _MAX_DEPTH:
        return
    seen.add(id(value))
    yield path, value
    for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _values(part, (*path, key), seen)


def _as_state_dict(value: Any) -> Mapping[str, Any] | None:
    items = value.items() if isinstance(value, Mapping) else ()
    named = {key: part for key, part in items if isinstance(key, str)}
    return named if any(isinstance(part, torch.Tensor) for part in named.values()) else None


def _shown(path: _KeyPath) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _is_averaged(path: _KeyPath) -> bool:
    return any(AVERAGED.search(str(key)) for key in path)


def _name_preference(path: _KeyPath) -> tuple[int, ...]:
    """A sort key: plain weights before averaged ones, then the top level, then the usual names in order."""
    place = _USUAL_NAMES.index(path[0]) if path and path[0] in _USUAL_NAMES else len(_USUAL_NAMES)
    return not _is_averaged(path), not path, -place
