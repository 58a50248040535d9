"""Joins what the replicas wrote, as their results are joined."""

from collections.abc import Sequence
from typing import Any

import torch

from ...replicas.writes import Special, Write
from ...utils.trees import is_plain_entry
from ..chunk import ChunkResult
from .gatherer import UNKNOWN, Gatherer
from .learned import ANY_KEY
from .ops import CannotGather

GatheredWrites = list[tuple[Write, Any]]


def gather_writes(gatherer: Gatherer, whole: ChunkResult | None = None) -> GatheredWrites:
    """Nothing is written yet, so that a write that cannot be joined leaves no half-made change."""
    outcomes = gatherer.outcomes
    places = {place: write for each in (*outcomes, whole) if each for place, write in each.writes.items()}
    joined: GatheredWrites = []
    unnamed: dict[str, int] = {}
    for place, write in places.items():
        written = [each.writes[place] for each in outcomes if place in each.writes]
        values = [
            each.writes[place].value if place in each.writes else each.unwritten(write) for each in outcomes
        ]
        expected = UNKNOWN
        if whole is not None:
            expected = whole.writes[place].value if place in whole.writes else whole.unwritten(write)
        path = write.path
        if not isinstance(write.key, str | Special):  # a step or a sample: new on every call
            unnamed[path] = unnamed.get(path, -1) + 1
        if _names_a_gpu(write.key):
            joined += [(each, each.value) for each in written[:1]]
        elif isinstance(write.holder, set) and write.key is Special.APPENDED:
            joined.append((write, [gatherer.brought_home(item) for value in values for item in value]))
        elif write.key is Special.APPENDED and all(map(is_plain_entry, values)):
            joined.append((write, _log_entries(values, expected, gatherer, path)))
        elif path in unnamed and type(write.value) is int:  # a table of counts
            parts = gatherer.parts(values, write.old)
            joined.append((write, gatherer.leaf(parts, path + ANY_KEY, expected, None)))
        elif len(written) == 1 and write.old is Special.ABSENT and path in unnamed:
            joined.append((write, gatherer.checked(gatherer.brought_home(written[0].value), path, expected)))
        else:
            path = f"{path}#{unnamed[path]}" if path in unnamed else path
            joined.append((write, _joined(gatherer, write, values, path, expected)))
    return joined


def _joined(gatherer: Gatherer, write: Write, values: list[Any], path: str, whole: Any) -> Any:
    if write.key is Special.VALUES:  # `join` would answer a copy of the model's tensor with the original
        try:
            return gatherer.leaf(gatherer.parts(values, write.old), path, whole, None)
        except CannotGather as error:
            raise CannotGather(error.reason, path) from None
    return gatherer.join(values, path, whole, write.old)


def _log_entries(values: Sequence[list[Any]], whole: Any, gatherer: Gatherer, path: str) -> list[Any]:
    """Entries such as devices and shapes describe a replica. Where they differ from the whole's, all stay."""
    is_equal = all(value == values[0] for value in values)
    if gatherer.logs_once(path, None if whole is UNKNOWN else values[0] == whole) and is_equal:
        return values[0]
    return [item for value in values for item in value]


def _names_a_gpu(key: Any) -> bool:
    """A cache with an entry for each device."""
    if isinstance(key, tuple):
        return any(map(_names_a_gpu, key))
    return isinstance(key, torch.device) or (isinstance(key, str) and "cuda:" in key)
