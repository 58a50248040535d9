"""The ways to read a call's shapes as a batch, beside the likeliest one. A trial tries each in turn."""

from collections.abc import Iterator

from .scatter import Reading, Scatter

_MAX_COPIED_CANDIDATES = 4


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
    shapes = default.unnamed_shapes()
    first = next((path for path in default.dims if path in shapes), None)
    if first is None:
        return
    # The state of an RNN is (layers, batch, features), even beside batch-first input.
    states = [path for path, shape in shapes.items() if len(shape) > 2 and shape[1] == default.batch_size]
    others = [path for path in states if path != first]
    if others:
        yield Reading(dims=tuple((path, 1) for path in others))
    # Time-major input: whatever has the same length in dim 1 is divided there, and the rest along dim 0.
    if len(shapes[first]) > 1:
        batch = shapes[first][1:2]
        time_major = [
            first,
            *(path for path, shape in shapes.items() if path != first and shape[1:2] == batch),
        ]
        yield Reading(dims=tuple((path, 1) for path in time_major))
    # A table, or a model's weights, that happens to be as long as the batch.
    arguments = list(dict.fromkeys(path.partition(".")[0] for path in default.dims))
    for path in list(dict.fromkeys(reversed([*default.dims, *arguments])))[:_MAX_COPIED_CANDIDATES]:
        yield Reading(dims=((path, None),))
    # The batch is in a later argument, after a table or a recurrent state.
    if any(shape[0] != default.batch_size for shape in shapes.values() if shape):
        argument = first.partition(".")[0]
        yield Reading(dims=((argument, None),))
        if len(shapes[first]) > 2:
            yield Reading(dims=((argument, 1),))
