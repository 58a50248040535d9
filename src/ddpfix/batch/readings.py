"""The other ways to find the batch in a call's shapes. A trial tries them if the first guess fails."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product

import torch

from .scatter import Reading, Scatter

_MAX_FOR_EACH_BATCH_DIM = 8
_MAX_COMBINATIONS = 4096


def other_readings(scatter: Scatter) -> Iterator[Scatter]:
    """The scatters that differ from this one and from each other, and that have two chunks or more."""
    seen = [(scatter.dims, scatter.sizes)]
    for reading in _readings(scatter.with_reading(Reading())):
        other = scatter.with_reading(reading)
        if len(other.sizes) > 1 and other.dims and (other.dims, other.sizes) not in seen:
            seen.append((other.dims, other.sizes))
            yield other


def _readings(default: Scatter) -> Iterator[Reading]:
    yield Reading()
    yield Reading(by_item=not default.by_item)
    shapes = {path: shape for path, shape in default.unnamed_shapes().items() if shape}
    first = next((path for path in default.dims if path in shapes), None)
    if first is None:
        return
    yield from _combinations(shapes, default.batch_size, prefers_dim_1=False)
    if len(shapes[first]) > 1:  # time comes first
        yield from _combinations(shapes, shapes[first][1], prefers_dim_1=True)
    # A list that happens to be as long as the batch.
    yield from (Reading(dims=((path, None),)) for path in reversed(default.dims) if path not in shapes)
    # The batch is in a later argument, after a table.
    yield Reading(dims=((first.partition(".")[0], None),))


def _combinations(
    shapes: dict[str, torch.Size], batch_size: int, *, prefers_dim_1: bool
) -> Iterator[Reading]:
    """Each tensor is divided along a dimension that is as long as the batch, or copied. Likeliest first."""
    groups = defaultdict(list)  # the parts of one argument that fit alike, as a recurrent state's do
    for path, shape in shapes.items():
        dims = [dim for dim in (0, 1) if shape[dim : dim + 1] == (batch_size,)]
        # Beside batch-first input, only a recurrent state has the batch in dim 1: (layers, batch, features).
        dims = dims[::-1] if prefers_dim_1 else [dim for dim in dims if dim == 0 or len(shape) > 2]
        groups[path.partition(".")[0], (*dims, None)].append(path)
    choices = [list(enumerate(options)) for _, options in groups]
    ranked = sorted(
        islice(product(*choices), _MAX_COMBINATIONS), key=lambda each: sum(rank for rank, _ in each)
    )
    for combination in ranked[:_MAX_FOR_EACH_BATCH_DIM]:
        chosen = zip(groups.values(), combination, strict=True)
        yield Reading(dims=tuple((path, dim) for paths, (_, dim) in chosen for path in paths))
