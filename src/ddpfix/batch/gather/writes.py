"""Gathers what the replicas wrote, by the same rules as their results."""

from collections.abc import Sequence
from typing import Any

import torch

from ...replicas.writes import ABSENT, Write, WriteKey
from ...utils.trees import is_plain_entry
from ..chunk import ChunkResult
from .gatherer import UNKNOWN, Gatherer
from .learned import ANY_KEY
from .ops import CannotGather

GatheredWrites = list[tuple[Write, Any]]


def gather_writes(gatherer: Gatherer, whole: ChunkResult | None = None) -> GatheredWrites:
    """Each write, with its gathered value. It applies none, so a failure leaves no half-made change."""
    chunks = gatherer.chunks
    places = {place: write for each in (*chunks, whole) if each for place, write in each.writes.items()}
    gathered: GatheredWrites = []
    unnamed: dict[str, int] = {}
    for place, write in places.items():
        written = [each.writes[place] for each in chunks if place in each.writes]
        values = [chunk.value_at(write) for chunk in chunks]
        expected = UNKNOWN if whole is None else whole.value_at(write)
        path = write.path
        if not isinstance(write.key, str | WriteKey):  # a step or a sample: new on every call
            unnamed[path] = unnamed.get(path, -1) + 1
        if _names_a_gpu(write.key):
            gathered += [(each, each.value) for each in written[:1]]
        elif isinstance(write.holder, set) and write.key is WriteKey.APPENDED:
            gathered.append((write, [gatherer.on_output_device(item) for value in values for item in value]))
        elif write.key is WriteKey.APPENDED and all(map(is_plain_entry, values)):
            gathered.append((write, _log_entries(values, expected, gatherer, path)))
        elif path in unnamed and type(write.value) is int:  # a table of counts
            parts = gatherer.leaf_values(values, write.old)
            gathered.append((write, gatherer.leaf(parts, path + ANY_KEY, expected, None)))
        elif len(written) == 1 and write.old is ABSENT and path in unnamed:
            gathered.append(
                (write, gatherer.checked(gatherer.on_output_device(written[0].value), path, expected))
            )
        else:
            path = f"{path}#{unnamed[path]}" if path in unnamed else path
            gathered.append((write, _gathered(gatherer, write, values, path, expected)))
    return gathered


def written_tensors(writes: GatheredWrites) -> frozenset[str]:
    """The paths of the tensors that were written in place."""
    return frozenset(write.path for write, _ in writes if write.key is WriteKey.VALUES)


def _gathered(gatherer: Gatherer, write: Write, values: list[Any], path: str, whole: Any) -> Any:
    if write.key is WriteKey.VALUES:  # `gather` would answer a copy of the model's tensor with the original
        try:
            return gatherer.leaf(gatherer.leaf_values(values, write.old), path, whole, None)
        except CannotGather as error:
            raise CannotGather(error.reason, path) from None
    return gatherer.gather(values, path, whole, write.old)


def _log_entries(values: Sequence[list[Any]], whole: Any, gatherer: Gatherer, path: str) -> list[Any]:
    """Entries such as devices and shapes describe one replica. If they are not one device's, all are kept."""
    is_equal = all(value == values[0] for value in values)
    if gatherer.logs_once(path, None if whole is UNKNOWN else values[0] == whole) and is_equal:
        return values[0]
    return [item for value in values for item in value]


def _names_a_gpu(key: Any) -> bool:
    """Whether the key is one of a cache that has an entry for each device."""
    if isinstance(key, tuple):
        return any(map(_names_a_gpu, key))
    return isinstance(key, torch.device) or (isinstance(key, str) and "cuda:" in key)
